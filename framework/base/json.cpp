#include "rhea/framework/base/json.h"

namespace rhea {

Json parse_json(std::string_view text) {
  // Copying and printing recurse. The library's own hook for this takes quadratic time.
  constexpr int kDeepest = 64;
  int depth = 0;
  bool in_text = false;
  for (size_t i = 0; i < text.size(); ++i) {
    if (text[i] == '"') in_text = !in_text;
    if (in_text) {
      i += text[i] == '\\' ? 1 : 0;
    } else if (text[i] == ']' || text[i] == '}') {
      --depth;
    } else if ((text[i] == '[' || text[i] == '{') && ++depth > kDeepest) {
      throw InputError("its JSON is nested too deeply");
    }
  }
  return naming_source("it is not valid JSON", [&] { return Json::parse(text); });
}

int64_t to_count(const Json& value, std::string_view what) {
  constexpr uint64_t kMost = uint64_t{1} << 62;
  if (!value.is_number_unsigned() || value.get<uint64_t>() > kMost)
    throw InputError(what, " must be a count, but is ", quote(value.dump()));
  return value.get<int64_t>();
}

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
