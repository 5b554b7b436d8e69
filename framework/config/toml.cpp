#include "rhea/framework/base/error.h"
#include "rhea/framework/config/convert.h"

// A project that builds rhea itself, and reads no TOML, need not install the library.
#if __has_include(<toml++/toml.h>)
#include <toml++/toml.h>

namespace rhea {
namespace {

Value from_toml(const toml::node& node, const std::string& source, size_t depth) {
  constexpr size_t kDeepest = 32;
  const std::string origin = str(source, ":", node.source().begin.line);
  if (depth > kDeepest) throw InputError(origin, ": a config may have at most ", kDeepest, " levels");
  Value value;
  if (const toml::table* table = node.as_table()) {
    value.kind = Value::Kind::kMap;
    for (const auto& [key, item] : *table) value.items.emplace_back(from_toml(item, source, depth + 1)).key = key.str();
  } else if (const toml::array* array = node.as_array()) {
    value.kind = Value::Kind::kList;
    for (const toml::node& item : *array) value.items.push_back(from_toml(item, source, depth + 1));
  } else if (const auto* text = node.as_string()) {
    value = detail::to_value(text->get());
  } else if (const auto* flag = node.as_boolean()) {
    value = detail::to_value(flag->get());
  } else if (const auto* whole = node.as_integer()) {
    value = detail::to_value(whole->get());
  } else if (const auto* number = node.as_floating_point()) {
    value = detail::to_value(number->get());
  } else {
    throw InputError(origin, ": no option takes a date or a time. Put it in quotes to make it text.");
  }
  value.origin = origin;
  return value;
}

}  // namespace

Value parse_toml(const std::string& text, const std::string& source) {
  check_config_size(text, source);
  try {
    return from_toml(toml::parse(text), source, 0);
  } catch (const toml::parse_error& error) {
    throw InputError(source, ":", error.source().begin.line, ": not valid TOML: ", error.description());
  }
}

}  // namespace rhea
#else
rhea::Value rhea::parse_toml(const std::string& /*text*/, const std::string& source) {
  throw InputError(source, ": this rhea was built without toml++. Install libtomlplusplus-dev, and build it afresh.");
}
#endif
