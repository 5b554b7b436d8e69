#pragma once

#include "rhea/framework/parallel/fsdp.h"
#include "rhea/framework/parallel/handover_check.h"
#include "rhea/framework/parallel/input_offload.h"
#include "rhea/framework/parallel/partition.h"

namespace rhea {

/// All that belongs to one micro-batch on one stage, from its forward pass to its last weight gradient: the autograd
/// graph with the saved activations, what is to be recomputed, and the products that were put off. A stage of a
/// pipeline holds several at a time.
///
/// The pass runs the stage's blocks, and puts a hook into the graph on either side of each. In the backward pass, the
/// one behind a block gathers its weights again, and the one before it hands its gradients to FSDP.
class Pass final : public BlockRunner {
 public:
  /// `check` may be null.
  Pass(const Context& context, PassState start, Fsdp& fsdp, const StageOptions& options, HandoverCheck* check);
  Pass(const Pass&) = delete;
  Pass& operator=(const Pass&) = delete;

  /// Starts the graph at what the stage before has sent.
  Residual start_from(const Boundary& inputs);

  /// Runs the model's own code around its blocks, which `name` describes.
  void run_outside_blocks(const std::string& name, const Tensors& inputs, const std::function<void()>& code);

  /// Runs a range of the blocks. `next` is the bucket that is needed after them.
  void run_blocks(std::span<Block* const> blocks, Range range, Residual& x, const Batch& batch, Bucket* next);

  /// Ends the graph at `outputs`, and does not keep them.
  void end_at(const Boundary& outputs);

  /// From the gradients of the outputs to those of the inputs. With `defers`, the weights' gradients wait for
  /// run_deferred().
  Boundary backward(Boundary output_grads, bool defers);
  void run_deferred();

  /// From now on, each block's gradients are reduced as soon as they are complete.
  void reduce_block_by_block(bool is_last_in_step) { reduction_ = is_last_in_step; }

  PassState state;
  Boundary outputs;    ///< For the next stage.
  Tensor loss;         ///< On the last stage: this rank's part of the sum of the tokens' losses.
  Tensor grad_hidden;  ///< On the last stage: where the backward pass starts.

  /// The model has read the head's weight itself, so the backward pass needs it still.
  bool keeps_head = false;

  /// The embedding's gradient comes last, so nothing would be left to hide its reduction. With this, the first block's
  /// weight gradients are put off until that reduction has started.
  bool hides_root_reduction = false;

  InputOffload* offload = nullptr;  ///< For the inputs of recomputed blocks, if they leave the device.

 private:
  /// A model that only has Model::forward arrives here through its Blocks.
  void run(std::span<Block* const> blocks, Residual& x, const Batch& batch) override;
  void run_one(std::span<Block* const> blocks, size_t index, Residual& x, const Body& body) override;
  void with_head(const std::function<void()>& use) override;

  void run_block(std::span<Block* const> blocks, Range range, size_t i, Residual& x, const Body& body, Bucket* next);
  std::shared_ptr<Recomputer> compute(Block& block, size_t index, Residual& x, const Body& body);
  bool drop_frozen_graph(Residual& x);
  void finish_block(const Block& block);

  const Context& context_;
  Fsdp& fsdp_;
  const StageOptions& options_;
  HandoverCheck* check_;
  const HandoverCheck::Part* outside_blocks_ = nullptr;
  Tensor root_;  // Empty. It owns the graph.
  Boundary output_grads_, input_grads_;
  std::map<const Block*, int> awaited_backwards_;  // More than one if the model runs the block several times.
  DeferredGradients deferred_;
  const Block* deferring_block_ = nullptr;  // Whose weight gradients wait for the root's reduction.
  std::optional<bool> reduction_;           // If the pass reduces: whether for the last time in the step.
};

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
  bool may_stop_early_;  // In the backward pass, where all before is frozen.
  std::vector<Bucket*> buckets_;
  Bucket* first_block_ = nullptr;  // If it is known.
  std::optional<InputOffload> offload_;
};

}  // namespace rhea
