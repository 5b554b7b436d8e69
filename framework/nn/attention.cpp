#include "rhea/framework/nn/attention.h"

#include <ATen/ATen.h>

#include "rhea/framework/base/error.h"
#include "rhea/framework/nn/autograd.h"
#include "rhea/kernels/attention/attention.h"
#include "rhea/kernels/rope/rope.h"

namespace rhea {

Attention::Attention(const Scope& scope, const AttentionShape& shape, Tensor rope_table, Init input_init,
                     Init output_init)
    : Module(scope),
      shape_(shape),
      rope_table_(std::move(rope_table)),
      qkv_(add<Linear>("wqkv", shape.dim,
                       std::vector<Projection>{{"wq", shape.heads * shape.head_size, input_init},
                                               {"wk", shape.kv_heads * shape.head_size, input_init},
                                               {"wv", shape.kv_heads * shape.head_size, input_init}},
                       Linear::Split::kColumns, shape.qkv_bias)),
      output_(add<Linear>("wo", shape.heads * shape.head_size, shape.dim, output_init, Linear::Split::kRows,
                          shape.output_bias)) {
  if (shape.kv_heads % tp().size() != 0) {
    throw InputError("parallelism.tensor_parallel_degree ", tp().size(), " must divide the model's ", shape.heads,
                     " heads and ", shape.kv_heads, " key/value heads");
  }
  if (shape.qk_norm) {
    qk_norm_ = &add_weight({{"q_norm.weight", {shape.head_size}, Role::kVector, Init::constant(1)},
                            {"k_norm.weight", {shape.head_size}, Role::kVector, Init::constant(1)}});
  }
}

Tensor Attention::operator()(const Activation& x, const Batch& batch) { return output_(attend(qkv_(x), batch)); }

double Attention::flops_per_token(int64_t length) const {
  // As torchtitan and PaLM count: the causal mask saves nothing.
  return Module::flops_per_token(length) + 12.0 * static_cast<double>(shape_.heads * shape_.head_size * length);
}

Tensors Attention::split_heads(const Tensor& qkv) const {
  const int64_t kv_heads = shape_.kv_heads / tp().size();
  return qkv.split_with_sizes({shape_.heads / tp().size(), kv_heads, kv_heads}, 2);
}

OptionalTensor Attention::norm_weight() const {
  return qk_norm_ != nullptr ? OptionalTensor(qk_norm_->value().view({2, -1})) : std::nullopt;
}

Tensor Attention::attend(const Tensor& qkv, const Batch& batch) {
  const auto forward = [&] {
    const Tensor input = qkv.variable_data().view({batch.size(), batch.length(), -1, shape_.head_size});
    // Only the norm's derivative needs the input, so without one the rotation overwrites it.
    const Tensor rotated = qk_norm_ != nullptr ? at::empty_like(input) : input;
    kernels::rope_into(rotated, input, shape_.heads / tp().size(), rope_table_, norm_weight(), shape_.norm_eps);
    const Tensors heads = split_heads(rotated);
    const auto [out, log_sum_exp] = kernels::attention(heads[0], heads[1], heads[2], batch.attention_mask);
    return Forward{{out.view({qkv.size(0), -1})}, {input, rotated, out, log_sum_exp}};
  };
  const auto backward = [this, mask = batch.attention_mask](const Tensors& grads, const Tensors& saved) {
    const Tensors heads = split_heads(saved[1]);
    const auto [q, k, v] = kernels::attention_backward(grads[0].view_as(saved[2]), heads[0], heads[1], heads[2],
                                                       {saved[2], saved[3]}, mask);
    const auto grad = kernels::rope_backward(q, k, v, rope_table_, saved[0], norm_weight(), shape_.norm_eps);
    if (qk_norm_ != nullptr) qk_norm_->add_gradient(grad.norm_weight);
    return Tensors{grad.qkv.view({grads[0].size(0), -1})};
  };
  return differentiable({qkv}, forward, backward)[0];
}

}  // namespace rhea
