// The options for what watches a run without changing it: validation, norms and traces.
#pragma once

#include "rhea/framework/data/loader.h"
#include "rhea/framework/nn/parameter.h"

namespace rhea {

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

struct NormOptions {
  int64_t log_norm_freq = 0;
  Strings norms{"default"};  ///< Once described, single names.
  Strings patterns;

  void describe(Schema& s);
  bool is_due(int64_t step) const { return log_norm_freq > 0 && step % log_norm_freq == 0; }

  /// Gives the tracked ones an `update`. Throws InputError for a pattern that matches nothing.
  void mark_tracked(const Parameters& parameters) const;
};

struct ProfilingOptions {
  bool enable_profiling = false;
  int64_t profile_freq = 10;

  void describe(Schema& s);
};

}  // namespace rhea
