#pragma once

#include "rhea/framework/base/text.h"

namespace rhea {

/// A node of a config before it has a type.
struct Value {
  enum class Kind : uint8_t { kNull, kScalar, kList, kMap };

  Kind kind = Kind::kNull;
  std::string key;           ///< Its name in the enclosing map.
  std::string text;          ///< A scalar, as written.
  std::vector<Value> items;  ///< Of a list or map, in order.
  std::string origin;        ///< "file:line", or the override.
  bool is_text = false;      ///< A scalar that must not be written as a bare number or word.
  bool is_override = false;  ///< Raw text, which may yet turn out to be a list.
  bool is_template = false;  ///< Inherited, or the anchor of an alias, so it need not be an option itself.

  const Value* find(std::string_view name) const {
    for (const Value& item : items) {
      if (item.key == name) return &item;
    }
    return nullptr;
  }
  Value* find(std::string_view name) { return const_cast<Value*>(static_cast<const Value&>(*this).find(name)); }

  /// Throws InputError if there is no such key.
  const Value& at(std::string_view name) const;
};

constexpr size_t kMaxConfigBytes = size_t{1} << 20;

/// Throws InputError for a text of more than that.
void check_config_size(const std::string& text, const std::string& source);

/// Resolves anchors and merge keys. Throws InputError for bad syntax, a repeated key, or excessive size or depth.
Value parse_yaml(const std::string& text, const std::string& source);

/// The same for a config that rhea has written itself, which may be of any size: it lists every file that a glob gave.
Value parse_resolved(const std::string& text, const std::string& source);

/// Throws InputError for bad syntax, or if rhea was built without toml++.
Value parse_toml(const std::string& text, const std::string& source);

std::string to_yaml(const Value& value);

struct Difference {
  std::string key;  ///< With dots.
  std::string before, after;

  std::string to_string() const { return str(key, ": ", before, " -> ", after); }

  /// Whether it is that key, or one in that section.
  bool is_under(std::string_view name) const { return (key + '.').starts_with(str(name, '.')); }
};

/// The keys that both maps have, with different values.
std::vector<Difference> differences(const Value& before, const Value& after);

}  // namespace rhea
