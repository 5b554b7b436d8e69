#pragma once

#include "rhea/framework/base/log.h"
#include "rhea/framework/config/schema.h"
#include "rhea/framework/distributed/launch.h"
#include "rhea/framework/distributed/lazy_communicator.h"
#include "rhea/framework/distributed/mesh.h"

namespace c10d {
class ProcessGroup;
class Store;
}  // namespace c10d

namespace rhea {

struct CommOptions {
  double init_timeout_seconds = 300, train_timeout_seconds = 100;

  void describe(Schema& s);
};

/// The job's processes and the connections between them. It can serve several trainers, one after another, and must
/// outlive their graphs. Every rank makes the same calls in the same order.
class World {
 public:
  explicit World(Launch launch = Launch::detect());

  /// For a program whose ranks have met already. rhea makes communicators of its own through the store, under a prefix:
  /// one that a graph has captured is not safe to use once that graph is gone.
  World(const c10::intrusive_ptr<c10d::Store>& store, int rank, int world_size, int local_rank);
  World(const c10d::ProcessGroup& group, int local_rank);

  ~World();
  World(const World&) = delete;
  World& operator=(const World&) = delete;

  const Launch& launch() const { return launch_; }

  /// Meets the other ranks. Each trainer calls this, and gets new communicators from then on, also after abandon().
  void join(const CommOptions& options, at::Device device, Logger& logger);

  /// After join(): 1, unless ranks share GPUs.
  int ranks_per_gpu() const;

  /// Throws InputError on every rank, showing the first line that differs, unless all pass the same text.
  void require_same(std::string_view what, const std::string& text);

  /// Rank 0 runs `judge` on every rank's text, in rank order, and all ranks get its answer or its error. That takes a
  /// few requests to the store for each rank. It does not use the device, and waits as long as the slowest rank takes
  /// or until abandon(). One thread at a time may call this, require_same() or the two below.
  std::string decide(const std::string& text, const std::function<std::string(const Strings&)>& judge);

  /// Runs `action`. If it throws on any rank, every rank throws that message.
  void agree(const std::function<void()>& action);

  /// The same for an action that only rank 0 runs.
  void on_rank_0(const std::function<void()>& action);

  /// NCCL on a GPU and Gloo on the CPU. Meshes with the same members and purpose share one.
  std::shared_ptr<LazyCommunicator> communicator(const Mesh& mesh, at::Device device);

  /// How many are connected.
  int communicators() const;

  /// Shuts down those that are disconnected or gone. A communicator must never be used again once a graph that captured
  /// it is gone: NCCL 2.28 can then mix up the order of the messages that follow.
  void retire_communicators();

  /// After a failure: ends the collectives in flight, and waits for no peer until the next join(). Any thread may call
  /// it.
  void abandon();

 private:
  struct Connections;

  void share_gpus_if_needed(at::Device device, Logger& logger);

  Launch launch_;
  std::shared_ptr<Connections> connections_;
};

}  // namespace rhea
