#include "rhea/framework/parallel/stage.h"

namespace rhea {

Stage::Stage(Model& model, Fsdp& fsdp, const StageOptions& options, const Partition& partition, int index)
    : model_(model),
      fsdp_(fsdp),
      options_(options),
      blocks_(partition.blocks_of(index)),
      is_first_(index == 0),
      is_last_(index == partition.stages() - 1) {
  if (auto* sequential = dynamic_cast<SequentialModel*>(&model)) {
    const std::span<Block* const> all = sequential->parts().blocks.all();
    if (blocks_.first < std::min(blocks_.end, all.size())) first_block_ = &fsdp.bucket_of(*all[blocks_.first]);
  }
  // In a pipeline, a rank's stages share the root bucket, which FSDP reduces at the end of the step.
  if (partition.stages() == 1) {
    buckets_ = fsdp.buckets();
    return;
  }
  const std::span<Block* const> blocks = dynamic_cast<SequentialModel&>(model).parts().blocks.all();
  for (size_t i = blocks_.first; i < blocks_.end; ++i) buckets_.push_back(&fsdp.bucket_of(*blocks[i]));
  if (is_last_) buckets_.push_back(&fsdp.head());
}

std::unique_ptr<Pass> Stage::forward(const Batch& batch, const Boundary& inputs, PassState start,
                                     HandoverCheck* check) {
  auto pass = std::make_unique<Pass>(model_.context(), std::move(start), fsdp_, options_, check);
  const PassState::Scope running(pass->state);
  fsdp_.before_use(fsdp_.root(), first_block_);
  const Tensor hidden = run_model(*pass, batch, inputs);
  pass->keeps_head = std::ranges::any_of(model_.head().weights(), &Weight::expects_gradient);
  const int cp = batch.cp.size();
  if (cp > 1 && blocks_.end > blocks_.first && !pass->state.has_crossed_ranks) {
    throw InputError("parallelism.context_parallel_degree ", cp,
                     " gives a rank only a part of each sequence, and no block has looked at the other parts. The "
                     "model should use the Attention layer, or attention() with AttentionSpec::of(batch).");
  }
  if (!is_last_) return pass;

  // The head is outside autograd: it takes each chunk of tokens through its logits, the loss and both gradients at
  // once.
  const Head::Loss loss = model_.head().loss(hidden, batch);
  if (!pass->keeps_head) fsdp_.after_backward(fsdp_.head());
  pass->loss = loss.sum;
  pass->grad_hidden = loss.grad_hidden;
  pass->end_at({{kStream, hidden}});
  return pass;
}

/// Returns the hidden states on the last stage. Any other leaves its outputs in the pass.
Tensor Stage::run_model(Pass& pass, const Batch& batch, const Boundary& inputs) {
  Tensor hidden;
  const auto with_losses = [&](const Tensor& x) { return carry_losses({x})[0]; };
  auto* sequential = dynamic_cast<SequentialModel*>(&model_);
  if (sequential == nullptr) {
    pass.run_outside_blocks("the model's forward()", {}, [&] { hidden = with_losses(model_.forward(batch)); });
    return hidden;
  }
  pass.hides_root_reduction = is_first_ && is_last_ && fsdp_.root().gathers_embedding();
  Residual x = is_first_ ? Residual(Tensor()) : pass.start_from(inputs);
  if (is_first_) pass.run_outside_blocks("before_blocks()", {}, [&] { x = sequential->before_blocks(batch); });
  pass.run_blocks(sequential->parts().blocks.all(), blocks_, x, batch, is_last_ ? &fsdp_.head() : nullptr);
  if (is_last_) {
    fsdp_.before_use(fsdp_.head());
    pass.run_outside_blocks("after_blocks()", all_tensors(x),
                            [&] { hidden = with_losses(sequential->after_blocks(x, batch)); });
  } else {
    const Boundary outputs = boundary_of(std::move(x));
    pass.end_at(outputs);
    pass.outputs = detached(outputs);
  }
  return hidden;
}

Boundary Stage::backward(Pass& pass, Boundary output_grads) {
  return run_backward(pass, std::move(output_grads), /*defers=*/false);
}

Boundary Stage::backward_input(Pass& pass, Boundary output_grads) {
  return run_backward(pass, std::move(output_grads), /*defers=*/true);
}

Boundary Stage::run_backward(Pass& pass, Boundary output_grads, bool defers) const {
  if (is_last_) output_grads[kStream] = std::exchange(pass.grad_hidden, {});
  return pass.backward(std::move(output_grads), defers);
}

void Stage::backward_weights(Pass& pass) { pass.run_deferred(); }

void Stage::reduce_during(Pass& pass, bool is_last_in_step) {
  // The head's gradient is complete since the forward pass.
  if (is_last_ && !pass.keeps_head) fsdp_.reduce(fsdp_.head(), is_last_in_step);
  pass.reduce_block_by_block(is_last_in_step);
}

void Stage::reduce(bool is_last_in_step) {
  for (Bucket* bucket : buckets_) fsdp_.reduce(*bucket, is_last_in_step);
  if (is_last_in_step) fsdp_.finish_reduce();  // Otherwise the next pass starts beside it.
}

}  // namespace rhea
