#pragma once

#include <future>
#include <map>

#include "rhea/framework/data/source.h"
#include "rhea/framework/distributed/mesh.h"

namespace rhea {

/// How a step's samples are dealt out: each rank of the batch mesh takes one run of them.
struct BatchPlan {
  int64_t micro_batches, size, length;

  int64_t samples_per_rank() const { return micro_batches * size; }
  Shape shape() const { return {2, micro_batches, size, length}; }  ///< Tokens, then labels.
};

/// Reads this rank's samples for a step, and meanwhile those of a later one on another thread.
class Loader {
 public:
  Loader(std::shared_ptr<const DataSource> source, const BatchPlan& plan, Mesh batch_mesh, int64_t vocab_size,
         at::Device device);

  /// int64 of the plan's shape, in host memory that is pinned if the device is a GPU.
  /// `first_sample` is the global number of the step's first sample.
  Tensor load(int64_t first_sample) { return load(first_sample, plan_.micro_batches); }

  /// With another number of micro-batches, which must not fall from one step to the next.
  Tensor load(int64_t first_sample, int64_t micro_batches);

  /// What load() would throw, or null. The batch is kept for it.
  std::exception_ptr failure_of(int64_t first_sample, int64_t micro_batches);

 private:
  std::shared_future<Tensor> request(int64_t first_sample, int64_t micro_batches);
  Tensor read(int64_t first_sample, int64_t micro_batches) const;

  std::shared_ptr<const DataSource> source_;
  BatchPlan plan_;
  Mesh mesh_;
  int64_t vocab_size_;
  at::Device device_;

  // By their first sample and their micro-batches. Last, so that its thread is joined first.
  std::map<std::pair<int64_t, int64_t>, std::shared_future<Tensor>> batches_;
};

}  // namespace rhea
