#include "rhea/framework/nn/gated_delta_net.h"

#include <ATen/ATen.h>

#include "rhea/framework/base/error.h"
#include "rhea/framework/nn/head_exchange.h"
#include "rhea/framework/nn/sampling_cache.h"
#include "rhea/kernels/delta_rule/delta_rule.h"
#include "rhea/kernels/head_gate/head_gate.h"
#include "rhea/kernels/short_conv/short_conv.h"

namespace rhea {
namespace {

DeltaNetShape divided(const DeltaNetShape& shape, int ranks) {
  if (shape.key_heads % ranks == 0) return shape;
  throw InputError("parallelism.tensor_parallel_degree ", ranks, " must divide the ", shape.key_heads,
                   " key heads of the model's recurrent layers");
}

/// As PyTorch starts a convolution.
std::vector<ParameterSpec> tap_specs(const DeltaNetShape& s) {
  const double bound = 1 / std::sqrt(s.taps);
  const auto spec = [&](const char* name, int64_t channels) {
    return ParameterSpec{name, {channels, 1, s.taps}, Role::kVector, Init::uniform(-bound, bound), 0};
  };
  return {spec("conv_q.weight", s.key_heads * s.key_size), spec("conv_k.weight", s.key_heads * s.key_size),
          spec("conv_v.weight", s.value_heads * s.value_size)};
}

/// As in Mamba-2: exp(A_log) is uniform from 1 to 16, and softplus(dt_bias) log-uniform from 0.001 to 0.1. So the heads
/// start by remembering from one token to a thousand.
std::vector<ParameterSpec> decay_specs(int64_t heads) {
  const auto spec = [&](const char* name, Init init, FirstValues values) {
    return ParameterSpec{.name = name,
                         .shape = {heads},
                         .role = Role::kVector,
                         .init = init,
                         .tp_axis = 0,
                         .in_float32 = true,
                         .first_values = std::move(values)};
  };
  return {spec("A_log", Init::uniform(1, 16), [](const Tensor& rate) { return rate.log(); }),
          spec("dt_bias", Init::uniform(std::log(1e-3), std::log(0.1)),
               [](const Tensor& log_step) { return log_step.exp().expm1().log(); })};
}

}  // namespace

void DeltaNetShape::describe(Schema& s) {
  constexpr int kMostHeads = 4096, kMostTaps = 64;
  s.field("linear_key_heads", key_heads, "Query and key heads of a recurrent layer").between(1, kMostHeads);
  s.field("linear_value_heads", value_heads, "Its value heads, a multiple of those").between(1, kMostHeads);
  s.field("linear_key_dim", key_size, "Size of such a key head; over 128 is slow")
      .between(1, kernels::kLargestGatedHead);
  s.field("linear_value_dim", value_size, "Size of such a value head").between(1, kernels::kLargestGatedHead);
  s.field("conv_taps", taps, "Tokens that its convolution spans; over 4 is slow").between(1, kMostTaps);
  s.field("max_beta", max_beta, "Its write strength is this x a sigmoid").above(0).at_most(2);
  s.require(value_heads % key_heads == 0, "linear_value_heads", "must be a multiple of linear_key_heads ", key_heads,
            ", but is ", value_heads);
}

/// One pass through all that lies between the matmuls. It is one autograd function, so that each kernel writes its part
/// of the projections' gradient in place.
class GatedDeltaNet::Recurrence {
 public:
  Recurrence(const GatedDeltaNet& layer, const Batch& batch)
      : layer_(layer),
        s_(layer.shape_),
        group_(s_.value_heads / s_.key_heads),
        qkv_widths_{s_.key_size, s_.key_size, group_ * s_.value_size},
        exchange_(batch.cp, s_.key_heads / layer.tp().size()),
        form_{batch.documents ? OptionalTensor(batch.documents->starts()) : std::nullopt, /*normalizes=*/true} {}

  /// y: [batch, local length, q | k | v | z].
  Forward forward(const Tensor& y, const Tensor& local_gates, SamplingCache* cache) const {
    const Tensor x = exchange_.gather(qkv_of(y), qkv_widths_), gates = exchange_.gather(local_gates, {group_, group_});
    const auto convolve = [*this, x] { return kernels::short_conv(x, taps(), form_.starts); };
    const Tensor qkv = cache != nullptr ? convolve_new_tokens(x, *cache) : convolve();
    OptionalTensor state;
    if (cache != nullptr)
      state = cache->state({y.size(0), gates.size(2) / 2, s_.key_size, s_.value_size}, gates.options());
    const auto [whole, kept] = kernels::gated_delta_rule(inputs(qkv, gates), form_, state);
    const Tensor o = by_head(exchange_.scatter(whole.flatten(2), {qkv_widths_[2]}));
    const auto gate = [*this, o, y] { return kernels::gate_heads(o, z_of(y), norm()); };
    const Tensor gated = gate();
    offer_to_recompute(qkv, convolve);
    offer_to_recompute(gated, gate);
    return {{gated}, {y, x, gates, qkv, kept, o}};
  }

