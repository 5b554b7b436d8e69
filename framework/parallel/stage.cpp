#include "rhea/framework/parallel/stage.h"

#include <ATen/ATen.h>
#include <ATen/record_function.h>

#include "rhea/framework/base/error.h"
#include "rhea/framework/parallel/recompute_block.h"
#include "rhea/framework/runtime/autograd.h"
#include "rhea/framework/runtime/set_for_now.h"

namespace rhea {
namespace {

/// Passes the stream and the differentiable side tensors through one autograd function.
void pass_through(Residual& x, const std::function<Tensors(const Tensors&)>& function) {
  if (!at::GradMode::is_enabled()) return;
  const Strings names = differentiable_names(x.sides());
  Tensors tensors = x.terms();
  std::ranges::copy(tensors_of(x.sides(), names), std::back_inserter(tensors));
  tensors = function(tensors);
  const auto sides = tensors.end() - std::ssize(names);
  x = Residual({tensors.begin(), sides}, with_tensors(x.sides(), names, {sides, tensors.end()}));
}

/// Calls `hook` when the backward pass has the gradients of the stream and of the side tensors, as they are now.
void hook_into_backward(Residual& x, std::function<void()> hook) {
  pass_through(x, [&](const Tensors& tensors) { return on_backward(tensors, std::move(hook)); });
}

void carry_losses_in(Residual& x) {
  if (!PassState::current().pending_losses.empty()) pass_through(x, carry_losses);
}

/// LibTorch's complaints do not say where they arose. On a later stage, a likely cause is a tensor that an earlier one
/// left in a member of the model, and that is undefined here.
void naming_failures(const std::string& part, const Mesh& pp, const std::function<void()>& code) {
  const auto context = [&] {
    return str("in ", part, pp.size() > 1 ? "; in a pipeline, only the Residual passes between stages" : "");
  };
  try {
    code();
  } catch (c10::Error& error) {
    error.add_context(context());
    throw;
  } catch (const std::logic_error& error) {
    if (pp.size() == 1) throw;
    throw Error(error.what(), " (", context(), ")");
  }
}

/// Each op that has read a tensor with a gradient holds a reference to the autograd node that made it.
void require_unread(const Tensors& last_results, const std::string& block) {
  if (std::ranges::all_of(last_results, [](const Tensor& y) { return y.grad_fn().use_count() <= 1; })) return;
  throw InputError(block, " reads the result of the layer that it names in ends_with(), or its sum with the stream. ",
                   "Leave that call out.");
}

}  // namespace

Pass::Pass(const Context& context, PassState start, Fsdp& fsdp, const StageOptions& options, HandoverCheck* check)
    : state(std::move(start)), context_(context), fsdp_(fsdp), options_(options), check_(check) {
  state.block_runner = this;
}

Residual Pass::start_from(const Boundary& inputs) {
  const Strings names = differentiable_names(inputs);
  const auto forward = [&] {
    Tensors values = tensors_of(inputs, names);
    for (Tensor& value : values) value = value.detach();
    return Forward{values};
  };
  const auto backward = [this, names](const Tensors& grads, const Tensors& /*saved*/) {
    input_grads_ = with_tensors({}, names, grads);
    return Tensors{};
  };
  return residual_of(with_tensors(inputs, names, differentiable({}, forward, backward)));
}

void Pass::end_at(const Boundary& outputs) {
  const Strings names = differentiable_names(outputs);
  const auto backward = [this, names](const Tensors& /*grads*/, const Tensors& /*saved*/) {
    return tensors_of(std::exchange(output_grads_, {}), names);
  };
  const auto forward = [&] { return Forward{{outputs.at(kStream).new_empty({0})}}; };
  root_ = differentiable(tensors_of(outputs, names), forward, backward)[0];
}

void Pass::run_outside_blocks(const std::string& name, const Tensors& inputs, const std::function<void()>& code) {
  if (check_ != nullptr) {
    outside_blocks_ = check_->add_part({name, /*is_recomputed=*/false});
    check_->give(outside_blocks_, inputs);
  }
  const HandoverCheck::Scope watching(check_, outside_blocks_);
  naming_failures(name, context_.dims.pp, code);
}

void Pass::run(std::span<Block* const> blocks, Residual& x, const Batch& batch) {
  const HandoverCheck::Scope unwatched(nullptr, nullptr);
  const bool has_head = context_.dims.pp.size() == 1;
  run_blocks(blocks, {}, x, batch, has_head ? &fsdp_.head() : nullptr);
  if (has_head) fsdp_.before_use(fsdp_.head());
  if (check_ != nullptr) check_->give(outside_blocks_, all_tensors(x));
}

void Pass::run_one(std::span<Block* const> blocks, size_t index, Residual& x, const Body& body) {
  const HandoverCheck::Scope unwatched(nullptr, nullptr);
  run_block(blocks, {0, blocks.size()}, index, x, body, &fsdp_.head());
  if (check_ != nullptr) check_->give(outside_blocks_, all_tensors(x));
}

void Pass::with_head(const std::function<void()>& use) {
  const HandoverCheck::Scope unwatched(nullptr, nullptr);
  fsdp_.before_use(fsdp_.head());
  use();
}

void Pass::run_blocks(std::span<Block* const> blocks, Range range, Residual& x, const Batch& batch, Bucket* next) {
  carry_losses_in(x);
  range.end = std::min(range.end, blocks.size());
  for (size_t i = range.first; i < range.end; ++i)
    run_block(
        blocks, range, i, x, [block = blocks[i], batch](Residual& stream) { block->forward(stream, batch); }, next);
}

void Pass::run_block(std::span<Block* const> blocks, Range range, size_t i, Residual& x, const Body& body,
                     Bucket* next) {
  Block& block = *blocks[i];
  const Activity activity(block.path());
  RECORD_USER_SCOPE(block.path());
  Bucket& bucket = fsdp_.bucket_of(block);
  const bool is_first_with_gradient = drop_frozen_graph(x) || i == range.first;
  Bucket* previous = !is_first_with_gradient ? &fsdp_.bucket_of(*blocks[i - 1]) : nullptr;
  fsdp_.before_use(bucket, i + 1 < range.end ? &fsdp_.bucket_of(*blocks[i + 1]) : next);

  awaited_backwards_[&block] += at::GradMode::is_enabled() ? 1 : 0;
  hook_into_backward(x, [this, &block] { finish_block(block); });
  const std::shared_ptr<Recomputer> dropped = compute(block, i, x, body);
  const bool defers = i == 0 && std::exchange(hides_root_reduction, false);
  hook_into_backward(x, [this, &block, &bucket, previous, dropped, defers] {
    fsdp_.before_use(bucket, previous);
    if (dropped) dropped->restore();
    if (defers && reduction_ && state.deferred == nullptr) {
      deferring_block_ = &block;
      state.deferred = &deferred_;
    }
  });
  if (!state.has_met_trained_weight)
    state.has_met_trained_weight = !std::ranges::all_of(block.weights(), &Weight::is_frozen);
  drop_frozen_graph(x);
  if (i == range.first + 1) fsdp_.finish_reduce();  // That of the pass before, whose memory this frees.
  fsdp_.after_forward(bucket, /*is_last=*/i + 1 == range.end);
}

/// If all weights so far are frozen, this lets go of the graph behind `x`, with its activations and its hooks. So the
/// backward pass ends at the first block that has a trained weight, or that reads one of the model's.
bool Pass::drop_frozen_graph(Residual& x) {
  if (state.has_met_trained_weight) return false;
  pass_through(x, [](Tensors tensors) {
    for (Tensor& tensor : tensors) tensor = tensor.detach();
    return tensors;
  });
  awaited_backwards_.clear();
  return true;
}

/// Returns the activations that it has dropped, if any.
std::shared_ptr<Recomputer> Pass::compute(Block& block, size_t index, Residual& x, const Body& body) {
  const bool trains = at::GradMode::is_enabled();
  const bool is_recomputed = trains && options_.recompute.recomputes_block(index);
  const std::string name = "the block " + block.path();
  const bool is_compared = check_ != nullptr && !context_.device.is_meta();  // The check reads both runs' outputs.
  const auto run_once = [this, &block, body, name, is_recomputed, is_compared,
                         runs = std::make_shared<int>()](Residual& stream) {
    using enum PassState::BlockRun;
    const auto told = set_for_now(state.block_run, !is_recomputed ? kOnly
                                                   : ++*runs == 1 ? kFirstOfTwo
                                                                  : kRecomputation);
    const auto last = set_for_now(state.last_layer, is_recomputed ? block.last_layer() : nullptr);
    const auto skips = set_for_now(state.skips_last_layer, state.block_run == kRecomputation && !is_compared);
    const HandoverCheck::Part* part = check_ != nullptr ? check_->add_part({name, is_recomputed}) : nullptr;
    if (part != nullptr) check_->give(part, all_tensors(stream));
    const HandoverCheck::Scope watching(check_, part);
    naming_failures(name, context_.dims.pp, [&] { body(stream); });
    require_unread(std::exchange(state.last_results, {}), name);
    block.report_activation_rms(stream);
    carry_losses_in(stream);
  };
  if (is_recomputed) {
    x = recompute_in_backward(std::move(x), run_once, block.path(), /*checked=*/check_ != nullptr, offload);
    return nullptr;
  }
  auto recomputer = trains && options_.recompute.recomputes_ops() ? std::make_shared<Recomputer>() : nullptr;
  const auto reachable = set_for_now(state.recomputer, recomputer.get());
  run_once(x);
  if (recomputer) recomputer->drop(all_tensors(x));
  return recomputer;
}

void Pass::finish_block(const Block& block) {
  if (--awaited_backwards_[&block] > 0) return;
  Bucket& bucket = fsdp_.bucket_of(block);
  fsdp_.after_backward(bucket);
  const auto reduce = [this, &bucket](const Tensors& /*operands*/) {
    if (reduction_) fsdp_.reduce(bucket, *reduction_);
  };
  if (state.deferred == nullptr) return reduce({});
  deferred_.add(block.path(), {}, reduce);  // Behind the block's own products.
  if (deferring_block_ == &block) state.deferred = nullptr;
}

void Pass::run_deferred() {
  const PassState::Scope running(state);
  deferred_.run();
}

Boundary Pass::backward(Boundary output_grads, bool defers) {
  const Activity activity("the backward pass");
  const PassState::Scope running(state);
  const auto reachable = set_for_now(state.deferred, defers ? &deferred_ : nullptr);
  output_grads_ = std::move(output_grads);
  const Tensor root = std::exchange(root_, {});
  backpropagate({root}, {root.detach()});
  for (const auto& [block, count] : awaited_backwards_) {
    if (count > 0)
      throw Error("the loss does not depend on the input of the block ", block->path(),
                  ", so no gradient gets past it");
  }
  if (deferring_block_ != nullptr) {
    fsdp_.reduce(fsdp_.root(), /*is_last=*/false);  // The block may still add to a weight that it shares.
    run_deferred();
  }
  return std::exchange(input_grads_, {});
}

Stage::Stage(Model& model, Fsdp& fsdp, const StageOptions& options, const Partition& partition, int index)
    : model_(model),
      fsdp_(fsdp),
      options_(options),
      blocks_(partition.blocks_of(index)),
      is_first_(index == 0),
      is_last_(index == partition.stages() - 1),
      may_stop_early_(partition.stages() == 1 && std::ranges::any_of(model.weights(), &Weight::is_frozen)) {
  if (options.recompute.offload_inputs) offload_.emplace(model.context().device);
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
  start.has_met_trained_weight = !may_stop_early_ || !start.is_training;
  auto pass = std::make_unique<Pass>(model_.context(), std::move(start), fsdp_, options_, check);
  if (offload_) (pass->offload = &*offload_)->start_pass();
  const PassState::Scope running(pass->state);
  fsdp_.before_use(fsdp_.root(), first_block_);
  const Tensor hidden = run_model(*pass, batch, inputs);
  pass->keeps_head = std::ranges::any_of(model_.head().weights(), &Weight::expects_gradient);
  const int cp = batch.cp.size();
  if (cp > 1 && blocks_.end > blocks_.first && !pass->state.has_crossed_ranks) {
    throw InputError("parallelism.context_parallel_degree ", cp,
                     " gives a rank only a part of each sequence, and no block has looked at the other parts. The "
                     "model should use Attention or GatedDeltaNet, or attention() with AttentionSpec::of(batch).");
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
  pass.hides_root_reduction = is_first_ && is_last_ && fsdp_.root().reduces_embedding();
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
