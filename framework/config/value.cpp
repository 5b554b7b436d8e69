#include "rhea/framework/config/value.h"

#include "rhea/framework/base/error.h"
#include "rhea/framework/config/convert.h"

namespace rhea {
namespace {

/// A number has one spelling here, whichever release wrote it.
std::string on_one_line(const Value& value) {
  if (int64_t whole = 0; detail::convert(value, whole)) return detail::to_value(whole).text;
  if (double number = 0; detail::convert(value, number)) return detail::to_value(number).text;
  if (value.kind == Value::Kind::kScalar) return value.text.empty() ? "\"\"" : value.text;
  if (value.kind == Value::Kind::kNull) return "null";
  Strings items;
  for (const Value& item : value.items) items.push_back(str(item.key, item.key.empty() ? "" : ": ", on_one_line(item)));
  return value.kind == Value::Kind::kMap ? str("{", join(items), "}") : str("[", join(items), "]");
}

}  // namespace

const Value& Value::at(std::string_view name) const {
  const Value* item = find(name);
  if (item == nullptr) throw InputError(origin, ": the key ", quote(name), " is missing");
  return *item;
}

void check_config_size(const std::string& text, const std::string& source) {
  if (text.size() > kMaxConfigBytes)
    throw InputError(source, ": a config may hold at most ", format_bytes(kMaxConfigBytes),
                     ". Is this the right file?");
}

std::vector<Difference> differences(const Value& before, const Value& after) {
  std::vector<Difference> all;
  for (const Value& now : after.items) {
    const Value* then = before.find(now.key);
    if (then == nullptr) continue;
    if (now.kind == Value::Kind::kMap && then->kind == Value::Kind::kMap) {
      for (const Difference& inner : differences(*then, now))
        all.push_back({str(now.key, ".", inner.key), inner.before, inner.after});
    } else if (on_one_line(*then) != on_one_line(now)) {
      all.push_back({now.key, on_one_line(*then), on_one_line(now)});
    }
  }
  return all;
}

}  // namespace rhea
