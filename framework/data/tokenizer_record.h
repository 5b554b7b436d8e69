#pragma once

#include <map>
#include <optional>
#include <set>

#include "rhea/framework/base/file.h"
#include "rhea/framework/base/json.h"

namespace rhea {

/// What scripts/prepare_data.py notes, beside its folders train and val, about the tokenizer that made them.
struct TokenizerRecord {
  static constexpr const char* kFileName = ".tokenizer.json";  // Hidden, so that no folder or glob takes it for data.

  /// For a folder of token files. None if it has no record. Throws InputError, naming the file.
  static std::optional<TokenizerRecord> read(const fs::path& folder);

  /// `path` is the file that `json` comes from.
  static TokenizerRecord parse(const Json& json, const fs::path& path);

  /// Where prepare_data.py leaves a copy of the tokenizer.
  fs::path tokenizer_folder() const { return path.parent_path() / ".tokenizer"; }

  fs::path path;
  std::string tokenizer;  ///< As the user named it.
  int64_t vocab_size = 0;
  std::optional<int64_t> bos_token_id;
  int64_t eos_token_id = 0;

  /// Those two, and the ordinary tokens whose ids are squares. They tell tokenizers apart, and show how they differ.
  std::map<int64_t, std::string> tokens;

  /// Only for conversations: the ids that close the assistant's turns.
  std::optional<std::vector<int64_t>> stop_token_ids;
};

/// What a model learns of its training data's tokenizer. Sampling and exports follow it.
struct DataTokenizer {
  std::string folder;         ///< With a copy of it. Empty if the data has none.
  std::set<int64_t> end_ids;  ///< With which the documents or the answers end.
  std::string chat_template;  ///< In which the conversations are written, if there are any.

  void add(const TokenizerRecord& record);
};

}  // namespace rhea
