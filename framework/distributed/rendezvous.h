#pragma once

#include <torch/csrc/distributed/c10d/Store.hpp>

#include "rhea/framework/base/text.h"
#include "rhea/framework/distributed/launch.h"

namespace rhea {

using StorePtr = c10::intrusive_ptr<c10d::Store>;

/// Serves the job's TCP store or connects to it.
StorePtr open_store(const Launch& launch, std::chrono::milliseconds timeout);

/// Returns a part of `store` that no earlier attempt has used. A launcher's store outlives restarts, and its restart
/// count differs between nodes, so the ranks agree on a random prefix instead.
StorePtr isolate_attempt(const StorePtr& store, int rank, int world_size);

/// Rank 0 runs `judge` on every rank's text, in rank order, and all return its answer. The store gets a few requests
/// for each rank. Each `topic` serves once. It waits until `is_cancelled()`.
std::string decide(c10d::Store& store, const std::string& topic, int rank, int world_size, const std::string& text,
                   const std::function<std::string(const Strings&)>& judge, const std::function<bool()>& is_cancelled);

}  // namespace rhea
