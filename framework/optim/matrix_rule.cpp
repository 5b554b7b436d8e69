#include "rhea/framework/optim/matrix_rule.h"

#include <ATen/ATen.h>

#include "rhea/framework/optim/updater.h"
#include "rhea/framework/runtime/step_graph.h"
#include "rhea/kernels/float8/float8.h"
#include "rhea/kernels/matrix_step/matrix_step.h"

namespace rhea {

namespace {

using kernels::UpdateControl;

Tensor is_skipped(const Tensor& control) { return DeviceStruct<UpdateControl>(control)[&UpdateControl::skip] != 0; }

void set_unless_skipped(const Tensor& target, const Tensor& value, const Tensor& control) {
  target.copy_(at::where(is_skipped(control), target, value));
}

/// The batch's matrix i, as a view of a tensor that is shaped like its parameter's shard.
Tensor view_in(const Tensor& shard, const MatrixBatch& batch, size_t i) {
  const Box& part = batch.layout.box();
  return shard.flatten().narrow(0, batch.offsets[i], part.numel()).view(part.sizes);
}

kernels::CompactTensor master_of(const MatrixBatch& batch, size_t i) {
  const auto [data, rests] = batch.parameters[i]->master.compact();
  return {view_in(data, batch, i), rests ? OptionalTensor(view_in(*rests, batch, i)) : std::nullopt};
}

}  // namespace

Companion adamw_companion() {
  return {"companion", {Role::kEmbedding, Role::kHead, Role::kRouter, Role::kVector}, "{name: adamw}"};
}

void GroupStep::commit(const Tensor& target, const Tensor& value) const { set_unless_skipped(target, value, control); }

void GroupStep::report(const std::string& metric, const Tensor& values, double share) const {
  const auto found = metrics.find(metric);
  if (found == metrics.end()) throw Error("the rule reports ", quote(metric), ", which its group_plan() does not name");
  found->second.report(values, share);
}

Tensor MatrixBatch::gradients() const {
  if (grads.empty())
    throw Error("a rule's transform and refresh have no parts of the gradients. Read them in prepare or finish.");
  const Tensor factor = DeviceStruct<UpdateControl>(control)[&UpdateControl::grad_factor];
  return at::stack(grads).to(at::kFloat).mul_(factor).masked_fill_(skipped(), 0);
}

Tensor MatrixBatch::weights() const {
  if (offsets.empty())
    throw Error("a rule's transform and refresh have no parts of the weights. Read them in prepare or finish.");
  Tensors parts(offsets.size());
  for (size_t i = 0; i < parts.size(); ++i) parts[i] = master_of(*this, i).float32();
  return at::stack(parts);
}

void MatrixBatch::set_weights(const Tensor& parts) const {
  if (cohort->is_on_ball)
    throw InputError("optimizer.hyperball does not work with a rule that sets the weights itself");
  const Tensors kept = at::where(skipped(), weights(), parts).unbind();
  Tensors masters(kept.size());
  Tensors copies(kept.size());
  std::vector<Operand> codes;
  Tensors quantized_copies;
  for (size_t i = 0; i < kept.size(); ++i) {
    masters[i] = master_of(*this, i).data;
    copies[i] = view_in(parameters[i]->compute.local(), *this, i);
    if (const std::optional<Operand>& all = parameters[i]->quantized) {
      codes.push_back({view_in(all->values, *this, i), all->range});
      quantized_copies.push_back(copies[i]);
    }
  }
  if (example.master.local().scalar_type() == at::kFloat) {
    at::_foreach_copy_(masters, kept);
    if (example.has_compute_copy()) at::_foreach_copy_(copies, kept);
  } else {
    const Tensor step = DeviceStruct<UpdateControl>(control)[&UpdateControl::step];
    for (size_t i = 0; i < kept.size(); ++i) master_of(*this, i).store(kept[i], step);
  }
  kernels::requantize(codes, quantized_copies);
}

Tensor MatrixBatch::lr() const {
  return DeviceStruct<UpdateControl>(control)[&UpdateControl::lr_factor] * cohort->step.lr;
}

Tensor MatrixBatch::weight_decay() const {
  return DeviceStruct<UpdateControl>(control)[&UpdateControl::decay_factor] * cohort->step.weight_decay;
}

Tensor MatrixBatch::value(const Tunable& option) const {
  return option.ramp < 0 ? control.new_full({}, option.initial) : cohort->ramped[option.ramp];
}

Tensor MatrixBatch::sum_over_shards(const Tensor& partial) const {
  Tensor sum = partial.clone(at::MemoryFormat::Contiguous);
  if (offsets.empty()) return sum;  // An owner has whole matrices.
  for (const Cut& cut : layout.cuts()) cut.mesh.all_reduce(sum);
  return sum;
}

void MatrixBatch::add_to_total(int64_t total, const Tensor& parts) const {
  if (total < 0 || total >= group->totals.numel())
    throw Error("the rule adds to the total ", total, ", but its group_plan() has ", group->totals.numel());
  group->totals[total].add_(parts.sum(at::IntArrayRef(), /*keepdim=*/false, at::kDouble), element_share);
}

Matrices MatrixBatch::accumulate(const Tensor& momentum, const Tensor& weights) const {
  auto [x, norms] = kernels::accumulate_momentum(grads, {momentum}, {}, control, plan.dtype, weights);
  return {std::move(x), layout, std::move(norms)};
}

Matrices MatrixBatch::accumulate(const Tensor& momentum, const Momentum& weights) const {
  auto [x, norms] = kernels::accumulate_momentum(grads, {momentum}, weights, control, plan.dtype);
  return {std::move(x), layout, std::move(norms)};
}

Matrices MatrixBatch::accumulate_into(size_t place, const Tensor& weights) const {
  if (!plan.states.at(place).is_only_accumulated) return accumulate(state[place], weights);
  auto [x, norms] = kernels::accumulate_momentum(grads, stored[place], {}, control, plan.dtype, weights);
  return {std::move(x), layout, std::move(norms)};
}

void MatrixBatch::commit(const Tensor& target, const Tensor& value) const {
  set_unless_skipped(target, value, control);
}

void MatrixBatch::average(const Tensor& target, const Tensor& value, const Tensor& keep) const {
  target.lerp_(value.to(at::kFloat), (1 - keep) * ~skipped());
}

Tensor MatrixBatch::skipped() const { return is_skipped(control); }

}  // namespace rhea
