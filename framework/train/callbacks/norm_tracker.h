#pragma once

#include "rhea/framework/config/schema.h"
#include "rhea/framework/nn/parameter.h"
#include "rhea/framework/train/callback.h"

namespace rhea {

struct NormOptions {
  int64_t log_norm_freq = 0;
  Strings norms{"default"};  ///< Once described, single names.
  Strings patterns;

  void describe(Schema& s);
  bool is_due(int64_t step) const { return log_norm_freq > 0 && step % log_norm_freq == 0; }

  /// Gives the tracked ones an `update`. Throws InputError for a pattern that matches nothing.
  void mark_tracked(const Parameters& parameters) const;
};

/// Reports norms of the tracked parameters and of their updates, always of the gathered, whole matrices. It runs
/// between replays, since eigensolvers wait for the host, and changes nothing that training reads.
class NormTracker final : public Callback {
 public:
  void after_step(Trainer& trainer) override;

  static bool may_log(std::string_view key) {
    return key.starts_with("track_param_") || key.starts_with("track_update_");
  }
};

}  // namespace rhea
