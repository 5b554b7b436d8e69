// Token i adds k_i u_i^T to the state, where u_i = beta_i (v_i - what the state already gives for k_i). Within a chunk
// that starts from the state S, the rows u_i depend on each other linearly, so one triangular solve gives them all:
//
//   D[i, j] = exp(g_(j+1) + ... + g_i), for j <= i      a_i = exp(g_0 + ... + g_i)      e = the last row of D
//   A = beta * (K K^T * D), below its diagonal          R = V - a * K S                 U = (I + A)^-1 (beta * R)
//   O = a * Q S + (Q K^T * D) U                         the next S = a_last S + K^T (e * U)
//
// A vector before * scales the rows. A document's first token gets g = -infinity, which erases all that came before.
#include "rhea/kernels/delta_rule/chunked.h"

#include <ATen/ATen.h>

#include "rhea/kernels/delta_rule/launch.h"

namespace rhea::kernels {
namespace {

/// From [batch, length, heads, size] to fp64 [chunks, batch, heads, kDeltaChunk, size]. The last chunk ends in zeros.
Tensor as_chunks(const Tensor& x) {
  const int64_t chunks = ceil_div(x.size(1), kDeltaChunk);
  const Tensor padded = at::constant_pad_nd(x.to(at::kDouble), {0, 0, 0, 0, 0, chunks * kDeltaChunk - x.size(1)});
  return padded.unflatten(1, {chunks, kDeltaChunk}).permute({1, 0, 3, 2, 4}).contiguous();
}

Tensor from_chunks(const Tensor& x, int64_t length) {
  return x.permute({1, 0, 3, 2, 4}).flatten(1, 2).narrow(1, 0, length);
}

Tensor row_sums(const Tensor& x) { return x.sum(-1, /*keepdim=*/true); }

/// q or k as the rule reads it: `unit` = `inverse_norm` * the input.
struct DeltaKeys {
  Tensor inverse_norm, unit;

  DeltaKeys(const Tensor& x, bool normalizes) : unit(x.to(at::kDouble)) {
    if (!normalizes) return;
    inverse_norm = (row_sums(unit.square()) + 1e-6).rsqrt();
    unit = unit * inverse_norm;
  }

  /// From the gradient for each value head.
  Tensor gradient(const Tensor& of_heads) const {
    const Tensor grad = of_heads.unflatten(2, {unit.size(2), -1}).sum(3);
    return inverse_norm.defined() ? inverse_norm * (grad - unit * row_sums(unit * grad)) : grad;
  }
};

/// The forward pass but for O. Each tensor is [chunks, batch, value heads, rows, columns].
struct DeltaChunks {
  DeltaKeys queries, keys;
  double scale;
  Tensor q, k, beta;
  Tensor decay, a, a_last, e;  // D and its kin. The vectors are columns.
  Tensor overlaps, inverse;    // A / beta, and (I + A)^-1.
  Tensor states, rest, u;      // Each chunk's S, R and U.

  /// With a `state`, it starts from that and leaves the last one there.
  DeltaChunks(const DeltaRuleInputs& x, const DeltaRuleForm& form, const OptionalTensor& state = {})
      : queries(x.q, form.normalizes), keys(x.k, form.normalizes), scale(1 / std::sqrt(x.q.size(3))) {
    const int64_t group = x.v.size(2) / x.k.size(2);
    q = as_chunks(queries.unit.repeat_interleave(group, 2) * scale);
    k = as_chunks(keys.unit.repeat_interleave(group, 2));
    beta = as_chunks(x.beta.unsqueeze(3));
    const Tensor places = at::arange(x.v.size(1), x.g.options().dtype(at::kInt));
    const Tensor is_first = (form.starts ? places == *form.starts : places == (state ? -1 : 0)).unsqueeze(-1);
    const Tensor g = as_chunks(x.g.masked_fill(is_first, -INFINITY).unsqueeze(3));

    // Each entry is a sum of its own. A difference of running sums would lose a weak decay behind a strong one.
    const Tensor identity = at::eye(kDeltaChunk, g.options());
    decay = at::where(at::ones_like(identity, at::kBool).tril(-1), g, 0).cumsum(-2).exp().tril();
    a = g.cumsum(-2).exp();
    a_last = a.narrow(-2, kDeltaChunk - 1, 1);
    e = decay.narrow(-2, kDeltaChunk - 1, 1).mT();
    overlaps = (k.matmul(k.mT()) * decay).tril(-1);
    inverse =
        at::linalg_solve_triangular(beta * overlaps, identity, /*upper=*/false, /*left=*/true, /*unitriangular=*/true);

    rest = as_chunks(x.v).clone();
    u = at::empty_like(rest);
    states = k.new_zeros({k.size(0), k.size(1), k.size(2), k.size(4), rest.size(4)});
    if (state) states[0].copy_(*state);
    for (int64_t c = 0; c < k.size(0); ++c) {
      rest[c].sub_(a[c] * k[c].matmul(states[c]));
      u[c].copy_(inverse[c].matmul(beta[c] * rest[c]));
      if (const OptionalTensor next = c + 1 < k.size(0) ? states[c + 1] : state)
        next->copy_(a_last[c] * states[c] + k[c].mT().matmul(e[c] * u[c]));
    }
  }

