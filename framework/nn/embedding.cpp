#include "rhea/framework/nn/embedding.h"

#include "rhea/framework/nn/autograd.h"
#include "rhea/framework/nn/sequence_parallel.h"
#include "rhea/kernels/embedding/embedding.h"

namespace rhea {

Embedding::Embedding(const Scope& scope, int64_t vocab_size, int64_t dim, Init init, Split split)
    : Module(scope),
      split_(split),
      weight_(add_weight({{"weight", {vocab_size, dim}, Role::kEmbedding, init, split == Split::kRows ? 0 : 1}})) {}

Tensor Embedding::operator()(const Tensor& ids) { return look_up(own_tokens(ids, context().dims.cp)); }

Tensor Embedding::look_up(const Tensor& ids) {
  const Tensor flat = ids.flatten().to(at::kLong).contiguous();
  const int64_t first_id = first_id_of(weight_);
  const auto forward = [&] { return Forward{{kernels::embedding(weight_.value(), flat, first_id)}, {flat}}; };
  const auto backward = [this, first_id](const Tensors& grads, const Tensors& saved) {
    const auto [buffer, accumulate] = weight_.claim_gradient();
    kernels::embedding_backward_into(buffer, grads[0], saved[0], first_id, accumulate);
    return Tensors{};
  };
  const Tensor rows = differentiable({}, forward, backward)[0];
  return split_ == Split::kRows ? scatter_tokens(rows, tp()) : rows;
}

int64_t first_id_of(Weight& table) { return table.parameters()[0].layout().outer().box().offsets[0]; }

}  // namespace rhea
