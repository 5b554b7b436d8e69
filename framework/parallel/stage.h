#pragma once

#include "rhea/framework/parallel/pass.h"

namespace rhea {

/// A run of a model's blocks on one rank. The first stage also runs what comes before the blocks, and the last one what
/// comes after them, the head and the loss. Without a pipeline, one stage is the whole model.
///
/// A stage holds nothing of a micro-batch: that is in its Pass. So a schedule may call these in any order in which each
/// pass's own steps follow one another.
class Stage {
 public:
  Stage(Model& model, Fsdp& fsdp, const StageOptions& options, const Partition& partition, int index);

  /// `inputs` are the outputs of the stage before. With gradients off, it only evaluates. `check` may be null.
  std::unique_ptr<Pass> forward(const Batch& batch, const Boundary& inputs, PassState start, HandoverCheck* check);

  /// From the gradients of the pass's outputs, which the last stage has already, to those of its inputs. backward()
  /// also adds the weights' gradients, layer by layer. backward_input() leaves those to backward_weights().
  Boundary backward(Pass& pass, Boundary output_grads);
  Boundary backward_input(Pass& pass, Boundary output_grads);
  void backward_weights(Pass& pass);

  /// Lets the pass's remaining work start the reduce() that will follow it, so that the two overlap.
  void reduce_during(Pass& pass, bool is_last_in_step);

  /// Frees the gathered weights, and reduces the gradients so far into their shards.
  void reduce(bool is_last_in_step);

 private:
  Tensor run_model(Pass& pass, const Batch& batch, const Boundary& inputs);
  Boundary run_backward(Pass& pass, Boundary output_grads, bool defers) const;

  Model& model_;
  Fsdp& fsdp_;
  const StageOptions& options_;
  Range blocks_;
  bool is_first_, is_last_;
  std::vector<Bucket*> buckets_;
  Bucket* first_block_ = nullptr;  // If it is known.
};

}  // namespace rhea
