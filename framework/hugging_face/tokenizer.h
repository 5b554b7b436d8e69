#pragma once

#include <map>
#include <optional>
#include <set>

#include "rhea/framework/base/file.h"
#include "rhea/framework/base/json.h"

namespace rhea {

/// What the files in a Hugging Face folder say of its tokenizer. rhea does not tokenize; it only compares, spells ids
/// and passes on. Whatever a folder lacks is empty here.
class HfTokenizer {
 public:
  /// Throws InputError, naming the file.
  explicit HfTokenizer(const fs::path& folder);

  static bool is_in(const fs::path& folder);

  /// From ids to tokens, with the added ones.
  const std::map<int64_t, std::string>& vocabulary() const { return vocabulary_; }

  /// The id of the token that has a role such as "eos_token". The tokenizer's own files come before config.json.
  std::optional<int64_t> special_id(const std::string& role) const;

  /// Every id that one of the files names as the end token.
  std::set<int64_t> end_ids() const;

  struct Spelling {
    std::string bytes;
    bool is_special = false;   ///< Such as the end token, which stands for no text.
    bool loses_space = false;  ///< At a text's start, its first byte is a space that the tokenizer has put there.
  };

  /// What each id decodes to. It is empty unless the tokenizer is byte-level BPE or of SentencePiece's kind.
  std::vector<Spelling> spellings() const;

 private:
  std::map<int64_t, std::string> vocabulary_;
  Json settings_, config_, generation_;
  std::string decoder_;  // As JSON.
  bool adds_space_ = false;
  std::set<int64_t> special_, only_added_;  // The second are not in the model's own vocabulary.
};

}  // namespace rhea
