#include "rhea/framework/inference/corpus_text.h"

#include "rhea/framework/data/tokenizer_record.h"

namespace rhea {

std::vector<HfTokenizer::Spelling> spellings_of(const CorpusSource& corpus, const fs::path& assets) {
  std::vector<HfTokenizer::Spelling> spellings;
  const TokenFile& first = corpus.stream().files()[0];
  if (first.is_text()) {
    for (int byte = 0; byte < 256; ++byte) spellings.push_back({{static_cast<char>(byte)}});
    return spellings;
  }
  const auto record = TokenizerRecord::read(fs::path(first.path()).parent_path());
  const fs::path folder =
      record && HfTokenizer::is_in(record->tokenizer_folder()) ? record->tokenizer_folder() : assets;
  return HfTokenizer::is_in(folder) ? HfTokenizer(folder).spellings() : spellings;
}

}  // namespace rhea
