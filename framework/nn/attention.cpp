#include "rhea/framework/nn/attention.h"

#include <ATen/ATen.h>

#include "rhea/framework/base/error.h"
#include "rhea/framework/nn/autograd.h"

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
  if (shape.sinks) sinks_ = &add_weight({{"sinks", {shape.heads}, Role::kVector, Init::constant(0), 0}});
}

Tensor Attention::operator()(const Activation& x, const Batch& batch) {
  const Tensors heads = rotated_heads(qkv_(x), batch);
  AttentionSpec spec = AttentionSpec::of(batch);
  spec.window = shape_.window;
  spec.scale = shape_.scale;
  spec.softcap = shape_.softcap;
  if (sinks_ != nullptr) spec.sinks = sinks_->tensor();
  return output_(attention(heads[0], heads[1], heads[2], spec).out.view({batch.size() * batch.local_length(), -1}));
}

double Attention::flops_per_token(int64_t length) const {
  // As torchtitan and PaLM count: neither the causal mask nor documents save anything.
  const int64_t keys = std::min(length, shape_.window.value_or(length));
  return Module::flops_per_token(length) + 12.0 * static_cast<double>(shape_.heads * shape_.head_size * keys);
}

OptionalTensor Attention::norm_weight() const {
  return qk_norm_ != nullptr ? OptionalTensor(qk_norm_->value().view({2, -1})) : std::nullopt;
}

/// The split into q, k and v, the norms and rope(), in one kernel.
Tensors Attention::rotated_heads(const Tensor& qkv, const Batch& batch) {
  if (rope_table_.numel() > 0 && rope_table_.size(0) < batch.tokens.size(1))
    throw Error("the RoPE table has ", rope_table_.size(0), " positions, but a sequence has ", batch.tokens.size(1),
                " tokens");
  const bool counts_from_0 = !batch.attention_mask && batch.cp.size() == 1;
  const OptionalTensor positions = counts_from_0 ? OptionalTensor() : batch.positions();
  const auto forward = [&] {
    const int64_t heads = shape_.heads / tp().size();
    const int64_t kv_heads = shape_.kv_heads / tp().size();
    const Tensor input = qkv.variable_data().view({batch.size(), batch.local_length(), -1, shape_.head_size});
    // Only the norm's derivative needs the input, so without one the rotation overwrites it.
    const Tensor rotated = qk_norm_ != nullptr ? at::empty_like(input) : input;
    kernels::rope_into(rotated, input, heads, rope_table_, norm_weight(), shape_.norm_eps, positions, shape_.pairs);
    return Forward{rotated.split_with_sizes({heads, kv_heads, kv_heads}, 2), {qk_norm_ != nullptr ? input : Tensor()}};
  };
  const auto backward = [this, positions](const Tensors& grads, const Tensors& saved) {
    const auto grad = kernels::rope_backward(grads[0], grads[1], grads[2], rope_table_, if_defined(saved[0]),
                                             norm_weight(), shape_.norm_eps, positions, shape_.pairs);
    if (qk_norm_ != nullptr) qk_norm_->add_gradient(grad.norm_weight);
    return Tensors{grad.qkv.flatten(2).flatten(0, 1)};
  };
  return differentiable({qkv}, forward, backward);
}

}  // namespace rhea
