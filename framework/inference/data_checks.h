#pragma once

#include "rhea/framework/inference/evaluation.h"
#include "rhea/framework/job/options.h"

namespace rhea {

/// Holds the training data, the validation data and the model's tokenizer against each other. It throws InputError for
/// a set-up that must mislead, and logs what is left out. `evaluation` may be null.
void check_data(const std::vector<const CorpusSource*>& training, const Evaluation* evaluation, const Options& options,
                int64_t vocab_size, Logger& logger);

/// A line for each corpus, for the ranks to compare: nodes may have copies of their own.
std::string describe_contents(const std::vector<const CorpusSource*>& training, const Evaluation* evaluation);

}  // namespace rhea
