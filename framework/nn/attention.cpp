#include "rhea/framework/nn/attention.h"

#include <ATen/ATen.h>

#include "rhea/framework/base/error.h"
#include "rhea/framework/runtime/autograd.h"
#include "rhea/kernels/head_gate/head_gate.h"

namespace rhea {
namespace {

/// heads * sigmoid(gate), both of [batch, length, heads, size].
Tensor sigmoid_gated(const Tensor& heads, const Tensor& gate) {
  const auto forward = [&] {
    const auto apply = [x = heads.variable_data(), z = gate.variable_data()] { return kernels::gate_heads(x, z); };
    const Tensor gated = apply();
    offer_to_recompute(gated, apply);
    return Forward{{gated}, {heads, gate}};
  };
  return differentiable({heads, gate}, forward, [](const Tensors& grads, const Tensors& saved) {
    const Tensor grad_gate = at::empty_like(saved[1]);
    return Tensors{kernels::gate_heads_backward(grad_gate, grads[0], saved[0], saved[1]).x, grad_gate};
  })[0];
}

}  // namespace

ScoreWatch::ScoreWatch(const Scope& scope, int64_t groups, std::vector<Rows> rows)
    : Module(scope),
      rows_(std::move(rows)),
      largest_(at::full({groups}, -INFINITY, context().options().dtype(at::kFloat))),
      logged_(add_metric("max_attention_score", ModelMetric::Reduction::kMax)) {}

void ScoreWatch::see(const Tensor& max_score) const {
  if (!logged_.is_wanted()) return;
  logged_.report(max_score);
  const int64_t groups = largest_.size(0) / tp().size();
  const Tensor own = largest_.narrow(0, tp().rank() * groups, groups);
  own.copy_(at::maximum(own, max_score.view({groups, -1}).amax(1)));
}

Attention::Attention(const Scope& scope, const AttentionShape& shape, Tensor rope_table, Init input_init,
                     Init output_init)
    : TokenMixer(scope),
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
  if (shape.qk_norm && shape.qk_gain == NormGain::kNone) {
    unit_gains_ = at::ones({2, shape.head_size}, context().options());
  } else if (shape.qk_norm) {
    const Init init = Init::constant(1 - offset_of(shape.qk_gain));
    qk_norm_ = &add_weight({{"q_norm.weight", {shape.head_size}, Role::kVector, init},
                            {"k_norm.weight", {shape.head_size}, Role::kVector, init}});
  }
  if (shape.output_gate) {
    gate_ = &add<Linear>("wg", shape.dim, shape.heads * shape.head_size, input_init, Linear::Split::kColumns,
                         shape.qkv_bias);
  }
  if (shape.sinks) sinks_ = &add_weight({{"sinks", {shape.heads}, Role::kVector, Init::constant(0), 0}});
  if (context().watches_scores) watch_scores();
}

void Attention::watch_scores() {
  using enum ScoreWatch::Makes;
  if (shape_.qk_norm || shape_.softcap) {
    throw InputError("optimizer.qk_clip would do nothing in ", path(), ", whose scores are bounded by ",
                     shape_.qk_norm ? "a QK norm" : "a soft cap");
  }
  std::vector<ScoreWatch::Rows> rows;
  for (Weight* weight : {&qkv_.weight(), qkv_.bias()}) {
    if (weight == nullptr) continue;
    rows.push_back({&weight->parameters()[0], {{shape_.head_size, kQueries}}});
    rows.push_back({&weight->parameters()[1], {{shape_.head_size, kKeys}}});
  }
  scores_ = &add<ScoreWatch>("scores", shape_.kv_heads, std::move(rows));
}

Tensor Attention::mix(const Activation& x, const Batch& batch) {
  const OptionalTensor gate = gate_ != nullptr ? OptionalTensor(by_head((*gate_)(x), batch)) : std::nullopt;
  return attend_and_watch(rotated_heads(x, batch), batch, gate);
}

Tensor Attention::attend(const Heads& heads, const Batch& batch) {
  if (gate_ != nullptr) throw Error(path(), " has an output gate, which attend() would leave out");
  if (scores_ != nullptr) {
    throw InputError("optimizer.qk_clip does not work in ", path(),
                     ", because the model changes the heads between their projections and the scores");
  }
  return attend_and_watch(heads, batch);
}

