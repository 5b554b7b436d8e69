// From a corpus's ids back to its text.
#pragma once

#include "rhea/framework/data/corpus.h"
#include "rhea/framework/hugging_face/tokenizer.h"

namespace rhea {

/// What each id stands for, by the tokenizer that prepare_data.py has left beside the files, or else by the model's in
/// `assets`. It is empty if neither tells.
std::vector<HfTokenizer::Spelling> spellings_of(const CorpusSource& corpus, const fs::path& assets);

}  // namespace rhea
