// A pickle is a program for a stack machine. The opcodes are those of protocol 2; Python's `pickletools` lists them.
#include "rhea/framework/checkpoint/format/pickle.h"

#include <map>
#include <utility>

#include "rhea/framework/base/bytes.h"

namespace rhea {
namespace {

using Object = Pickle::Object;

class Unpickler {
 public:
  Unpickler(std::string_view& bytes, std::deque<Object>& objects) : bytes_(bytes), objects_(objects) {}

  const Object* run() {
    for (auto opcode = number<uint8_t>(); opcode != '.'; opcode = number<uint8_t>()) execute(opcode);
    return &top();
  }

 private:
  void execute(uint8_t opcode) {
    // clang-format off
    switch (opcode) {
      case 0x80: take(1); break;                                         // PROTO
      case 'N': case 0x89: case ')': case ']': case '}': push({}); break;  // None, False, (), [] and {}
      case 0x88: push({.number = 1}); break;                             // True
      case 'K': push({.number = number<uint8_t>()}); break;
      case 'M': push({.number = number<uint16_t>()}); break;
      case 'J': push({.number = number<int32_t>()}); break;
      case 0x8a: push({.number = long_number()}); break;
      case 'X': push({.text = std::string(take(number<uint32_t>()))}); break;
      case 'c': push({.text = qualified_name()}); break;
      case '(': marks_.push_back(stack_.size()); break;
      case 't': push({.items = pop_to_mark()}); break;                   // A tuple
      case 0x85: case 0x86: case 0x87: push({.items = pop(opcode - 0x84)}); break;  // A tuple of one, two or three
      case 'a': extend(pop(1)); break;                                   // APPEND
      case 's': extend(pop(2)); break;                                   // SETITEM
      case 'e': case 'u': extend(pop_to_mark()); break;                  // APPENDS and SETITEMS
      case 'R': case 0x81: call(pop(2)); break;                          // REDUCE and NEWOBJ
      case 'b': pop(1); break;                                           // BUILD: attributes, which no tensor needs
      case 'Q': break;                                                   // BINPERSID: a storage stays a tuple
      case 'q': memo_[number<uint8_t>()] = &top(); break;
      case 'r': memo_[number<uint32_t>()] = &top(); break;
      case 'h': recall(number<uint8_t>()); break;
      case 'j': recall(number<uint32_t>()); break;
      default: throw InputError("its pickle has the opcode ", int{opcode}, ", and rhea reads only dicts of tensors in torch.save's default protocol");
    }
    // clang-format on
  }

  std::string_view take(size_t count) {
    if (count > bytes_.size()) throw InputError("its pickle is cut short");
    return std::exchange(bytes_, bytes_.substr(count)).substr(0, count);
  }

  template <class T>
  T number() {
    return read_at<T>(take(sizeof(T)), 0);
  }

  /// Its lowest 63 bits. Only a format's magic number has more.
  int64_t long_number() {
    std::string digits(take(number<uint8_t>()));
    digits.resize(sizeof(int64_t));
    return read_at<int64_t>(digits, 0) & INT64_MAX;
  }

  /// A module and a name, on a line each.
  std::string qualified_name() {
    const std::string_view module = take(bytes_.find('\n'));
    take(1);
    const std::string_view name = take(bytes_.find('\n'));
    take(1);
    return str(module, ".", name);
  }

  Object& top() {
    if (stack_.empty()) throw InputError("its pickle is damaged");
    return *stack_.back();
  }

  std::vector<const Object*> pop(size_t count) {
    if (count > stack_.size()) throw InputError("its pickle is damaged");
    std::vector<const Object*> items(stack_.end() - static_cast<int64_t>(count), stack_.end());
    stack_.resize(stack_.size() - count);
    return items;
  }

  std::vector<const Object*> pop_to_mark() {
    if (marks_.empty()) throw InputError("its pickle is damaged");
    const size_t mark = marks_.back();
    marks_.pop_back();
    return pop(stack_.size() - mark);
  }

  void push(Object object) { stack_.push_back(&objects_.emplace_back(std::move(object))); }
  void call(const std::vector<const Object*>& parts) { push({.function = parts[0], .arguments = parts[1]}); }
  void extend(const std::vector<const Object*>& items) {
    top().items.insert(top().items.end(), items.begin(), items.end());
  }

  void recall(uint32_t key) {
    if (!memo_.contains(key)) throw InputError("its pickle is damaged");
    stack_.push_back(memo_[key]);
  }

  std::string_view& bytes_;
  std::deque<Object>& objects_;
  std::vector<Object*> stack_;
  std::vector<size_t> marks_;
  std::map<uint32_t, Object*> memo_;
};

}  // namespace

const Object& Object::item(size_t index) const {
  if (index >= items.size()) throw InputError("its pickle holds something else than a dict of tensors");
  return *items[index];
}

const Object& Object::argument(size_t index) const {
  if (arguments == nullptr) throw InputError("its pickle holds something else than a dict of tensors");
  return arguments->item(index);
}

std::vector<int64_t> Object::numbers() const {
  std::vector<int64_t> all;
  all.reserve(items.size());
  for (const Object* element : items) all.push_back(element->number);
  return all;
}

Pickle::Pickle(std::string_view& bytes) : root_(Unpickler(bytes, objects_).run()) {}

}  // namespace rhea