Tensor Attention::attend_and_watch(const Heads& heads, const Batch& batch, const OptionalTensor& gate) {
  AttentionSpec spec = AttentionSpec::of(batch);
  spec.window = shape_.window;
  spec.scale = shape_.scale;
  spec.softcap = shape_.softcap;
  if (sinks_ != nullptr) spec.sinks = sinks_->tensor();
  spec.wants_max_score = scores_ != nullptr;
  Tensor max_score;
  const auto attend = [&](const OptionalTensor& range) {
    spec.out_range = range;
    const Attended attended = attention(heads.q, heads.k, heads.v, spec);
    max_score = attended.max_score;
    const Tensor out = gate ? sigmoid_gated(attended.out, *gate) : attended.out;
    return std::pair(out.view({batch.size() * batch.local_length(), -1}), attended.codes);
  };
  const Activation out = gate ? attend(std::nullopt).first : output_.input_from(attend);
  if (scores_ != nullptr) scores_->see(max_score);
  return output_(out);
}

double Attention::flops_per_token(int64_t length) const {
  // As torchtitan and PaLM count: neither the causal mask nor documents save anything.
  const int64_t keys = std::min(length, shape_.window.value_or(length));
  return Module::flops_per_token(length) + 12.0 * static_cast<double>(shape_.heads * shape_.head_size * keys);
}

OptionalTensor Attention::norm_weight() const {
  return qk_norm_ != nullptr ? OptionalTensor(qk_norm_->value().view({2, -1})) : if_defined(unit_gains_);
}

Tensor Attention::by_head(const Tensor& qkv, const Batch& batch) const {
  return qkv.view({batch.size(), batch.local_length(), -1, shape_.head_size});
}

Tensors Attention::split_heads(const Tensor& heads) const {
  const int64_t kv_heads = shape_.kv_heads / tp().size();
  return heads.split_with_sizes({shape_.heads / tp().size(), kv_heads, kv_heads}, 2);
}

Attention::Heads Attention::plain_heads(const Activation& x, const Batch& batch) {
  const Tensors heads = split_heads(by_head(qkv_(x), batch));
  return {heads[0], heads[1], heads[2]};
}

/// One kernel follows the projection: it splits q, k and v, and does the norms and rope().
Attention::Heads Attention::rotated_heads(const Activation& x, const Batch& batch) {
  if (rope_table_.numel() > 0 && rope_table_.size(0) < batch.tokens.size(1))
    throw Error("the RoPE table has ", rope_table_.size(0), " positions, but a sequence has ", batch.tokens.size(1),
                " tokens");
  const bool counts_from_0 = !batch.documents && batch.cp.size() == 1 && batch.cache == nullptr;
  const OptionalTensor positions = counts_from_0 ? OptionalTensor() : batch.positions();
  const auto forward = [&](const Tensor& qkv) {
    // Only the norm's derivative needs the input, so without one the rotation overwrites it.
    const Tensor input = by_head(qkv, batch);
    const Tensor rotated = shape_.qk_norm ? at::empty_like(input) : input;
    kernels::rope_into(rotated, input, shape_.heads / tp().size(), rope_table_, norm_weight(), shape_.norm_eps,
                       positions, shape_.pairs, offset_of(shape_.qk_gain));
    return Forward{split_heads(rotated), {shape_.qk_norm ? input : Tensor()}};
  };
  const auto backward = [this, positions, size = batch.size(), length = batch.local_length()](
                            Tensors grads, const Tensors& saved, const Quantizer& quantizer) {
    for (const int i : {0, 1, 2}) {  // A model may leave one unused, such as the keys where layers share them.
      const int64_t heads = (i == 0 ? shape_.heads : shape_.kv_heads) / tp().size();
      if (!grads[i].defined()) grads[i] = at::zeros({size, length, heads, shape_.head_size}, context().options());
    }
    const auto grad =
        quantizer.for_width(shape_.head_size).for_width(rope_table_.size(1))([&](const OptionalTensor& range) {
          return kernels::rope_backward(grads[0], grads[1], grads[2], rope_table_, if_defined(saved[0]), norm_weight(),
                                        shape_.norm_eps, positions, shape_.pairs, offset_of(shape_.qk_gain), range);
        });
    if (qk_norm_ != nullptr) qk_norm_->add_gradient(grad.norm_weight);
    return grad.qkv.flatten(2).flatten(0, 1);
  };
  const Tensors heads = qkv_(x, {forward, backward});
  return {heads[0], heads[1], heads[2]};
}

}  // namespace rhea
