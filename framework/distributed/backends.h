#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include "rhea/framework/distributed/mesh.h"

namespace rhea {

struct GroupSpec {
  c10::intrusive_ptr<c10d::Store> store;  ///< With a prefix of the group's own.
  int rank, size;
  std::chrono::milliseconds timeout;
  std::string name;
};

/// Both return once all members are connected.
c10::intrusive_ptr<c10d::Backend> connect_gloo(const GroupSpec& group, bool one_host);
c10::intrusive_ptr<c10d::Backend> connect_nccl(const GroupSpec& group, at::Device device);

/// Throws InputError if NCCL would hang in a job on several hosts.
void require_nccl_for_hosts();

/// Makes the back end's collectives in flight fail, on this rank and on its peers.
void interrupt(c10d::Backend& backend);

std::shared_ptr<Communicator> communicator_on(c10::intrusive_ptr<c10d::Backend> backend);

}  // namespace rhea
