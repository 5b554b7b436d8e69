#include "rhea/framework/optim/hyperball.h"

#include <ATen/ATen.h>

#include "rhea/framework/optim/matrices.h"
#include "rhea/framework/runtime/step_graph.h"
#include "rhea/kernels/multi_tensor/multi_tensor.h"

namespace rhea {

Hyperball::Hyperball(Cohorts& cohorts, Mesh world) : world_(std::move(world)) {
  Tensors numbers;
  std::vector<float> shares;
  std::vector<float> rates;
  int64_t all = 0;
  for (Cohort& cohort : cohorts) {
    for (Parameter* parameter : cohort.is_on_ball ? cohort.parameters : Parameters()) {
      const MatrixView view(*parameter, /*flatten=*/false);
      const int64_t count = c10::multiply_integers(view.leading_shape);
      const int64_t local = parameter->master.local().numel() > 0 ? view.local_count : 0;
      members_.push_back({&cohort, parameter, all, count, std::ssize(shares), local});
      const Tensor of_all = at::arange(all, all + count, at::kLong).view(view.leading_shape);
      numbers.push_back(Layout(view.leading_shape, view.leading_cuts).box().of(of_all).flatten().slice(0, 0, local));
      shares.insert(shares.end(), local, 1.0F / static_cast<float>(parameter->layout().copies(world_)));
      rates.insert(rates.end(), local, static_cast<float>(cohort.step.lr));
      all += count;
    }
  }
  radii_ = members_.at(0).parameter->master.local().new_zeros({all}, at::kFloat);
  numbers_ = at::cat(numbers).to(radii_.device());
  shares_ = at::tensor(shares).to(radii_.device());
  rates_ = at::tensor(rates).to(radii_.device());
}

Tensor Hyperball::norms(const std::function<Tensor(const Member&)>& shard_of) const {
  Tensors parts;
  for (const Member& member : members_) {
    if (member.local_count > 0)
      std::ranges::copy(member.matrices(shard_of(member)).unbind(), std::back_inserter(parts));
  }
  const Tensor squares = at::zeros_like(radii_);
  if (!parts.empty()) {
    const Tensor own = multi_tensor_l2_norm(parts, 1.0F, radii_.new_zeros({1}, at::kInt), true).per_tensor;
    squares.index_copy_(0, numbers_, own.square() * shares_);
  }
  world_.all_reduce(squares);
  return squares.sqrt();
}

void Hyperball::start() const {
  radii_.copy_(norms([](const Member& member) { return member.parameter->master.compact().float32(); }));
  const Tensor radii = radii_.cpu();
  for (const Member& member : members_) {
    if (radii.narrow(0, member.first, member.count).min().item<float>() > 0) continue;
    throw InputError("optimizer.hyperball keeps a matrix at its first norm, and ", member.parameter->name,
                     " starts at zero. Put such matrices in a group with hyperball: false.");
  }
}

void Hyperball::before_rule() const {
  for (const Member& member : members_)
    member.cohort->updates[member.parameter] = at::zeros_like(member.parameter->master.local(), at::kFloat);
}

void Hyperball::after_rule(const Tensor& control_fields) const {
  using kernels::UpdateControl;
  constexpr double kSmallest = 1e-10;
  const DeviceStruct<UpdateControl> control(control_fields);
  const auto update_of = [](const Member& member) { return member.cohort->updates.at(member.parameter); };
  const auto moves = [](const Member& member) { return member.local_count > 0 && member.parameter->has_grad; };
  const Tensor radii = radii_.index_select(0, numbers_);
  const Tensor lr = rates_ * control[&UpdateControl::lr_factor];

  // An update is -lr U, and zero in a skipped step.
  const Tensor sizes = at::maximum(norms(update_of).index_select(0, numbers_), kSmallest * lr);
  const Tensor stretches = at::where(sizes > 0, lr * radii / sizes, 0);
  for (const Member& member : members_) {
    if (!moves(member)) continue;
    Tensor update = member.matrices(update_of(member));
    if (const std::optional<ShardedTensor>& for_norms = member.parameter->update) {
      const Tensor tracked = member.matrices(for_norms->local());
      tracked.copy_(at::where(control[&UpdateControl::keep_update] != 0, update * member.own(stretches), tracked));
    }
    // The moved weights take the update's place, so that a compact master is rounded only once.
    at::addcmul_out(update, member.matrices(member.parameter->master.compact().float32()), update,
                    member.own(stretches));
  }

  const Tensor moved = norms(update_of).index_select(0, numbers_);
  const Tensor back = at::where(control[&UpdateControl::skip] != 0, 1, radii / moved.clamp_min(kSmallest));
  for (const Member& member : members_) {
    if (!moves(member)) continue;
    const kernels::CompactTensor master = member.parameter->master.compact();
    const Tensor result = master.data.scalar_type() == at::kFloat ? master.data : update_of(member);
    Tensor matrices = member.matrices(result);
    at::mul_out(matrices, member.matrices(update_of(member)), member.own(back));
    master.store(result, control[&UpdateControl::step]);
    member.parameter->refresh();
  }
  for (const Member& member : members_) member.cohort->updates.clear();
}

void Hyperball::list_state(std::vector<StateTensor>& all) const {
  for (const Member& member : members_) {
    all.push_back({member.parameter->name + "/hyperball_radius",
                   ShardedTensor::replicated(radii_.narrow(0, member.first, member.count))});
  }
}

}  // namespace rhea
