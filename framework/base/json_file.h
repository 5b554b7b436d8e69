#pragma once

#include "rhea/framework/base/file.h"
#include "rhea/framework/base/json.h"

namespace rhea {

/// Throws InputError, naming the file.
Json read_json_file(const fs::path& path);

/// The same for an object in a file that may be missing, and is then empty.
Json read_json_object(const fs::path& path);

}  // namespace rhea
