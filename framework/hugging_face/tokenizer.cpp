#include "rhea/framework/hugging_face/tokenizer.h"

#include <regex>

#include "rhea/framework/base/json.h"

namespace rhea {
namespace {

/// A config gives null, one id, or a list.
std::vector<int64_t> ids_under(const Json& config, const std::string& key) {
  const Json value = config.value(key, Json());
  std::vector<int64_t> ids;
  for (const Json& id : value.is_array() ? value : Json::array({value})) {
    if (id.is_number_unsigned()) ids.push_back(id);
  }
  return ids;
}

/// Byte-level BPE writes each byte as one character. The 188 visible ones of Latin-1 stand for themselves, and the
/// others, in their order, for U+0100 and on. In UTF-8 none of these characters takes more than two bytes.
std::string from_byte_level(const std::string& token) {
  static const std::string invisible = [] {
    std::string bytes;
    for (int byte = 0; byte < 256; ++byte) {
      if (byte <= ' ' || (byte >= 0x7F && byte <= 0xA0) || byte == 0xAD) bytes += static_cast<char>(byte);
    }
    return bytes;
  }();
  std::string bytes;
  for (size_t i = 0; i < token.size(); ++i) {
    size_t code = static_cast<uint8_t>(token[i]);
    if (code >= 0x80) code = (code & 0x3F) << 6 | (token[++i] & 0x3F);
    if (code >= 256 + invisible.size()) return token;  // The library's decoder leaves such a token as it is, too.
    bytes += code < 256 ? static_cast<char>(code) : invisible[code - 256];
  }
  return bytes;
}

/// SentencePiece writes a space as U+2581, and a lone byte as <0x0A>.
std::string from_sentence_piece(const std::string& token) {
  static const std::regex lone_byte("<0x[0-9A-F]{2}>");
  static const std::regex space("\u2581");
  if (std::regex_match(token, lone_byte)) return {static_cast<char>(std::stoi(token.substr(1), nullptr, 16))};
  return std::regex_replace(token, space, " ");
}

/// For a step of the tokenizer, or a sequence of them.
bool puts_space_first(const Json& step) {
  // NOLINTNEXTLINE(modernize-use-ranges): not every release of the JSON library has iterators that ranges take.
  const auto has_such_a_part = [&] { return std::any_of(step.begin(), step.end(), puts_space_first); };
  if (!step.is_object()) return step.is_array() && has_such_a_part();
  const Json type = step.value("type", Json());
  if (type == "Metaspace")
    return step.value("prepend_scheme", "always") != "never" && step.value("add_prefix_space", true);
  if (type == "ByteLevel") return step.value("add_prefix_space", false);
  return type == "Prepend" || has_such_a_part();
}

}  // namespace

HfTokenizer::HfTokenizer(const fs::path& folder)
    : settings_(read_json_object(folder / "special_tokens_map.json")),
      config_(read_json_object(folder / "config.json")),
      generation_(read_json_object(folder / "generation_config.json")) {
  naming_source(folder, [&] {
    for (const Json own = read_json_object(folder / "tokenizer_config.json"); const auto& [key, value] : own.items()) {
      if (!value.is_null()) settings_[key] = value;
    }
    Json whole = read_json_object(folder / "tokenizer.json");
    const Json words = whole.empty() ? read_json_object(folder / "vocab.json") : std::move(whole["model"]["vocab"]);
    // A unigram model lists [token, score] in the order of the ids; the others map tokens to ids.
    for (size_t id = 0; words.is_array() && id < words.size(); ++id)
      vocabulary_[static_cast<int64_t>(id)] = words[id].at(0);
    for (auto word = words.begin(); words.is_object() && word != words.end(); ++word) vocabulary_[*word] = word.key();
    for (const Json& token : whole["added_tokens"]) {
      const int64_t id = token.at("id");
      if (vocabulary_.insert_or_assign(id, token.at("content")).second) only_added_.insert(id);
      if (token.value("special", false)) special_.insert(id);
    }
    decoder_ = whole["decoder"].dump();
    adds_space_ = puts_space_first(whole["normalizer"]) || puts_space_first(whole["pre_tokenizer"]);
    for (const auto& [id, token] : settings_["added_tokens_decoder"].items())
      vocabulary_.emplace(to_count(parse_json(id), "a key of added_tokens_decoder"), token.at("content"));
  });
}

bool HfTokenizer::is_in(const fs::path& folder) {
  return !folder.empty() &&
         std::ranges::any_of(std::array{"tokenizer.json", "tokenizer.model", "spiece.model", "vocab.json", "vocab.txt"},
                             [&](const char* name) { return fs::exists(folder / name); });
}

std::optional<int64_t> HfTokenizer::special_id(const std::string& role) const {
  const Json declared = settings_.value(role, Json());
  const Json text = declared.is_object() ? declared.value("content", Json()) : declared;
  for (const auto& [id, token] : vocabulary_) {
    if (text.is_string() && text.get_ref<const std::string&>() == token) return id;
  }
  const std::vector<int64_t> ids = ids_under(config_, role + "_id");
  return ids.empty() ? std::nullopt : std::optional(ids[0]);
}

std::vector<HfTokenizer::Spelling> HfTokenizer::spellings() const {
  constexpr int64_t kMostIds = 1 << 24;
  const bool is_byte_level = decoder_.find("ByteLevel") != std::string::npos;
  if (!is_byte_level && decoder_.find("\u2581") == std::string::npos) return {};
  std::vector<Spelling> all;
  for (const auto& [id, token] : vocabulary_) {
    if (id < 0 || id > kMostIds) continue;
    all.resize(id);
    // Byte-level BPE finds an added token by its own text. SentencePiece writes a space as U+2581 in those too.
    const bool is_own_text = special_.contains(id) || (is_byte_level && only_added_.contains(id));
    const std::string bytes = is_own_text ? token : is_byte_level ? from_byte_level(token) : from_sentence_piece(token);
    all.push_back({bytes, special_.contains(id), adds_space_ && bytes.starts_with(' ')});
  }
  return all;
}

std::set<int64_t> HfTokenizer::end_ids() const {
  std::set<int64_t> ids;
  for (const Json* file : {&config_, &generation_})
    std::ranges::copy(ids_under(*file, "eos_token_id"), std::inserter(ids, ids.end()));
  if (const auto own = special_id("eos_token")) ids.insert(*own);
  return ids;
}

}  // namespace rhea
