#pragma once

#include "rhea/framework/hugging_face/tokenizer.h"
#include "rhea/framework/inference/evaluated_model.h"

namespace rhea {

/// Gives the mean loss over all targets of the same samples every time, and the same in bits per byte of their text.
class ValidationSet {
 public:
  /// `steps` is validation.steps. Throws InputError for data that cannot be read, or has no target.
  ValidationSet(const std::string& name, const DataOptions& data, int64_t steps, const EvaluationSetup& setup);

  /// Returns false if it was cut short.
  bool evaluate(const EvaluatedModel& model, EvaluationResults& results) const;

  const DataSource& source() const { return *source_; }

  /// Of its metrics' keys: "/" and its name, if it has one.
  const std::string& suffix() const { return suffix_; }

 private:
  std::string suffix_;  // Of its metrics' names.
  BatchPlan pass_;
  int64_t vocab_size_;
  std::shared_ptr<DataSource> source_;
  std::vector<HfTokenizer::Spelling> spellings_;  // Of each id. Empty if they are not known.
};

}  // namespace rhea
