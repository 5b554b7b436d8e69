#pragma once

#include "rhea/framework/train/evaluation/task.h"
#include "rhea/framework/train/options.h"

namespace rhea {

/// Holds the training and validation data against each other and against the model's tokenizer. It throws InputError
/// where ids would mean something else to the model, and warns of what is only likely to be a mistake.
void check_data(const std::vector<const CorpusSource*>& corpora, const Options& options, int64_t vocab_size,
                Logger& logger, std::span<const Task> tasks = {});

/// A line for each corpus, for the ranks to compare: nodes may have copies of their own.
std::string describe_contents(const std::vector<const CorpusSource*>& corpora);

}  // namespace rhea
