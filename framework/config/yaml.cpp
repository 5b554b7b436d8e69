// Builds Values from yaml-cpp's events: its own tree keeps repeated keys silently, leaves `<<` unmerged, and sets no
// bound on what aliases expand to.
#include <yaml-cpp/eventhandler.h>
#include <yaml-cpp/yaml.h>

#include <algorithm>
#include <map>
#include <optional>
#include <set>
#include <utility>

#include "rhea/framework/base/error.h"
#include "rhea/framework/config/convert.h"

namespace rhea {
namespace {

using Kind = Value::Kind;

constexpr size_t kMaxDepth = 32;
constexpr size_t kMaxNodes = 100'000;
constexpr size_t kMaxExpandedBytes = 16 * kMaxConfigBytes;

class TreeBuilder final : public YAML::EventHandler {
 public:
  /// A text needs at least a byte for each of its values, so with `allowance` as its size, only aliases can be too
  /// much.
  TreeBuilder(std::string source, size_t allowance) : source_(std::move(source)), allowance_(allowance) {}

  Value finish() {
    for (Value& entry : root_.items) entry.is_template = used_anchors_.contains(top_level_anchors_[entry.key]);
    return std::move(root_);
  }

  void OnDocumentStart(const YAML::Mark& mark) override {
    // The parser answers a character that it cannot place with empty documents, without end.
    if (std::exchange(document_start_, mark.pos) == mark.pos)
      throw InputError(origin(mark), ": not valid YAML: is there a stray comma?");
    anchors_.clear();
  }
  void OnDocumentEnd() override {}
  void OnNull(const YAML::Mark& mark, YAML::anchor_t anchor) override { add(node(Kind::kNull, mark), anchor); }

  void OnScalar(const YAML::Mark& mark, const std::string& /*tag*/, YAML::anchor_t anchor,
                const std::string& text) override {
    Value scalar = node(Kind::kScalar, mark);
    scalar.text = text;
    add(std::move(scalar), anchor);
  }

  void OnAlias(const YAML::Mark& mark, YAML::anchor_t anchor) override {
    const auto found = anchors_.find(anchor);
    if (found == anchors_.end()) throw InputError(origin(mark), ": an alias refers to the block that contains it");
    used_anchors_.insert(anchor);
    charge(found->second, open_.size(), origin(mark));
    add(found->second, YAML::NullAnchor);
  }

  void OnSequenceStart(const YAML::Mark& mark, const std::string& /*tag*/, YAML::anchor_t anchor,
                       YAML::EmitterStyle::value /*style*/) override {
    open_.push_back({.value = node(Kind::kList, mark), .anchor = anchor});
  }
  void OnMapStart(const YAML::Mark& mark, const std::string& /*tag*/, YAML::anchor_t anchor,
                  YAML::EmitterStyle::value /*style*/) override {
    open_.push_back({.value = node(Kind::kMap, mark), .anchor = anchor});
  }
  void OnSequenceEnd() override { close(); }
  void OnMapEnd() override { close(); }

  std::string origin(const YAML::Mark& mark) const { return str(source_, ":", mark.line + 1); }

 private:
  struct Open {
    Value value;
    YAML::anchor_t anchor;
    std::optional<Value> key;  // Waiting for its value.
    std::map<std::string, std::string> origins;
    std::vector<Value> merges;
  };

  Value node(Kind kind, const YAML::Mark& mark) {
    Value value{.kind = kind, .origin = origin(mark)};
    charge(value, open_.size(), value.origin);
    return value;
  }

  void charge(const Value& value, size_t depth, const std::string& where) {
    if (depth > kMaxDepth) throw InputError(where, ": the config is nested more than ", kMaxDepth, " levels deep");
    bytes_ += value.text.size() + value.key.size();
    if (++nodes_ > kMaxNodes + allowance_ || bytes_ > kMaxExpandedBytes + allowance_) {
      throw InputError(where, ": the config is too large (over ", with_commas(kMaxNodes), " values or ",
                       format_bytes(kMaxExpandedBytes), " with its aliases expanded)");
    }
    for (const Value& item : value.items) charge(item, depth + 1, where);
  }

  void close() {
    Open done = std::move(open_.back());
    open_.pop_back();
    for (Value& base : done.merges) {
      if (base.kind != Kind::kMap) throw InputError(base.origin, ": << takes a map, or a list of maps");
      for (Value& item : base.items) {
        if (done.origins.emplace(item.key, item.origin).second) done.value.items.push_back(std::move(item));
      }
    }
    add(std::move(done.value), done.anchor);
  }

