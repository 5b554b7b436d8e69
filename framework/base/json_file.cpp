#include "rhea/framework/base/json_file.h"

namespace rhea {

Json read_json_file(const fs::path& path) {
  constexpr int64_t kLargest = 1 << 27;
  return naming_source(path, [&] { return parse_json(read_text(path, kLargest)); });
}

Json read_json_object(const fs::path& path) {
  if (!fs::exists(path)) return Json::object();
  Json content = read_json_file(path);
  if (!content.is_object()) throw InputError(path.string(), " does not hold a JSON object");
  return content;
}

}  // namespace rhea