  Tensors backward(const Tensor& grad, const Tensors& saved) const {
    const Tensor &y = saved[0], &x = saved[1], &gates = saved[2], &qkv = saved[3], &kept = saved[4], &o = saved[5];
    const Tensor grad_y = at::empty_like(y);
    const auto [grad_o, grad_norm] = kernels::gate_heads_backward(z_of(grad_y), grad, o, z_of(y), norm());
    const Tensor grad_whole = by_head(exchange_.gather(grad_o.flatten(2), {qkv_widths_[2]}));
    const auto grads = kernels::gated_delta_rule_backward(inputs(qkv, gates), form_, kept, grad_whole);
    const Tensor grad_x = exchange_.is_alone() ? qkv_of(grad_y) : at::empty_like(x);
    const Tensor grad_taps = kernels::short_conv_backward(grad_x, x, taps(), form_.starts, grads.qkv);
    if (!exchange_.is_alone()) qkv_of(grad_y).copy_(exchange_.scatter(grad_x, qkv_widths_));
    layer_.norm_.add_gradient(grad_norm);
    layer_.taps_.add_gradient(exchange_.among_all_rows(grad_taps, qkv_widths_));
    return {grad_y, exchange_.scatter(at::cat({grads.g, grads.beta}, 2), {group_, group_})};
  }

 private:
  int64_t qkv_channels() const { return layer_.taps_.memory().size(0); }
  Tensor by_head(const Tensor& x) const { return x.unflatten(2, {x.size(2) / s_.value_size, s_.value_size}); }
  Tensor qkv_of(const Tensor& y) const { return y.slice(2, 0, qkv_channels()); }
  Tensor z_of(const Tensor& y) const { return by_head(y.slice(2, qkv_channels())); }
  Tensor taps() const { return exchange_.own_rows(layer_.taps_.value().squeeze(1), qkv_widths_); }
  kernels::HeadNorm norm() const { return {layer_.norm_.value(), s_.norm_eps}; }

  kernels::DeltaRuleInputs inputs(const Tensor& qkv, const Tensor& gates) const {
    const Tensors heads = kernels::split_qkv(qkv, exchange_.own_heads(), s_.key_size, s_.value_size);
    const int64_t value_heads = gates.size(2) / 2;
    return {heads[0], heads[1], heads[2], gates.slice(2, 0, value_heads), gates.slice(2, value_heads)};
  }

  Tensor convolve_new_tokens(const Tensor& x, SamplingCache& cache) const {
    const Tensor last = cache.state({x.size(0), s_.taps - 1, x.size(2)}, x.options());
    const Tensor all = at::cat({last, x}, 1);
    last.copy_(all.slice(1, x.size(1)));
    return kernels::short_conv(all, taps(), std::nullopt).slice(1, s_.taps - 1);
  }

  const GatedDeltaNet& layer_;
  const DeltaNetShape& s_;
  int64_t group_;
  Shape qkv_widths_;  // For each key head.
  HeadExchange exchange_;
  kernels::DeltaRuleForm form_;
};

GatedDeltaNet::GatedDeltaNet(const Scope& scope, int64_t dim, const DeltaNetShape& shape, Init input_init,
                             Init output_init)
    : TokenMixer(scope),
      shape_(divided(shape, tp().size())),
      input_(add<Linear>("wqkvz", dim,
                         std::vector<Projection>{{"wq", shape.key_heads * shape.key_size, input_init},
                                                 {"wk", shape.key_heads * shape.key_size, input_init},
                                                 {"wv", shape.value_heads * shape.value_size, input_init},
                                                 {"wz", shape.value_heads * shape.value_size, input_init}},
                         Linear::Split::kColumns)),
      gates_(add<Linear>("wab", dim,
                         std::vector<Projection>{{"wa", shape.value_heads, input_init, /*is_precise=*/true},
                                                 {"wb", shape.value_heads, input_init, /*is_precise=*/true}},
                         Linear::Split::kNone)),
      output_(add<Linear>("wo", shape.value_heads * shape.value_size, dim, output_init, Linear::Split::kRows)),
      taps_(add_weight(tap_specs(shape))),
      decay_(add_weight(decay_specs(shape.value_heads))),
      norm_(add_weight({{"norm.weight", {shape.value_size}, Role::kVector, Init::constant(1)}})) {}

// Each TP rank projects its own tokens for all heads, since those few numbers are cheaper to gather than x.
Tensor GatedDeltaNet::gates(const Activation& x, const Batch& batch) {
  const Tensor all = gather_tokens(gates_(x), tp()).view({batch.size(), batch.local_length(), 2, tp().size(), -1});
  const Tensors ab = all.select(3, tp().rank()).to(at::kFloat).unbind(2);
  const Tensors decay = decay_.tensor().chunk(2);
  return at::cat({-decay[0].exp() * at::softplus(ab[0] + decay[1]), shape_.max_beta * ab[1].sigmoid()}, 2);
}

Tensor GatedDeltaNet::mix(const Activation& x, const Batch& batch) {
  const Tensor y = input_(x).view({batch.size(), batch.local_length(), -1}), g_and_beta = gates(x, batch);
  const Recurrence recurrence(*this, batch);
  const Tensors gated = differentiable(
      {y, g_and_beta}, [&] { return recurrence.forward(y.variable_data(), g_and_beta.variable_data(), batch.cache); },
      [recurrence](const Tensors& grads, const Tensors& saved) { return recurrence.backward(grads[0], saved); });
  return output_(gated[0].view({y.size(0) * y.size(1), -1}));
}

// A token reads each state twice and writes to it once. The backward pass counts as twice that.
double GatedDeltaNet::flops_per_token(int64_t length) const {
  return Module::flops_per_token(length) +
         18.0 * static_cast<double>(shape_.value_heads * shape_.key_size * shape_.value_size);
}

}  // namespace rhea
