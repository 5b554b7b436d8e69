#pragma once

#include <map>

#include "rhea/framework/nn/model.h"
#include "rhea/framework/parallel/bucket.h"

namespace rhea {

struct RecomputeOptions {
  enum class Mode : uint8_t { kNone, kSelective, kFull };

  Mode mode = Mode::kNone;
  std::string selective_option = "2";

  void describe(Schema& s);
};

struct ExecutorOptions {
  RecomputeOptions recompute;
  ParallelismOptions::Reshard reshard = ParallelismOptions::Reshard::kDefault;
  bool bucket_blocks = true;
  int64_t loss_chunk_tokens = 0;
};

/// Runs a model's forward and backward pass on the mesh. It gathers each block's weights just before use, recomputes
/// what was not kept, and reduces each block's gradients while the next block computes.
class Executor final : private BlockRunner {
 public:
  Executor(Model& model, ExecutorOptions options);
  ~Executor() override;
  Executor(const Executor&) = delete;
  Executor& operator=(const Executor&) = delete;

  /// Adds the gradient of batch.grad_scale * (sum of the tokens' losses), and returns this rank's part of that sum.
  /// After the step's `last` micro-batch, each gradient shard holds the sum over all ranks.
  Tensor forward_backward(const Batch& batch, const Tensor& labels, bool last);

  /// Returns this rank's part of the sum of the tokens' losses, and changes nothing.
  Tensor evaluate(const Batch& batch, const Tensor& labels);

 private:
  struct Unit {
    Bucket bucket;
    int awaited_backwards = 0;  // More than one if the model runs the block several times.
  };

  void run(std::span<Block* const> blocks, Residual& x, const Batch& batch) override;
  std::shared_ptr<Recomputer> compute(Block& block, size_t index, Residual& x, const Batch& batch) const;
  void gather(Unit& unit, Unit* next) const;
  void reduce(Unit& unit);
  void finish_reduce();
  void sum_over_tp() const;
  Unit make_unit(Weights weights) const;
  Weights loose_weights() const;

  Model& model_;
  ExecutorOptions options_;
  std::map<const Module*, Unit> blocks_;
  Unit head_;
  Unit root_;  // All other weights, such as the embedding. They stay gathered through a micro-batch.
  Unit* reducing_ = nullptr;
  bool last_ = false;
  std::vector<Unit*> unsummed_;
  std::vector<Pending> replica_sums_;
};

}  // namespace rhea
