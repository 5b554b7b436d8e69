#pragma once

#include "rhea/framework/job/callback.h"

namespace rhea {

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
