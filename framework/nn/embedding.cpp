#include "rhea/framework/nn/embedding.h"

#include "rhea/framework/nn/sampling_cache.h"
#include "rhea/framework/nn/sequence_parallel.h"
#include "rhea/framework/runtime/autograd.h"
#include "rhea/kernels/embedding/embedding.h"

namespace rhea {

Embedding::Embedding(const Scope& scope, int64_t vocab_size, int64_t dim, Init init, Split split)
    : Module(scope),
      split_(split),
      weight_(add_weight({{"weight", {vocab_size, dim}, Role::kEmbedding, init, split == Split::kRows ? 0 : 1}})) {}

Tensor Embedding::operator()(const Tensor& ids) {
  const SamplingCache* cache = PassState::current().cache;
  return look_up(cache != nullptr ? cache->new_tokens(ids) : own_tokens(ids, context().dims.cp));
}

Tensor Embedding::look_up(const Tensor& ids) {
  const Tensor flat = ids.flatten().to(at::kLong).contiguous();
  const Tensor rows = weight_.stays_sharded() ? rows_from_shards(flat) : rows_from_table(flat);
  return split_ == Split::kRows ? scatter_tokens(rows, tp()) : rows;
}

void Embedding::stay_sharded_if_cheaper() {
  const int ranks = context().dims.dp_shard.size();
  const int64_t rows = weight_.parameters()[0].layout().global_shape()[0] / (split_ == Split::kRows ? tp().size() : 1);
  if (ranks > 1 && context().layers.pass_tokens > 0 && ranks * context().layers.pass_tokens <= rows)
    weight_.stay_sharded();
}

// Each rank looks up the ids of all ranks, and gets zeros for those outside its shard. So their sum is exact.
Tensor Embedding::rows_from_shards(const Tensor& ids) {
  const Mesh& ranks = context().dims.dp_shard;
  const int64_t first_id = weight_.parameters()[0].layout().box().offsets[0];
  const auto forward = [&] {
    const Tensor& shard = weight_.shard();
    const Tensor all_ids = ranks.all_gather(ids);
    return Forward{{ranks.reduce_scatter(kernels::embedding(shard, all_ids, first_id))}, {all_ids}};
  };
  const auto backward = [this, ranks, first_id](const Tensors& grads, const Tensors& saved) {
    if (weight_.is_frozen()) return Tensors{};
    const auto [buffer, accumulate] = weight_.claim_shard_gradient();
    kernels::embedding_backward_into(buffer, ranks.all_gather(grads[0]), saved[0], first_id, accumulate);
    return Tensors{};
  };
  return differentiable({}, forward, backward)[0];
}

Tensor Embedding::rows_from_table(const Tensor& ids) {
  const int64_t first_id = first_id_of(weight_);
  const auto forward = [&] { return Forward{{kernels::embedding(weight_.value(), ids, first_id)}, {ids}}; };
  const auto backward = [this, first_id](const Tensors& grads, const Tensors& saved) {
    if (weight_.is_frozen()) return Tensors{};
    const auto [buffer, accumulate] = weight_.claim_gradient();
    kernels::embedding_backward_into(buffer, grads[0], saved[0], first_id, accumulate);
    return Tensors{};
  };
  return differentiable({}, forward, backward)[0];
}

int64_t first_id_of(Weight& table) { return table.parameters()[0].layout().outer().box().offsets[0]; }

}  // namespace rhea
