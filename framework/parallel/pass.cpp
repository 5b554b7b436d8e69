#include "rhea/framework/parallel/pass.h"

#include <ATen/ATen.h>
#include <ATen/record_function.h>

#include "rhea/framework/base/activity.h"
#include "rhea/framework/nn/autograd.h"
#include "rhea/framework/nn/last_layer.h"
#include "rhea/framework/nn/recompute.h"
#include "rhea/framework/parallel/recompute_block.h"
#include "rhea/framework/runtime/set_for_now.h"

namespace rhea::parallel {
namespace {

using Reshard = ParallelismOptions::Reshard;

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

void carry_losses_in(Residual& x, Context& context) {
  if (!context.pending_losses.empty())
    pass_through(x, [&](const Tensors& tensors) { return carry_losses(context, tensors); });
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

}  // namespace

Pass::Pass(Context& context, Fsdp& fsdp, const StageOptions& options, HandoverCheck* check)
    : context_(context), fsdp_(fsdp), options_(options), check_(check) {
  context.pending_losses.clear();  // A pass that has failed may have left some.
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
  const auto reachable = set_for_now(context_.block_runner, this);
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
  if (has_head) fsdp_.gather(fsdp_.head());
  if (check_ != nullptr) check_->give(outside_blocks_, all_tensors(x));
}

void Pass::with_head(const std::function<void()>& use) {
  const HandoverCheck::Scope unwatched(nullptr, nullptr);
  fsdp_.gather(fsdp_.head());
  use();
}

void Pass::run_blocks(std::span<Block* const> blocks, Range range, Residual& x, const Batch& batch, Bucket* next) {
  const auto reachable = set_for_now(context_.block_runner, this);
  carry_losses_in(x, context_);
  const size_t end = std::min(range.end, blocks.size());
  for (size_t i = range.first; i < end; ++i) {
    Block& block = *blocks[i];
    const Activity activity(block.path());
    RECORD_USER_SCOPE(block.path());
    Bucket& bucket = fsdp_.bucket_of(block);
    Bucket* previous = i > range.first ? &fsdp_.bucket_of(*blocks[i - 1]) : nullptr;
    fsdp_.gather(bucket, i + 1 < end ? &fsdp_.bucket_of(*blocks[i + 1]) : next);

    awaited_backwards_[&block] += at::GradMode::is_enabled() ? 1 : 0;
    hook_into_backward(x, [this, &block] { finish_block(block); });
    const std::shared_ptr<Recomputer> dropped = compute(block, i, x, batch);
    const bool puts_off = i == 0 && std::exchange(hides_root_reduction, false);
    hook_into_backward(x, [this, &block, &bucket, previous, dropped, puts_off] {
      fsdp_.gather(bucket, previous);
      if (dropped) dropped->restore();
      if (puts_off && reduction_ && context_.deferred == nullptr) {
        put_off_block_ = &block;
        context_.deferred = &deferred_;
      }
    });
    if (i == range.first + 1) fsdp_.finish_reduce();  // That of the pass before, whose memory this frees.
    if (!keeps_weights(/*is_last_block=*/i + 1 == end)) bucket.release();
  }
}

/// Returns the activations that it has dropped, if any.
std::shared_ptr<Recomputer> Pass::compute(Block& block, size_t index, Residual& x, const Batch& batch) {
  const bool trains = at::GradMode::is_enabled();
  const bool is_recomputed = trains && options_.recompute.recomputes_block(index);
  const std::string name = "the block " + block.path();
  const bool is_compared = check_ != nullptr && !context_.device.is_meta();  // The check reads both runs' outputs.
  const auto last_layer = is_recomputed && !is_compared ? std::make_shared<LastLayer>() : nullptr;
  const auto run_block = [this, &block, batch, name, is_recomputed, last_layer,
                          runs = std::make_shared<int>()](Residual& stream) {
    using Run = Context::BlockRun;
    const auto told = set_for_now(context_.block_run, !is_recomputed ? Run::kOnly
                                                      : ++*runs == 1 ? Run::kFirstOfTwo
                                                                     : Run::kRecomputation);
    const HandoverCheck::Part* part = check_ != nullptr ? check_->add_part({name, is_recomputed}) : nullptr;
    if (part != nullptr) check_->give(part, all_tensors(stream));
    const HandoverCheck::Scope watching(check_, part);
    const auto forward = [&] { naming_failures(name, context_.dims.pp, [&] { block.forward(stream, batch); }); };
    if (!last_layer) {
      forward();
    } else if (*runs == 1) {
      last_layer->first_run(context_, forward);
    } else {
      last_layer->second_run(context_, forward);
    }
    block.report_activation_rms(stream);
    carry_losses_in(stream, context_);
  };
  if (is_recomputed) {
    x = recompute_in_backward(std::move(x), run_block, block.path(), /*checked=*/check_ != nullptr);
    return nullptr;
  }
  auto recomputer = trains && options_.recompute.recomputes_ops() ? std::make_shared<Recomputer>() : nullptr;
  const auto reachable = set_for_now(context_.recomputer, recomputer.get());
  run_block(x);
  if (recomputer) recomputer->drop(all_tensors(x));
  return recomputer;
}

/// Whether a block's weights stay gathered after its forward pass. A pipeline needs them again for the next
/// micro-batch. One stage needs only the last block's at once, for the backward pass.
bool Pass::keeps_weights(bool is_last_block) const {
  if (options_.reshard == Reshard::kAlways) return false;
  if (context_.dims.pp.size() > 1) return true;
  return at::GradMode::is_enabled() && (options_.reshard == Reshard::kNever || options_.keeps_weights || is_last_block);
}

void Pass::finish_block(const Block& block) {
  if (--awaited_backwards_[&block] > 0) return;
  Bucket& bucket = fsdp_.bucket_of(block);
  if (options_.reshard == Reshard::kAlways) bucket.release();
  const auto reduce = [this, &bucket](const Tensors& /*operands*/) {
    if (reduction_) fsdp_.reduce(bucket, *reduction_);
  };
  if (context_.deferred == nullptr) return reduce({});
  deferred_.add(block.path(), {}, reduce);  // Behind the block's own products.
  if (put_off_block_ == &block) context_.deferred = nullptr;
}

Boundary Pass::backward(Boundary output_grads, bool defers) {
  const Activity activity("the backward pass");
  const auto reachable = set_for_now(context_.deferred, defers ? &deferred_ : nullptr);
  output_grads_ = std::move(output_grads);
  const Tensor root = std::exchange(root_, {});
  backpropagate({root}, {root.detach()});
  for (const auto& [block, count] : awaited_backwards_) {
    if (count > 0)
      throw Error("the loss does not depend on the input of the block ", block->path(),
                  ", so no gradient gets past it");
  }
  if (put_off_block_ != nullptr) {
    fsdp_.reduce(fsdp_.root(), /*is_last=*/false);  // The block may still add to a weight that it shares.
    run_deferred();
  }
  return std::exchange(input_grads_, {});
}

}  // namespace rhea::parallel
