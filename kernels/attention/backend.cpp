#include "rhea/kernels/attention/backend.h"

#include <ATen/ATen.h>

namespace rhea::kernels {

AttentionOutputs blank_outputs(const AttentionProblem& p) {
  const Tensor rows = p.q.new_empty({p.q.size(0), p.q.size(2), p.queries()}, at::kFloat);
  return {p.q.new_empty({p.q.size(0), p.queries(), p.q.size(2), p.v.size(3)}), rows,
          p.wants_max_score ? at::empty_like(rows) : Tensor()};
}

AttentionGradients blank_gradients(const AttentionProblem& p) {
  return {p.q.new_empty(p.q.sizes()), p.k.new_empty(p.k.sizes()), p.v.new_empty(p.v.sizes())};
}

Tensor with_channels(const Tensor& x, int64_t channels) {
  return x.size(3) == channels ? x : at::constant_pad_nd(x, {0, channels - x.size(3)}).contiguous();
}

AttentionProblem with_channels(AttentionProblem p, int64_t key_size, int64_t value_size) {
  p.q = with_channels(p.q, key_size);
  p.k = with_channels(p.k, key_size);
  p.v = with_channels(p.v, value_size);
  return p;
}

AttentionUpstream with_channels(AttentionUpstream u, int64_t value_size) {
  u.out = with_channels(u.out, value_size);
  u.grad_out = with_channels(u.grad_out, value_size);
  return u;
}

AttentionOutputs cut_to(const AttentionProblem& p, AttentionOutputs outputs) {
  if (outputs.out.size(3) != p.v.size(3)) outputs.out = outputs.out.narrow(3, 0, p.v.size(3));
  outputs.out = outputs.out.contiguous();
  return outputs;
}

AttentionGradients cut_to(const AttentionProblem& p, const AttentionGradients& grads) {
  const auto cut = [](const Tensor& grad, const Tensor& x) { return grad.narrow(3, 0, x.size(3)).contiguous(); };
  return {cut(grads.q, p.q), cut(grads.k, p.k), cut(grads.v, p.v)};
}

Tensor hidden_keys(const AttentionProblem& p, int64_t first, int64_t end, int64_t first_key, int64_t end_key) {
  const at::TensorOptions options = p.q.options().dtype(at::kInt);
  const Tensor queries = at::arange(p.first_query + first, p.first_query + end, options).view({1, -1, 1});
  const Tensor keys = at::arange(first_key, end_key, options);
  const int64_t reach = p.window.value_or(p.keys());
  Tensor run_start = queries - (reach - 1);
  Tensor run_end = queries + (p.causal ? 1 : reach);
  if (p.starts && p.ends) {
    const auto of_queries = [&](const Tensor& x) {
      return x.narrow(1, p.first_query + first, end - first).unsqueeze(2);
    };
    run_start = at::maximum(run_start, of_queries(*p.starts));
    run_end = at::minimum(run_end, of_queries(*p.ends));
  }
  return (keys < run_start) | (keys >= run_end);
}

}  // namespace rhea::kernels
