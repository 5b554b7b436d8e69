// Python's pickle format, as far as torch.save uses it. Nothing in a pickle is run: a call is only written down. Free
// of LibTorch, so that it fuzzes quickly.
#pragma once

#include <deque>
#include <vector>

#include "rhea/framework/base/error.h"

namespace rhea {

/// LibTorch's own unpickler drops an OrderedDict, which is what a state_dict is, and reads every tensor at once.
class Pickle {
 public:
  struct Object {
    int64_t number = 0;
    std::string text;  ///< A string, or the name of a function or class, such as "torch.FloatStorage".

    /// A tuple's or a list's elements. A dict's keys and values take turns.
    std::vector<const Object*> items;

    /// If the object is the result of a call: the function, and the tuple of its arguments.
    const Object *function = nullptr, *arguments = nullptr;

    /// Each throws InputError if there is no such thing.
    const Object& item(size_t index) const;
    const Object& argument(size_t index) const;
    std::vector<int64_t> numbers() const;
  };

  /// Reads one pickle from the front of `bytes`, and leaves the rest there. Throws InputError.
  explicit Pickle(std::string_view& bytes);
  Pickle(const Pickle&) = delete;
  Pickle& operator=(const Pickle&) = delete;

  const Object& root() const { return *root_; }

 private:
  std::deque<Object> objects_;
  const Object* root_;
};

}  // namespace rhea
