// Runs a job's ranks on meta tensors, which have shapes and no values, and counts what they would allocate and send.
#pragma once

#include <set>

#include "rhea/framework/distributed/modelled_links.h"
#include "rhea/framework/plan/plan.h"

namespace rhea {

class Mailboxes;

/// One rank of a dry run.
class DryRank {
 public:
  DryRank(ParallelDims dims, Mailboxes& mailboxes);
  DryRank(const DryRank&) = delete;
  DryRank& operator=(const DryRank&) = delete;

  /// Its meshes count their collectives in traffic(), and carry none out.
  const ParallelDims& dims() const { return dims_; }
  const std::vector<Plan::Traffic>& traffic() const { return traffic_; }

  /// From now on each collective counts as this many.
  void repeat_traffic(int64_t times) { repeats_ = times; }

  /// How many communicators the collectives so far would have connected, with that of all ranks.
  int communicators() const { return static_cast<int>(communicators_.size()); }

  /// The most bytes that the rank's meta tensors have taken since reset_peak().
  double peak_bytes() const;
  void reset_peak();

 private:
  class TrafficCounter;

  ParallelDims dims_;
  std::vector<Plan::Traffic> traffic_;
  int64_t repeats_ = 1;
  std::set<std::string> communicators_;
};

/// Thrown on a rank that waits for a message from one that has ended.
struct NoMessage {};

/// What each pipeline rank has received.
using DryMessages = std::map<int, ModelledLinks::Messages>;

/// Calls `run` for the first rank of each pipeline rank's group; no other rank's shards are larger. Stages tell each
/// other the shapes of their messages, so each call gets a thread. They take turns, so a model need not be thread-safe.
DryMessages dry_run(const ParallelismOptions& options, int world_size, const std::function<void(DryRank&)>& run);

}  // namespace rhea
