#include "rhea/framework/config/value.h"

#include "rhea/framework/base/error.h"

namespace rhea {
namespace {

std::string on_one_line(const Value& value) {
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

Strings differences(const Value& before, const Value& after) {
  Strings lines;
  for (const Value& now : after.items) {
    const Value* then = before.find(now.key);
    if (then == nullptr) continue;
    if (now.kind == Value::Kind::kMap && then->kind == Value::Kind::kMap) {
      for (const std::string& line : differences(*then, now)) lines.push_back(str(now.key, ".", line));
    } else if (on_one_line(*then) != on_one_line(now)) {
      lines.push_back(str(now.key, ": ", on_one_line(*then), " -> ", on_one_line(now)));
    }
  }
  return lines;
}

}  // namespace rhea
