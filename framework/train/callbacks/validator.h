#pragma once

#include "rhea/framework/data/loader.h"
#include "rhea/framework/train/callback.h"

namespace rhea {

class Evaluation;

struct ValidationOptions {
  bool enable = false;
  DataOptions data{.shuffle = false, .keep_tail = true};
  std::optional<int64_t> local_batch_size, seq_len;
  int64_t freq = 10, steps = -1;
  std::vector<std::pair<std::string, DataOptions>> sets;  ///< Further ones, by name.
  Strings tasks;

  void describe(Schema& s);

  bool is_due(int64_t step, int64_t last_step) const { return enable && (step % freq == 0 || step == last_step); }
};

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
