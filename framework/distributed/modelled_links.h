#pragma once

#include <deque>
#include <map>

#include "rhea/framework/distributed/link_speeds.h"
#include "rhea/framework/distributed/mesh.h"
#include "rhea/framework/runtime/side_stream.h"

namespace rhea {

/// Stands in for the other ranks of a job, so that one GPU can run one rank of it. A collective is a kernel that holds
/// as many multiprocessors as NCCL's, for as long as the links would take, and fills its result from this rank's own
/// data. So times and memory are realistic, and losses mean nothing.
class ModelledLinks {
 public:
  /// For each pipeline rank: what it sends to this one in the first step, or an undefined tensor where any values do.
  using Messages = std::map<int, std::deque<Tensor>>;

  ModelledLinks(const LinkSpeeds& speeds, at::Device device, Messages messages = {})
      : speeds_(speeds), device_(device), messages_(std::move(messages)) {}

  /// It must not outlive this object.
  std::shared_ptr<Communicator> communicator(const Mesh& mesh);

  /// What one kind of collective, such as "all-gather on tp", has asked of the links.
  struct Use {
    int64_t launches = 0;
    double seconds = 0, longest = 0;
  };
  std::map<std::string, Use> uses;

  /// The kinds that take only the time of their copies, in what is queued from now on.
  std::function<bool(const std::string& kind)> is_free = [](const std::string& /*kind*/) { return false; };

 private:
  class Link;

  LinkSpeeds speeds_;
  at::Device device_;
  Messages messages_;
  std::map<std::string, SideStream> streams_;  // One for each communicator that the real job would have.
  std::map<at::ScalarType, Tensor> noise_;
};

/// The same collectives, made late, so that code which does not wait for one reads the wrong values. On a GPU, each
/// starts after a random pause of up to `most_seconds`. On the CPU, its results are NaN until the wait.
std::shared_ptr<Communicator> delayed(std::shared_ptr<Communicator> communicator, at::Device device,
                                      double most_seconds);

}  // namespace rhea
