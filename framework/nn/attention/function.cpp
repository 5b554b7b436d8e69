#include "rhea/framework/nn/attention/function.h"

#include <ATen/ATen.h>

#include "rhea/framework/base/error.h"
#include "rhea/framework/nn/attention/context_parallel.h"
#include "rhea/framework/nn/sampling_cache.h"
#include "rhea/framework/runtime/autograd.h"
#include "rhea/kernels/decode/decode.h"
#include "rhea/kernels/float8/float8.h"

namespace rhea {
namespace {

/// Without q, k and v, which only autograd may keep.
kernels::AttentionProblem settings_of(const AttentionSpec& spec, int64_t size) {
  kernels::AttentionProblem p{.scale = spec.scale.value_or(1 / std::sqrt(size)),
                              .causal = spec.causal,
                              .window = spec.window,
                              .softcap = spec.softcap,
                              .mask = spec.mask,
                              .wants_max_score = spec.wants_max_score};
  if (!spec.sinks && spec.cp.size() == 1) p.out_range = spec.out_range;  // Otherwise the kernel's result is not final.
  if (spec.documents) {
    p.starts = spec.documents->starts();
    p.ends = spec.documents->ends();
  }
  return p;
}

kernels::AttentionProblem with_heads(kernels::AttentionProblem p, const Tensors& heads) {
  p.q = heads[0];
  p.k = heads[1];
  p.v = heads[2];
  return p;
}

/// A prompt attends to itself, and leaves its keys and values in the cache. Each later token attends to those.
kernels::AttentionOutputs attend_in_sampling(const kernels::AttentionProblem& p, SamplingCache& cache) {
  const Tensor keys = cache.room_for(p.k), values = cache.room_for(p.v);
  if (cache.is_stepping()) return kernels::attend_to_cache(p, keys, values, cache.places());
  keys.slice(1, 0, p.keys()).copy_(p.k);
  values.slice(1, 0, p.keys()).copy_(p.v);
  return kernels::attention_forward(p);
}

/// In a pass of its own, for a result that the attention kernel has not quantized.
Tensor quantized_heads(const Tensor& out, const Tensor& range) {
  return kernels::quantize(out.flatten(2).flatten(0, 1), range, kernels::Layouts::kPlain)
      .plain.values.view(out.sizes());
}

/// The kernels check the rest.
void check_attention(const Tensor& q, const Tensor& k, const Tensor& v, const AttentionSpec& spec) {
  const auto refuse = [](const auto&... words) { throw Error(c10::str("attention: ", words...)); };
  if (q.dim() != 4 || k.dim() != 4 || v.dim() != 4 || k.size(1) != q.size(1) || v.size(1) != q.size(1))
    refuse("q, k and v are ", q.sizes(), ", ", k.sizes(), " and ", v.sizes(),
           "; expected [batch, length, heads, size] with one length");
  if (spec.sinks && spec.sinks->sizes() != q.sizes().slice(2, 1))
    refuse("the sinks are ", spec.sinks->sizes(), "; expected one for each of ", q.size(2), " heads");
  if (const int64_t length = q.size(1) * spec.cp.size(); spec.documents && spec.documents->starts().size(1) != length)
    refuse("the documents cover ", spec.documents->starts().size(1), " tokens of a sequence, but it has ", length);
  if (spec.mask && spec.mask->requires_grad()) refuse("the mask needs a gradient, and would get none");
  if (spec.mask && spec.cp.size() > 1)
    throw InputError("parallelism.context_parallel_degree ", spec.cp.size(),
                     " does not work with a dense attention mask");
}

}  // namespace

AttentionSpec AttentionSpec::of(const Batch& batch) {
  return {.documents = batch.documents, .cp = batch.cp, .cache = batch.cache};
}

// A sink z takes the log-sum-exp from l to L = log(exp(l) + exp(z)), and shrinks the output by exp(l - L). Given those
// two results, the kernels' backward pass is right as it is. The sink's own gradient is that of any score:
// its probability exp(z - L) times (the gradient of L - grad_out . out).
Attended attention(const Tensor& q, const Tensor& k, const Tensor& v, const AttentionSpec& spec) {
  check_attention(q, k, v, spec);
  const kernels::AttentionProblem settings = settings_of(spec, q.size(3));
  Tensors inputs{q, k, v};
  if (spec.cp.size() > 1) PassState::current().has_crossed_ranks = true;
  if (spec.sinks) inputs.push_back(spec.sinks->to(at::kFloat).unsqueeze(1));

  Tensor max_score;
  Tensor quantized;
  const auto forward = [&] {
    const kernels::AttentionProblem own = with_heads(settings, inputs);
    auto [out, log_sum_exp, row_max, own_quantized] = spec.cache != nullptr ? attend_in_sampling(own, *spec.cache)
                                                      : spec.cp.size() > 1  ? shared_attention_forward(own, spec.cp)
                                                                            : kernels::attention_forward(own);
    if (spec.wants_max_score) max_score = spec.cp.all_gather(row_max.amax({0, 2}).unsqueeze(0)).amax(0);
    if (spec.sinks) {
      out.mul_((log_sum_exp - inputs[3]).sigmoid_().transpose(1, 2).unsqueeze(3));
      log_sum_exp = at::logaddexp(log_sum_exp, inputs[3]);
    }
    quantized = spec.out_range && !own_quantized.defined() ? quantized_heads(out, *spec.out_range) : own_quantized;
    return Forward{{out, log_sum_exp}, {q, k, v, out, log_sum_exp, spec.sinks ? inputs[3] : Tensor()}};
  };
  const auto backward = [settings, cp = spec.cp](const Tensors& grads, const Tensors& saved) {
    const kernels::AttentionUpstream u{saved[3], saved[4], grads[0].defined() ? grads[0] : at::zeros_like(saved[3]),
                                       if_defined(grads[1])};
    const kernels::AttentionProblem own = with_heads(settings, saved);
    const kernels::AttentionGradients heads =
        cp.size() > 1 ? shared_attention_backward(own, u, cp) : kernels::attention_backward(own, u);
    Tensors results{heads.q, heads.k, heads.v};
    if (const Tensor& sinks = saved[5]; sinks.defined()) {
      Tensor slope = -(u.grad_out.to(at::kFloat) * u.out).sum(3).transpose(1, 2);
      if (u.grad_log_sum_exp) slope = slope + *u.grad_log_sum_exp;
      results.push_back(((sinks - u.log_sum_exp).exp_() * slope).sum(Shape{0, 2}).unsqueeze(1));
    }
    return results;
  };
  const Tensors outputs = differentiable(inputs, forward, backward);
  return {outputs[0], outputs[1], max_score, quantized};
}

}  // namespace rhea
