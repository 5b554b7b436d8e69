#include "rhea/framework/parallel/fsdp.h"

#include <ATen/ATen.h>

#include "rhea/framework/base/error.h"
#include "rhea/framework/parallel/handover_check.h"
#include "rhea/framework/runtime/autograd.h"
#include "rhea/framework/runtime/host_memory.h"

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

Tensors Bucket::Transfer::wholes() const { return split_rows(whole, of->weight, padded_rows); }
Tensors Bucket::Transfer::shards() const { return split_rows(shard, of->weight, shard_rows); }

Bucket::Whole::Whole(Weight& sharded, const Bucket& owner) : weight(sharded), bucket(owner) {
  weight.set_gatherer(this);
}

bool Bucket::Whole::travels_quantized() const {
  const Weight::Shards& shards = weight.shards();
  return (bucket.options_.gathers_quantized || is_offloaded(shards.value)) && shards.quantized.defined() &&
         !needs_value && Context::is_training;
}

Tensor Bucket::Whole::value_shard() {
  const Tensor& value = weight.shards().value;
  if (!is_offloaded(value)) return value;
  if (needs_value && weight.is_frozen() && !fetched.defined()) fetched = value.clone();
  return fetched.defined() ? fetched : value.clone();
}

Bucket::Transfer Bucket::Whole::prepare_gather() {
  const Weight::Shards& shards = weight.shards();
  if (travels_quantized()) {
    quantized = at::empty_like(shards.whole, shards.quantized.dtype());
  } else {
    allocate_storage(shards.whole);
  }
  const Tensor stack = quantized.defined() ? quantized.view(at::kByte) : shards.whole;
  return {this, has_inner_padding(weight) ? at::empty_like(stack) : stack,
          quantized.defined() ? shards.quantized.view(at::kByte) : value_shard(), stack};
}

void Bucket::Whole::finish_gather(const Transfer& transfer) {
  if (!transfer.whole.is_same(transfer.tight))
    restack(weight, transfer.tight, transfer.whole,
            [](const Tensor& tight, const Tensor& padded) { tight.copy_(padded); });
  is_gathered = true;
}

void Bucket::Whole::release() {
  free_storage(weight.shards().whole);
  quantized.reset();
  is_gathered = false;
}

// A layer may read a matmul's weight for something else, as a tied embedding or a penalty does. All ranks run the same
// layers, so they can gather it again on the spot. From then on it travels in the compute dtype.
OptionalTensor Bucket::Whole::read(bool takes_quantized) {
  if (!is_gathered) {
    throw Error(weight.parameters()[0].name, " is used while it is not gathered. Use a block's weights only inside ",
                "that block, and give weights that several blocks share to the model.");
  }
  if (!quantized.defined()) return std::nullopt;
  if (takes_quantized) return quantized.narrow(0, 0, weight.memory().size(0));
  const HandoverCheck::Scope unwatched(nullptr, nullptr);
  needs_value = true;
  release();
  const Transfer transfer = prepare_gather();
  weight.shards().mesh.start_all_gather(transfer.wholes(), transfer.shards()).wait();
  finish_gather(transfer);
  return std::nullopt;
}

// A matrix's gradient that will travel in bf16 is written in bf16, as long as nothing is added to it.
Weight::GradientTarget Bucket::Whole::claim_gradient() {
  const Context& context = bucket.context_;
  const Role role = weight.parameters()[0].role;
  const at::ScalarType dtype = weight.memory().scalar_type();
  const bool stays_in_dtype = context.layers.reduce_dtype == dtype &&
                              (role == Role::kMatrix || role == Role::kExpert) && context.dims.tp.size() == 1 &&
                              context.dims.pp.size() == 1 && !bucket.options_.keeps_gradients;
  const bool accumulate = grad.defined();
  grad = accumulate ? grad.to(at::kFloat) : at::empty_like(weight.shards().whole, stays_in_dtype ? dtype : at::kFloat);
  return {grad.narrow(0, 0, weight.memory().size(0)), accumulate};
}

Bucket::Bucket(Weights weights, const Context& context, const GatherOptions& options)
    : weights_(std::move(weights)), context_(context), options_(options) {
  std::erase_if(weights_, [](Weight* weight) { return !weight->parameters()[0].layout().placement().is_here(); });
  for (Weight* weight : weights_) {
    if (weight->shards().whole.defined() && !weight->stays_sharded()) wholes_.emplace_back(*weight, *this);
  }
}

