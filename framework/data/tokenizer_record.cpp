#include "rhea/framework/data/tokenizer_record.h"

namespace rhea {

std::optional<TokenizerRecord> TokenizerRecord::read(const fs::path& folder) {
  constexpr int64_t kLargest = 1 << 24;
  const fs::path path = folder.parent_path() / kFileName;
  if ((folder.filename() != "train" && folder.filename() != "val") || !fs::exists(path)) return std::nullopt;
  return naming_source(path, [&] { return parse(parse_json(read_text(path, kLargest)), path); });
}

TokenizerRecord TokenizerRecord::parse(const Json& json, const fs::path& path) {
  TokenizerRecord record{.path = path,
                         .tokenizer = json.at("tokenizer"),
                         .vocab_size = to_count(json.at("vocab_size"), "vocab_size"),
                         .eos_token_id = to_count(json.at("eos_token_id"), "eos_token_id")};
  if (const Json& id = json.at("bos_token_id"); !id.is_null()) record.bos_token_id = to_count(id, "bos_token_id");
  for (const auto& [token, id] : json.at("tokens").items()) record.tokens[to_count(id, "an id")] = token;
  if (json.contains("stop_token_ids")) record.stop_token_ids = json["stop_token_ids"].get<std::vector<int64_t>>();
  return record;
}

void DataTokenizer::add(const TokenizerRecord& record) {
  const fs::path copy = record.tokenizer_folder();
  if (folder.empty() && fs::is_directory(copy)) folder = copy;
  const std::vector<int64_t> ends = record.stop_token_ids.value_or(std::vector{record.eos_token_id});
  end_ids.insert(ends.begin(), ends.end());
  if (const fs::path file = copy / "chat_template.jinja";
      record.stop_token_ids && chat_template.empty() && fs::exists(file))
    chat_template = read_text(file, INT32_MAX);
}

}  // namespace rhea
