#pragma once

#include <deque>

#include "rhea/framework/base/json.h"
#include "rhea/framework/distributed/mesh.h"
#include "rhea/framework/parallel/boundary.h"

namespace rhea {

/// The messages between this rank and the other ranks of its pipeline. Sends and receives only start a transfer, which
/// then runs beside the computation.
///
/// A receiver must know a message's tensors before they arrive, and only the sender's model code decides them. So the
/// first message on each `route` is preceded by a description, for which the receiver's host waits. Every later one
/// must match it. In training that happens in the first step, which is not captured.
class Links {
 public:
  Links(Mesh pp, at::Device device) : pp_(std::move(pp)), device_(device) {}

  /// `route` is any text that both ends use for messages that are alike. It also appears in errors.
  void send(const std::string& route, int rank, const Boundary& message);

  struct Incoming {
    Boundary message;  ///< Not to be read before wait_for().
    int64_t ticket = -1;
  };
  Incoming receive(const std::string& route, int rank);

  /// Waits for that transfer, and for all that were started before it, whose buffers it then lets go of.
  void wait_for(int64_t ticket);
  void wait_for_all() { wait_for(started_); }

 private:
  void send_description(const Json& description, int rank);
  Json receive_description(int rank) const;
  int64_t start(Pending transfer);

  Mesh pp_;
  at::Device device_;
  std::map<std::string, Json> descriptions_;
  std::deque<Pending> in_flight_;
  int64_t started_ = 0;
};

}  // namespace rhea
