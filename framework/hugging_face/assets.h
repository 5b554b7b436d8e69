// What an export takes over from the folders that it descends from: all that is not weights or sizes.
#pragma once

#include "rhea/framework/base/file.h"
#include "rhea/framework/base/json.h"
#include "rhea/framework/data/tokenizer_record.h"

namespace rhea {

/// Copies the tokenizer, chat templates and generation settings from `assets` to `folder`, and puts the special ids
/// into `config`, which is the export's config.json. `original` is that of `assets`.
void adopt_tokenizer(const fs::path& assets, const Json& original, const fs::path& folder, Json& config);

/// After that: makes the export in `folder` stop where its training data did, and write conversations as that data
/// does.
void follow_training_data(const DataTokenizer& data, bool is_datas_tokenizer, const fs::path& folder, Json& config);

/// Gives `config` the context length of `original`, if that has one, or `trained` if that is longer.
void adopt_context_length(const Json& original, int64_t trained, Json& config);

}  // namespace rhea