template <class Start>
std::vector<Pending> Bucket::launch(const std::vector<Transfer>& transfers, Mesh Weight::Shards::* mesh_of,
                                    const Start& start) const {
  struct Launch {
    const Mesh* mesh;
    at::ScalarType dtype;
    Tensors wholes, shards;
  };
  std::vector<Launch> launches;
  for (const Transfer& transfer : transfers) {
    const Mesh& mesh = transfer.of->weight.shards().*mesh_of;
    auto found = std::ranges::find_if(launches, [&](const Launch& other) {
      return options_.coalesces && other.mesh->name() == mesh.name() && other.dtype == transfer.whole.scalar_type();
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
  for (Whole& whole : wholes_) {
    if (!whole.is_gathered && whole.is_at_hand()) {
      whole.quantized = whole.weight.shards().quantized;
      whole.is_gathered = true;
    }
    if (!whole.is_gathered) gathering_.push_back(whole.prepare_gather());
  }
  gathers_ =
      launch(gathering_, &Weight::Shards::mesh, [](const Mesh& mesh, const Tensors& wholes, const Tensors& shards) {
        return mesh.start_all_gather(wholes, shards);
      });
}

void Bucket::gather() {
  start_gather();
  wait_for(gathers_);
  for (const Transfer& transfer : std::exchange(gathering_, {})) transfer.of->finish_gather(transfer);
}

void Bucket::release() {
  if (!gathering_.empty()) gather();  // A prefetch that was not needed after all.
  for (Whole& whole : wholes_) whole.release();
}

void Bucket::start_reduce() {
  finish_reduce();
  for (Whole& of : wholes_) {
    Tensor whole = std::exchange(of.grad, {});
    if (!whole.defined()) continue;
    if (has_inner_padding(of.weight)) {
      const Tensor stack = std::exchange(whole, at::empty_like(whole));
      restack(of.weight, stack, whole, [](const Tensor& tight, const Tensor& padded) { padded.copy_(tight); });
    }
    whole = whole.to(context_.layers.reduce_dtype);
    const Tensor& shard = of.weight.shards().grad;
    const bool is_in_place = !of.weight.has_gradient() && whole.dtype() == shard.dtype();
    reducing_.push_back({&of, whole, is_in_place ? shard : whole.new_empty(shard.sizes())});
  }
  reductions_ = launch(reducing_, &Weight::Shards::gradient_mesh,
                       [](const Mesh& mesh, const Tensors& wholes, const Tensors& shards) {
                         return mesh.start_reduce_scatter(shards, wholes);
                       });
}

void Bucket::finish_reduce() {
  wait_for(reductions_);
  for (const auto& [of, whole, sum, tight] : std::exchange(reducing_, {})) {
    if (!sum.is_same(of->weight.shards().grad)) of->weight.add_to_shards(sum);
    of->weight.set_has_gradient(true);
  }
}

bool Bucket::has_gradients() const {
  return std::ranges::any_of(wholes_, [](const Whole& whole) { return whole.grad.defined(); });
}

bool Bucket::reduces_embedding() const {
  return std::ranges::any_of(wholes_, [](const Whole& whole) {
    return whole.weight.parameters()[0].role == Role::kEmbedding && !whole.weight.is_frozen();
  });
}

double Bucket::gathered_bytes() const {
  double bytes = 0;
  for (const Whole& whole : wholes_) {
    const Weight::Shards& shards = whole.weight.shards();
    if (whole.is_at_hand()) continue;
    bytes += static_cast<double>(shards.whole.numel() *
                                 (whole.travels_quantized() ? shards.quantized : shards.value).element_size());
  }
  return bytes;
}

double Bucket::whole_gradient_bytes() const {
  double bytes = 0;
  for (const Whole& whole : wholes_) {
    const Weight::Shards& shards = whole.weight.shards();
    if (!whole.weight.is_frozen() && shards.mesh.size() > 1)
      bytes += static_cast<double>(shards.whole.numel()) * sizeof(float);
  }
  return bytes;
}

std::vector<Pending> Bucket::start_replica_sum() const {
  const Mesh& replicas = context_.dims.dp_replicate;
  if (replicas.size() == 1) return {};
  std::vector<Pending> pending;
  Tensors shards;
  std::vector<std::pair<Tensor, Tensor>> sums;  // Each shard, and what travels for it: itself, or a copy in bf16.
  for (Weight* weight : weights_) {
    weight->close_gradient(true);
    if (const Tensor& shard = weight->shards().grad; weight->has_gradient() && shard.numel() > 0)
      sums.emplace_back(shard, shards.emplace_back(shard.to(context_.layers.reduce_dtype)));
    if (!options_.coalesces || weight == weights_.back())
      pending.push_back(replicas.start_all_reduce(std::exchange(shards, {})));
  }
  pending.emplace_back([this, sums] {
    for (const auto& [shard, sum] : sums) {
      if (!sum.is_same(shard)) shard.copy_(sum);
    }
    for (Weight* weight : weights_) weight->close_gradient(false);
  });
  return pending;
}

Fsdp::Fsdp(Model& model, const StageOptions& options)
    : model_(model), reshard_(options.reshard), options_{options.bucket_blocks, options.gathers_quantized} {
  std::set<Weight*> taken;
  for (const Module* module : model.modules()) {
    if (dynamic_cast<const Block*>(module) == nullptr && module != &model.head()) continue;
    for (Weight* weight : module->weights()) {
      if (!taken.insert(weight).second)
        throw Error("the block ", module->path(), " lies inside another; blocks cannot nest");
    }
    bucket_of_[module] = &buckets_.emplace_back(module->weights(), model.context(), options_);
  }
  Weights others = model.weights();
  std::erase_if(others, [&](Weight* weight) { return taken.contains(weight); });
  buckets_.emplace_front(std::move(others), model.context(), options_);
}

std::vector<Bucket*> Fsdp::buckets() {
  std::vector<Bucket*> all;
  all.reserve(buckets_.size());
  for (Bucket& bucket : buckets_) all.push_back(&bucket);
  return all;
}

void Fsdp::before_use(Bucket& bucket, Bucket* next) const {
  bucket.start_gather();
  if (next != nullptr && options_.coalesces) next->start_gather();
  bucket.gather();
}

// A pipeline needs the weights again for the next micro-batch. One stage needs only the last bucket's at once.
void Fsdp::after_forward(Bucket& bucket, bool is_last) const {
  using enum ParallelismOptions::Reshard;
  const bool is_needed_soon =
      Context::is_training && (reshard_ == kNever || keeps_ != ParallelismOptions::Keep::kNothing || is_last);
  if (reshard_ == kAlways || (model_.context().dims.pp.size() == 1 && !is_needed_soon)) bucket.release();
}

void Fsdp::after_backward(Bucket& bucket) const {
  if (reshard_ == ParallelismOptions::Reshard::kAlways) bucket.release();
}

void Fsdp::keep_between_passes(ParallelismOptions::Keep keep) {
  keeps_ = keep;
  options_.keeps_gradients = keep == ParallelismOptions::Keep::kWeightsAndGradients;
}

// The root's weights stay until the end of the step.
void Fsdp::reduce(Bucket& bucket, bool is_last) {
  if (is_last || (keeps_ == ParallelismOptions::Keep::kNothing && &bucket != &root())) bucket.release();
  if (!is_last && !bucket.has_gradients()) return;
  finish_reduce();
  bucket.start_reduce();
  reducing_ = &bucket;
  is_last_reduction_ = is_last;
}

void Fsdp::finish_reduce() {
  Bucket* bucket = std::exchange(reducing_, nullptr);
  if (bucket == nullptr) return;
  bucket->finish_reduce();
  if (is_last_reduction_ && summed_.insert(bucket).second)
    std::ranges::move(bucket->start_replica_sum(), std::back_inserter(replica_sums_));
}

void Fsdp::finish_step() {
  for (Bucket& bucket : buckets_) reduce(bucket, /*is_last=*/true);  // For most of them there is nothing left to do.
  finish_reduce();
  for (Pending& sum : std::exchange(replica_sums_, {})) sum.wait();
  summed_.clear();
  sum_over_tp();
}

void Fsdp::release_all() {
  for (Bucket& bucket : buckets_) bucket.release();
}

/// A parameter that TP does not cut has seen only this rank's tokens or heads.
void Fsdp::sum_over_tp() const {
  const ParallelDims& dims = model_.context().dims;
  Tensors partial;
  for (const Parameter* parameter : model_.parameters()) {
    if (parameter->has_grad && parameter->layout().shards() < dims.model.size())
      partial.push_back(parameter->grad.padded());
  }
  dims.tp.start_all_reduce(partial).wait();
}

}  // namespace rhea
