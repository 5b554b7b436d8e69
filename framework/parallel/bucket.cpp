#include "rhea/framework/parallel/bucket.h"

#include <ATen/ATen.h>

#include "rhea/framework/runtime/autograd.h"

namespace rhea {
namespace {

int64_t true_rows(const Parameter& parameter) { return parameter.layout().outer().box().sizes[0]; }
int64_t shard_rows(const Parameter& parameter) { return parameter.master.padded().size(0); }
int64_t padded_rows(const Parameter& parameter) {
  return shard_rows(parameter) * parameter.layout().cuts().back().mesh.size();
}

Tensors split_rows(const Tensor& stack, Weight& weight, int64_t (*rows_of)(const Parameter&)) {
  Tensors parts;
  int64_t first = 0;
  for (const Parameter& parameter : weight.parameters()) {
    parts.push_back(stack.narrow(0, first, rows_of(parameter)));
    first += parts.back().size(0);
  }
  return parts;
}

bool has_inner_padding(Weight& weight) {
  return std::any_of(weight.parameters().begin(), weight.parameters().end() - 1,
                     [](const Parameter& parameter) { return true_rows(parameter) != padded_rows(parameter); });
}

/// Pairs each parameter's rows in the stack that layers see with its rows in the padded stack.
template <class Copy>
void restack(Weight& weight, const Tensor& tight, const Tensor& padded, const Copy& copy) {
  const Tensors padded_parts = split_rows(padded, weight, padded_rows);
  const Tensors tight_parts = split_rows(tight, weight, true_rows);
  for (size_t i = 0; i < tight_parts.size(); ++i)
    copy(tight_parts[i], padded_parts[i].narrow(0, 0, tight_parts[i].size(0)));
}

void wait_for(std::vector<Pending>& collectives) {
  for (Pending& collective : std::exchange(collectives, {})) collective.wait();
}

}  // namespace

Tensors Bucket::Transfer::wholes() const { return split_rows(whole, *weight, padded_rows); }
Tensors Bucket::Transfer::shards() const { return split_rows(shard, *weight, shard_rows); }

Bucket::Bucket(Weights weights, const ParallelDims& dims, bool coalesce)
    : weights_(std::move(weights)), replicas_(dims.dp_replicate), coalesce_(coalesce) {
  std::erase_if(weights_, [](Weight* weight) { return !weight->parameters()[0].layout().placement().is_here(); });
}

template <class Start>
std::vector<Pending> Bucket::launch(const std::vector<Transfer>& transfers, const Start& start) const {
  struct Launch {
    const Mesh* mesh;
    Tensors wholes, shards;
  };
  std::vector<Launch> launches;
  for (const Transfer& transfer : transfers) {
    const Mesh& mesh = transfer.weight->shard_mesh_;
    auto found = std::ranges::find_if(
        launches, [&](const Launch& other) { return coalesce_ && other.mesh->name() == mesh.name(); });
    Launch& joined = found != launches.end() ? *found : launches.emplace_back(Launch{&mesh});
    std::ranges::copy(transfer.wholes(), std::back_inserter(joined.wholes));
    std::ranges::copy(transfer.shards(), std::back_inserter(joined.shards));
  }
  std::vector<Pending> pending;
  pending.reserve(launches.size());
  for (const auto& [mesh, wholes, shards] : launches) pending.push_back(start(*mesh, wholes, shards));
  return pending;
}

void Bucket::start_gather() {
  if (!gathering_.empty()) return;
  for (Weight* weight : weights_) {
    if (weight->gathered_) continue;
    allocate_storage(weight->whole_);
    const Tensor whole = has_inner_padding(*weight) ? at::empty_like(weight->whole_) : weight->whole_;
    gathering_.push_back({weight, whole, weight->shard_value_});
  }
  gathers_ = launch(gathering_, [](const Mesh& mesh, const Tensors& wholes, const Tensors& shards) {
    return mesh.start_all_gather(wholes, shards);
  });
}

void Bucket::gather() {
  start_gather();
  wait_for(gathers_);
  for (const auto& [weight, whole, shard] : std::exchange(gathering_, {})) {
    if (!whole.is_same(weight->whole_)) {
      restack(*weight, weight->whole_, whole, [](const Tensor& tight, const Tensor& padded) { tight.copy_(padded); });
    }
    weight->gathered_ = true;
  }
}

void Bucket::release() {
  if (!gathering_.empty()) gather();  // A prefetch that was not needed after all.
  for (Weight* weight : weights_) {
    if (!weight->is_sharded()) continue;
    free_storage(weight->whole_);
    weight->gathered_ = false;
  }
}

void Bucket::start_reduce() {
  finish_reduce();
  for (Weight* weight : weights_) {
    Tensor whole = std::exchange(weight->whole_grad_, {});
    if (!whole.defined()) continue;
    if (has_inner_padding(*weight)) {
      const Tensor stack = std::exchange(whole, at::empty_like(whole));
      restack(*weight, stack, whole, [](const Tensor& tight, const Tensor& padded) { padded.copy_(tight); });
    }
    reducing_.push_back(
        {weight, whole, weight->has_grad() ? at::empty_like(weight->shard_grad_) : weight->shard_grad_});
  }
  reductions_ = launch(reducing_, [](const Mesh& mesh, const Tensors& wholes, const Tensors& shards) {
    return mesh.start_reduce_scatter(shards, wholes);
  });
}

void Bucket::finish_reduce() {
  wait_for(reductions_);
  for (const auto& [weight, whole, shard] : std::exchange(reducing_, {})) {
    if (weight->has_grad()) weight->shard_grad_ += shard;
    weight->set_has_grad(true);
  }
}

std::vector<Pending> Bucket::start_replica_sum() const {
  std::vector<Pending> pending;
  Tensors shards;
  for (Weight* weight : weights_) {
    weight->is_being_summed_ = replicas_.size() > 1;
    if (weight->has_grad() && weight->shard_grad_.numel() > 0) shards.push_back(weight->shard_grad_);
    if (!coalesce_ || weight == weights_.back())
      pending.push_back(replicas_.start_all_reduce(std::exchange(shards, {})));
  }
  pending.emplace_back([this] {
    for (Weight* weight : weights_) weight->is_being_summed_ = false;
  });
  return pending;
}

}  // namespace rhea
