#include "rhea/framework/parallel/executor.h"

#include <ATen/ATen.h>
#include <ATen/record_function.h>

#include <charconv>
#include <set>

#include "rhea/framework/base/activity.h"
#include "rhea/framework/nn/autograd.h"
#include "rhea/framework/nn/recompute.h"

namespace rhea {
namespace {

using Mode = RecomputeOptions::Mode;
using Reshard = ParallelismOptions::Reshard;

/// Zero unless the option is a positive integer.
size_t block_interval(const std::string& option) {
  size_t interval = 0;
  const char* end = option.data() + option.size();
  return std::from_chars(option.data(), end, interval).ptr == end ? interval : 0;
}

bool is_block(const Module* module) { return dynamic_cast<const Block*>(module) != nullptr; }

}  // namespace

void RecomputeOptions::describe(Schema& s) {
  s.choice("mode", mode, {{"none", Mode::kNone}, {"selective", Mode::kSelective}, {"full", Mode::kFull}},
           "Which activations are recomputed in the backward pass; `full` keeps only each block's input");
  s.field("selective_ac_option", selective_option,
          "For `selective`: N recomputes every Nth block; `op` recomputes all norms and activations, and no product");
  s.require(selective_option == "op" || block_interval(selective_option) > 0, "selective_ac_option",
            "must be op or a positive integer, but is ", quote(selective_option));
}

Executor::Executor(Model& model, ExecutorOptions options)
    : model_(model),
      options_(std::move(options)),
      head_(make_unit(model.head().weights())),
      root_(make_unit(loose_weights())) {
  for (const Module* module : model.modules()) {
    if (is_block(module)) blocks_.emplace(module, make_unit(module->weights()));
  }
  model.context().block_runner = this;
}

Executor::~Executor() { model_.context().block_runner = nullptr; }

Executor::Unit Executor::make_unit(Weights weights) const {
  return {Bucket(std::move(weights), model_.context().dims, options_.bucket_blocks)};
}

Weights Executor::loose_weights() const {
  std::set<Weight*> taken;
  for (const Module* module : model_.modules()) {
    if (!is_block(module) && module != &model_.head()) continue;
    for (Weight* weight : module->weights()) {
      if (!taken.insert(weight).second)
        throw Error("the block ", module->path(), " lies inside another; blocks cannot nest");
    }
  }
  Weights weights = model_.weights();
  std::erase_if(weights, [&](Weight* weight) { return taken.contains(weight); });
  return weights;
}

Tensor Executor::forward_backward(const Batch& batch, const Tensor& labels, bool last) {
  const at::AutoGradMode recording(true);
  last_ = last;
  if (last) {
    unsummed_ = {&root_, &head_};
    for (const Module* module : model_.modules()) {  // Not in the map's order, which differs between ranks.
      if (is_block(module)) unsummed_.push_back(&blocks_.at(module));
    }
  }

  root_.bucket.gather();
  const Tensor hidden = model_.forward(batch);
  head_.bucket.gather();
  Head::Loss loss = model_.head().loss(hidden, labels, batch.grad_scale, options_.loss_chunk_tokens);
  reduce(head_);
  {
    const Activity activity("the backward pass");
    backpropagate({hidden}, {std::move(loss.grad_hidden)});
  }
  reduce(root_);
  finish_reduce();

  for (auto& entry : blocks_) {
    if (std::exchange(entry.second.awaited_backwards, 0) > 0)
      throw Error("the loss does not depend on the block ", entry.first->path());
  }
  if (last) {
    // A block that this micro-batch left out may have a gradient from an earlier one.
    for (Unit* unit : std::exchange(unsummed_, {}))
      std::ranges::move(unit->bucket.start_replica_sum(), std::back_inserter(replica_sums_));
    for (Pending& sum : std::exchange(replica_sums_, {})) sum.wait();
    sum_over_tp();
  }
  return loss.sum;
}

Tensor Executor::evaluate(const Batch& batch, const Tensor& labels) {
  const at::NoGradGuard no_grad;
  root_.bucket.gather();
  const Tensor hidden = model_.forward(batch);
  head_.bucket.gather();
  const Tensor loss = model_.head().loss(hidden, labels, std::nullopt, options_.loss_chunk_tokens).sum;
  head_.bucket.release();
  root_.bucket.release();
  return loss;
}

void Executor::run(std::span<Block* const> blocks, Residual& x, const Batch& batch) {
  const bool training = at::GradMode::is_enabled();
  for (size_t i = 0; i < blocks.size(); ++i) {
    const Activity activity(blocks[i]->path());
    const bool is_last = i + 1 == blocks.size();
    Unit& unit = blocks_.at(blocks[i]);
    Unit* previous = i > 0 ? &blocks_.at(blocks[i - 1]) : nullptr;
    RECORD_USER_SCOPE(blocks[i]->path());
    gather(unit, is_last ? &head_ : &blocks_.at(blocks[i + 1]));

    unit.awaited_backwards += training ? 1 : 0;
    x = Residual(on_backward(x.terms(), [this, &unit] {
      if (--unit.awaited_backwards == 0) reduce(unit);
    }));
    const std::shared_ptr<Recomputer> dropped = compute(*blocks[i], i, x, batch);
    x = Residual(on_backward(x.terms(), [this, &unit, previous, dropped] {
      gather(unit, previous);
      if (dropped) dropped->restore();
    }));

    const bool keep = options_.reshard == Reshard::kNever || (options_.reshard == Reshard::kDefault && is_last);
    if (!keep || !training) unit.bucket.release();
  }
}

std::shared_ptr<Recomputer> Executor::compute(Block& block, size_t index, Residual& x, const Batch& batch) const {
  const Mode mode = at::GradMode::is_enabled() ? options_.recompute.mode : Mode::kNone;
  const size_t interval = mode == Mode::kFull ? 1 : block_interval(options_.recompute.selective_option);
  if (mode != Mode::kNone && interval > 0 && (index + 1) % interval == 0) {
    x = Residual(recompute_in_backward(x.value(), [&block, batch](const Tensor& input) {
      Residual stream(input);
      block.forward(stream, batch);
      return stream.value();
    }));
    return nullptr;
  }
  auto recomputer = mode == Mode::kSelective && interval == 0 ? std::make_shared<Recomputer>() : nullptr;
  model_.context().recomputer = recomputer.get();
  block.forward(x, batch);
  model_.context().recomputer = nullptr;
  if (recomputer) recomputer->drop(x.terms());
  return recomputer;
}

void Executor::gather(Unit& unit, Unit* next) const {
  unit.bucket.start_gather();
  if (next != nullptr && options_.bucket_blocks) next->bucket.start_gather();
  unit.bucket.gather();
}

/// One reduction stays in flight, behind the next block's backward pass.
void Executor::reduce(Unit& unit) {
  unit.bucket.release();
  finish_reduce();
  unit.bucket.start_reduce();
  reducing_ = &unit;
}

void Executor::finish_reduce() {
  Unit* unit = std::exchange(reducing_, nullptr);
  if (unit == nullptr) return;
  unit->bucket.finish_reduce();
  if (!last_) return;
  std::erase(unsummed_, unit);
  std::ranges::move(unit->bucket.start_replica_sum(), std::back_inserter(replica_sums_));
}

/// A parameter that TP does not cut has seen only this rank's tokens or heads.
void Executor::sum_over_tp() const {
  Tensors partial;
  for (const Parameter* parameter : model_.parameters()) {
    if (parameter->has_grad && parameter->layout().shards() < model_.context().dims.model.size())
      partial.push_back(parameter->grad.padded());
  }
  model_.context().dims.tp.start_all_reduce(partial).wait();
}

}  // namespace rhea
