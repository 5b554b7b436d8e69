#pragma once

#include "rhea/framework/job/callback.h"
#include "rhea/framework/job/monitoring.h"

namespace rhea {

class Evaluation;

/// Reports what an Evaluation finds of a trainer's model.
class Validator {
 public:
  /// Throws InputError for data that cannot be read, or has no target. `samples_per_step` is that of a training step.
  Validator(const ValidationOptions& options, const BatchPlan& pass, int64_t samples_per_step, int64_t vocab_size,
            uint64_t seed, const std::string& assets = "");

  /// Returns false, and reports nothing, if a stop or an error has cut it short.
  bool validate(Trainer& trainer) const;

  const Evaluation& evaluation() const { return *evaluation_; }

  /// The samples of the first set.
  const DataSource& source() const;

 private:
  std::shared_ptr<const Evaluation> evaluation_;
};

}  // namespace rhea