  void add(Value value, YAML::anchor_t anchor) {
    if (anchor != YAML::NullAnchor) anchors_[anchor] = value;
    if (open_.empty()) {
      if (value.kind == Kind::kNull) return;
      if (root_.kind != Kind::kNull) throw InputError(value.origin, ": a second YAML document starts here; keep one");
      root_ = std::move(value);
    } else if (open_.back().value.kind == Kind::kList) {
      open_.back().value.items.push_back(std::move(value));
    } else if (std::optional<Value>& key = open_.back().key; key) {
      if (open_.size() == 1) top_level_anchors_[key->text] = anchor;
      add_entry(open_.back(), *key, std::move(value));
      key.reset();
    } else {
      if (value.kind != Kind::kScalar) throw InputError(value.origin, ": a key must be plain text");
      key = std::move(value);
    }
  }

  void add_entry(Open& map, const Value& key, Value value) const {
    const auto [first, is_new] = map.origins.emplace(key.text, key.origin);
    if (!is_new) {
      Strings path;
      for (const Open& level : open_) {
        if (level.key) path.push_back(level.key->text);
      }
      throw InputError(key.origin, ": repeated key ", quote(join(path, ".")), ", first set at ", first->second,
                       ". Keep one of them.");
    }
    value.key = key.text;
    value.origin = key.origin;
    if (key.text != "<<") {
      map.value.items.push_back(std::move(value));
    } else {
      map.merges = value.kind == Kind::kList ? value.items : std::vector{value};
    }
  }

  std::string source_;
  size_t allowance_;
  Value root_;
  std::vector<Open> open_;
  std::map<YAML::anchor_t, Value> anchors_;
  std::map<std::string, YAML::anchor_t> top_level_anchors_;
  std::set<YAML::anchor_t> used_anchors_;
  int document_start_ = -1;
  size_t nodes_ = 0, bytes_ = 0;
};

/// yaml-cpp takes no lone CR as a line's end, and reports an unclosed quote only if no white space ends the text.
std::string tidied(std::string text) {
  if (text.find('\0') != std::string::npos) return text;  // UTF-16, which it decodes itself.
  if (text.find('\n') == std::string::npos) std::ranges::replace(text, '\r', '\n');
  return text.erase(text.find_last_not_of(" \t\r\n") + 1);
}

/// To readers of YAML 1.1, such as PyYAML, 8e-4 is text. They need a point and a signed exponent: 8.0e-4.
std::string in_both_dialects(std::string word) {
  const size_t exponent = word.find_first_of("eE");
  if (double number = 0;
      exponent == std::string::npos || !detail::convert({.kind = Kind::kScalar, .text = word}, number))
    return word;
  if (std::isdigit(word.at(exponent + 1)) != 0) word.insert(exponent + 1, "+");
  return word.find('.') == std::string::npos ? word.insert(exponent, ".0") : word;
}

void emit(YAML::Emitter& out, const Value& value) {
  switch (value.kind) {
    case Kind::kNull:
      out << YAML::Null;
      break;
    case Kind::kScalar:
      if (value.is_text) out << YAML::DoubleQuoted;
      out << (value.is_text ? value.text : in_both_dialects(value.text));
      break;
    case Kind::kList:
      out << (value.items.empty() || value.items[0].kind != Kind::kMap ? YAML::Flow : YAML::Block) << YAML::BeginSeq;
      for (const Value& item : value.items) emit(out, item);
      out << YAML::EndSeq;
      break;
    case Kind::kMap:
      out << (value.items.empty() ? YAML::Flow : YAML::Block) << YAML::BeginMap;
      for (const Value& item : value.items) emit(out << YAML::Key << item.key << YAML::Value, item);
      out << YAML::EndMap;
      break;
  }
}

Value parse(const std::string& text, const std::string& source, size_t allowance) {
  std::istringstream stream(tidied(text));
  TreeBuilder builder(source, allowance);
  try {
    YAML::Parser parser(stream);
    while (parser.HandleNextDocument(builder)) {
    }
  } catch (const YAML::Exception& error) {
    const bool has_tab = text.find("\n\t") != std::string::npos;
    throw InputError(builder.origin(error.mark), ": not valid YAML: ", error.msg,
                     error.msg == YAML::ErrorMsg::EOF_IN_SCALAR ? ". A quote above is never closed."
                     : has_tab                                  ? ". Indent with spaces, not tabs."
                                                                : "");
  }
  return builder.finish();
}

}  // namespace

Value parse_yaml(const std::string& text, const std::string& source) {
  check_config_size(text, source);
  return parse(text, source, 0);
}

Value parse_resolved(const std::string& text, const std::string& source) { return parse(text, source, text.size()); }

std::string to_yaml(const Value& value) {
  YAML::Emitter out;
  emit(out, value);
  return out.c_str();
}

}  // namespace rhea
