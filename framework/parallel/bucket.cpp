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
std::vector<Pending> Bucket::launch(const std::vector<Transfer>& transfers, Mesh Weight::* mesh_of,
                                    const Start& start) const {
  struct Launch {
    const Mesh* mesh;
    at::ScalarType dtype;
    Tensors wholes, shards;
  };
  std::vector<Launch> launches;
  for (const Transfer& transfer : transfers) {
    const Mesh& mesh = transfer.weight->*mesh_of;
    auto found = std::ranges::find_if(launches, [&](const Launch& other) {
      return coalesce_ && other.mesh->name() == mesh.name() && other.dtype == transfer.whole.scalar_type();
    });
    Launch& joined =
        found != launches.end() ? *found : launches.emplace_back(Launch{&mesh, transfer.whole.scalar_type()});
    std::ranges::copy(transfer.wholes(), std::back_inserter(joined.wholes));
    std::ranges::copy(transfer.shards(), std::back_inserter(joined.shards));
  }
  std::vector<Pending> pending;
  pending.reserve(launches.size());
  for (const auto& [mesh, dtype, wholes, shards] : launches) pending.push_back(start(*mesh, wholes, shards));
  return pending;
}

void Bucket::start_gather() {
  if (!gathering_.empty()) return;
  for (Weight* weight : weights_) {
    if (weight->gathered_ || weight->stays_sharded_) continue;
    const bool is_codes = weight->gathers_codes();
    allocate_storage(is_codes ? weight->codes_ : weight->whole_);
    const Tensor stack = is_codes ? weight->codes_.view(at::kByte) : weight->whole_;
    gathering_.push_back({weight, has_inner_padding(*weight) ? at::empty_like(stack) : stack,
                          is_codes ? weight->shard_codes_.view(at::kByte) : weight->shard_value_, stack});
  }
  gathers_ =
      launch(gathering_, &Weight::shard_mesh_, [](const Mesh& mesh, const Tensors& wholes, const Tensors& shards) {
        return mesh.start_all_gather(wholes, shards);
      });
}

void Bucket::gather() {
  start_gather();
  wait_for(gathers_);
  for (const auto& [weight, whole, shard, stack] : std::exchange(gathering_, {})) {
    if (!whole.is_same(stack))
      restack(*weight, stack, whole, [](const Tensor& tight, const Tensor& padded) { tight.copy_(padded); });
    weight->gathered_ = true;
  }
}

void Bucket::release() {
  if (!gathering_.empty()) gather();  // A prefetch that was not needed after all.
  for (Weight* weight : weights_) {
    if (!weight->is_sharded()) continue;
    free_storage(weight->whole_);
    if (weight->codes_.defined()) free_storage(weight->codes_);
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
    whole = whole.to(weight->context_.reduce_dtype);
    const bool is_in_place = !weight->has_grad() && whole.dtype() == weight->shard_grad_.dtype();
    reducing_.push_back(
        {weight, whole, is_in_place ? weight->shard_grad_ : whole.new_empty(weight->shard_grad_.sizes())});
  }
  reductions_ =
      launch(reducing_, &Weight::gradient_mesh_, [](const Mesh& mesh, const Tensors& wholes, const Tensors& shards) {
        return mesh.start_reduce_scatter(shards, wholes);
      });
}

void Bucket::finish_reduce() {
  wait_for(reductions_);
  for (const auto& [weight, whole, shard, tight] : std::exchange(reducing_, {})) {
    if (!shard.is_same(weight->shard_grad_))
      weight->has_grad() ? weight->shard_grad_.add_(shard) : weight->shard_grad_.copy_(shard);
    weight->set_has_grad(true);
  }
}

bool Bucket::has_gradients() const {
  return std::ranges::any_of(weights_, [](const Weight* weight) { return weight->whole_grad_.defined(); });
}

bool Bucket::gathers_embedding() const {
  return std::ranges::any_of(weights_, [](Weight* weight) {
    return weight->is_sharded() && !weight->stays_sharded_ && weight->parameters()[0].role == Role::kEmbedding;
  });
}

double Bucket::gathered_bytes() const {
  double bytes = 0;
  for (const Weight* weight : weights_) {
    if (weight->is_sharded() && !weight->stays_sharded_)
      bytes += static_cast<double>((weight->gathers_codes() ? weight->codes_ : weight->whole_).nbytes());
  }
  return bytes;
}

double Bucket::whole_gradient_bytes() const {
  double bytes = 0;
  for (const Weight* weight : weights_) {
    if (weight->is_sharded() && !weight->stays_sharded_)
      bytes += static_cast<double>(weight->whole_.numel()) * sizeof(float);
  }
  return bytes;
}

std::vector<Pending> Bucket::start_replica_sum() const {
  if (replicas_.size() == 1) return {};
  std::vector<Pending> pending;
  Tensors shards;
  std::vector<std::pair<Tensor, Tensor>> sums;  // Each shard, and what travels for it: itself, or a copy in bf16.
  for (Weight* weight : weights_) {
    weight->is_being_summed_ = true;
    if (const Tensor& shard = weight->shard_grad_; weight->has_grad() && shard.numel() > 0)
      sums.emplace_back(shard, shards.emplace_back(shard.to(weight->context_.reduce_dtype)));
    if (!coalesce_ || weight == weights_.back())
      pending.push_back(replicas_.start_all_reduce(std::exchange(shards, {})));
  }
  pending.emplace_back([this, sums] {
    for (const auto& [shard, sum] : sums) {
      if (!sum.is_same(shard)) shard.copy_(sum);
    }
    for (Weight* weight : weights_) weight->is_being_summed_ = false;
  });
  return pending;
}

}  // namespace rhea
