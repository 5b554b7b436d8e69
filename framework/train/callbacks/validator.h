#pragma once

#include "rhea/framework/data/loader.h"
#include "rhea/framework/train/callback.h"

namespace rhea {

struct ValidationOptions {
  bool enable = false;
  DataOptions data{.shuffle = false, .keep_tail = true};
  std::optional<int64_t> local_batch_size, seq_len;
  int64_t freq = 10, steps = -1;

  void describe(Schema& s);
};

/// Reports `val_loss`: the mean over all targets of the same samples every time, on any mesh.
class Validator final : public Callback {
 public:
  /// Throws InputError for data that cannot be read, or has no target. `samples_per_step` is that of a training step.
  Validator(const ValidationOptions& options, const BatchPlan& pass, int64_t samples_per_step, int64_t vocab_size,
            uint64_t seed);

  void after_step(Trainer& trainer) override;

  const DataSource& source() const { return *source_; }

 private:
  BatchPlan pass_;
  std::shared_ptr<DataSource> source_;
};

}  // namespace rhea