  Tensor scores() const { return q.matmul(k.mT()) * decay; }
};

}  // namespace

Tensor delta_rule_in_chunks(const DeltaRuleInputs& x, const DeltaRuleForm& form, const OptionalTensor& state) {
  const DeltaChunks f(x, form, state);
  const Tensor out = f.a * f.q.matmul(f.states) + f.scores().matmul(f.u);
  return from_chunks(out, x.v.size(1)).to(x.v.dtype()).contiguous();
}

// Only the state's gradient runs from chunk to chunk, backwards. With dS' for the next chunk's, and B = beta * R:
//
//   dU = (Q K^T * D)^T dO + e * K dS'      dB = (I + A)^-T dU      dS = a_last dS' + Q^T (a * dO) - K^T (a * beta * dB)
DeltaRuleInputs delta_rule_backward_in_chunks(const DeltaRuleInputs& x, const DeltaRuleForm& form, const Tensor& grad) {
  const DeltaChunks f(x, form);
  const Tensor grad_out = as_chunks(grad), scores = f.scores();
  const Tensor grad_b = scores.mT().matmul(grad_out);
  const Tensor grad_next = at::zeros_like(f.states);
  for (int64_t c = f.k.size(0) - 1; c >= 0; --c) {
    grad_b[c].copy_(f.inverse[c].mT().matmul(grad_b[c] + f.e[c] * f.k[c].matmul(grad_next[c])));
    if (c == 0) break;
    grad_next[c - 1].copy_(f.a_last[c] * grad_next[c] + f.q[c].mT().matmul(f.a[c] * grad_out[c]) -
                           f.k[c].mT().matmul(f.a[c] * f.beta[c] * grad_b[c]));
  }
  const Tensor grad_v = f.beta * grad_b;
  const Tensor grad_scores = grad_out.matmul(f.u.mT());
  const Tensor grad_a_matrix = -grad_b.matmul(f.u.mT()).tril(-1);

  // The parts of dQ and dK that come through the chunk's first state, and through its last one.
  const Tensor q_by_state = f.a * grad_out.matmul(f.states.mT());
  const Tensor k_by_state = -f.a * grad_v.matmul(f.states.mT());
  const Tensor k_by_next = f.e * f.u.matmul(grad_next.mT());
  const Tensor grad_qk = grad_scores * f.decay, grad_kk = f.beta * grad_a_matrix * f.decay;
  const Tensor grad_q = (q_by_state + grad_qk.matmul(f.k)) * f.scale;
  const Tensor grad_k = k_by_state + k_by_next + grad_qk.mT().matmul(f.q) + (grad_kk + grad_kk.mT()).matmul(f.k);
  const Tensor grad_beta = row_sums(grad_b * f.rest) + row_sums(grad_a_matrix * f.overlaps);

  // g_t is a term of log D[i, j] for j < t <= i, and of log a_i for t <= i.
  const Tensor of_decay = grad_scores * scores + f.beta * grad_a_matrix * f.overlaps;
  const Tensor of_a = row_sums(f.q * q_by_state + f.k * k_by_state);
  of_decay.narrow(-2, kDeltaChunk - 1, 1).add_(row_sums(f.k * k_by_next).mT());
  of_a.narrow(-2, kDeltaChunk - 1, 1)
      .add_(f.a_last * (f.states * grad_next).sum(at::IntArrayRef{-2, -1}, /*keepdim=*/true));
  const auto from_here_down = [](const Tensor& terms) { return terms.flip(-2).cumsum(-2).flip(-2); };
  const Tensor grad_g = row_sums(from_here_down(of_decay).tril(-1)) + from_here_down(of_a);

  const auto by_token = [&](const Tensor& chunks) { return from_chunks(chunks, x.v.size(1)); };
  const auto like = [](const Tensor& input, const Tensor& wide) { return input.new_empty(input.sizes()).copy_(wide); };
  return {like(x.q, f.queries.gradient(by_token(grad_q))), like(x.k, f.keys.gradient(by_token(grad_k))),
          like(x.v, by_token(grad_v)), like(x.g, by_token(grad_g).squeeze(3)),
          like(x.beta, by_token(grad_beta).squeeze(3))};
}

}  // namespace rhea::kernels
