#pragma once

#include <nlohmann/json.hpp>

#include "rhea/framework/base/error.h"
#include "rhea/framework/base/file.h"

namespace rhea {

using Json = nlohmann::json;

/// Throws InputError for bad syntax or excessive depth.
Json parse_json(std::string_view text);

/// Throws InputError unless `value` is an integer from 0 to 2^62. `what` names it.
int64_t to_count(const Json& value, std::string_view what);

/// Returns what `read` does. Its complaints about a file's content, the JSON library's too, become one InputError that
/// begins with `source`.
template <class Read>
auto naming_source(const std::string& source, const Read& read) {
  try {
    return read();
  } catch (const Json::exception& error) {
    const std::string_view reason = error.what();
    throw InputError(source, ": ", reason.substr(reason.find("] ") + 2));
  } catch (const InputError& error) {
    if (std::string_view(error.what()).find(source) != std::string_view::npos) throw;
    throw InputError(source, ": ", error.what());
  }
}

/// Throws InputError, naming the file.
Json read_json_file(const fs::path& path);

/// The same for an object in a file that may be missing, and is then empty.
Json read_json_object(const fs::path& path);

}  // namespace rhea
