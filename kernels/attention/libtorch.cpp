// LibTorch's three fused kernels: flash attention on a GPU and on the CPU, and memory-efficient attention for masks.
#include "rhea/kernels/attention/backend.h"
#include "rhea/kernels/common/op.h"

namespace rhea::kernels {
namespace {

/// Two of them take heads before positions. Swapping the two axes moves no data.
Tensor swapped(const Tensor& x) { return x.transpose(1, 2); }

/// Flash attention wants keys and values of one size, and under Segments no batch axis.
struct Flash {
  Flash(const AttentionProblem& problem, Segments runs)
      : size(std::max(problem.q.size(3), problem.v.size(3))),
        p(with_channels(problem, size, size)),
        segments(std::move(runs)) {
    if (p.window) left = *p.window - 1;
    if (p.window) right = p.causal ? 0 : *p.window - 1;
  }

  bool is_ragged() const { return segments.queries.defined(); }
  Tensor packed(const Tensor& x) const { return is_ragged() ? x.flatten(0, 1) : x; }
  Tensor unpacked(const Tensor& x) const { return is_ragged() ? x.unflatten(0, {p.q.size(0), -1}) : x; }

  /// At 1, flash attention would assume that every segment has a query.
  int64_t most_queries() const { return std::max<int64_t>(p.queries(), 2); }

  int64_t size;
  AttentionProblem p;
  Segments segments;
  std::optional<int64_t> left, right;
};

AttentionBackend::Forward try_flash_forward(const AttentionProblem& p) {
  if (!flash_fits(p) || p.starts || p.wants_max_score) return std::nullopt;
  return flash_forward(p, {});
}

AttentionBackend::Backward try_flash_backward(const AttentionProblem& p, const AttentionUpstream& u) {
  if (!flash_fits(p) || p.starts) return std::nullopt;
  return flash_backward(p, u, {});
}

/// Memory-efficient attention knows no grouped heads. Its mask takes in the documents and the window.
struct Efficient {
  static bool fits(const AttentionProblem& p) { return is_16_bit_on_gpu(p) && p.mask && !p.softcap; }

  explicit Efficient(const AttentionProblem& p)
      : group(p.q.size(2) / p.k.size(2)),
        q(swapped(p.q)),
        k(repeated(p.k)),
        v(repeated(p.v)),
        mask(p.mask.value_or(Tensor())) {
    if (p.starts || p.window || !is_aligned(mask) || mask.stride(3) != 1) {
      mask = blank_mask(mask.size(0), p.keys(), mask.options()).copy_(mask);
      mask.masked_fill_(hidden_keys(p, 0, p.queries(), 0, p.keys()).unsqueeze(1), excluded_score(mask.scalar_type()));
    }
    mask = mask.expand({-1, q.size(1), -1, -1});
  }

  Tensor repeated(const Tensor& x) const {
    return swapped(x.unsqueeze(3).expand({-1, -1, -1, group, -1}).flatten(2, 3));
  }
  Tensor summed(const Tensor& x) const { return swapped(x).unflatten(2, {-1, group}).sum(3); }

  int64_t group;
  Tensor q, k, v, mask;
};

AttentionBackend::Forward efficient_forward(const AttentionProblem& p) {
  if (!Efficient::fits(p) || p.wants_max_score) return std::nullopt;
  const Efficient e(p);
  const auto results = at::_scaled_dot_product_efficient_attention(e.q, e.k, e.v, e.mask, true, 0, p.causal, p.scale);
  return AttentionOutputs{swapped(std::get<0>(results)), std::get<1>(results).narrow(2, 0, p.queries())};
}

AttentionBackend::Backward efficient_backward(const AttentionProblem& p, const AttentionUpstream& u) {
  constexpr int64_t kRowMultiple = 32;  // Of its log-sum-exp.
  if (!Efficient::fits(p)) return std::nullopt;
  const Efficient e(p);
  const Tensor log_sum_exp =
      at::constant_pad_nd(u.log_sum_exp, {0, round_up(p.queries(), kRowMultiple) - p.queries()}, INFINITY);
  const Tensor seed = at::empty({}, at::kLong);  // Read only with dropout.
  const auto grads = at::_scaled_dot_product_efficient_attention_backward(swapped(u.grad_out), e.q, e.k, e.v, e.mask,
                                                                          swapped(u.out), log_sum_exp, seed, seed, 0,
                                                                          {true, true, true, false}, p.causal, p.scale);
  return AttentionGradients{swapped(std::get<0>(grads)), e.summed(std::get<1>(grads)), e.summed(std::get<2>(grads))};
}

bool cpu_fits(const AttentionProblem& p) {
  return p.q.is_cpu() && p.queries() == p.keys() && p.q.size(3) == p.v.size(3) && !p.starts && !p.window && !p.softcap;
}

AttentionBackend::Forward cpu_forward(const AttentionProblem& p) {
  if (!cpu_fits(p) || p.wants_max_score) return std::nullopt;
  const auto [out, log_sum_exp] = at::_scaled_dot_product_flash_attention_for_cpu(
      swapped(p.q), swapped(p.k), swapped(p.v), 0, p.causal, p.mask, p.scale);
  return AttentionOutputs{swapped(out), log_sum_exp};
}

AttentionBackend::Backward cpu_backward(const AttentionProblem& p, const AttentionUpstream& u) {
  if (!cpu_fits(p)) return std::nullopt;
  const auto [q, k, v] = at::_scaled_dot_product_flash_attention_for_cpu_backward(
      swapped(u.grad_out), swapped(p.q), swapped(p.k), swapped(p.v), swapped(u.out), u.log_sum_exp, 0, p.causal, p.mask,
      p.scale);
  return AttentionGradients{swapped(q), swapped(k), swapped(v)};
}

}  // namespace

bool flash_fits(const AttentionProblem& p) {
  constexpr int64_t kLargestHead = 256;
  return is_16_bit_on_gpu(p) && std::max(p.q.size(3), p.v.size(3)) <= kLargestHead && !p.softcap && !p.mask &&
         ends_together(p);
}

AttentionOutputs flash_forward(const AttentionProblem& p, const Segments& segments) {
  const Flash f(p, segments);
  const auto optional = [](const Tensor& x) { return x.defined() ? OptionalTensor(x) : std::nullopt; };
  const auto results = at::_flash_attention_forward(
      f.packed(f.p.q), f.packed(f.p.k), f.packed(f.p.v), optional(segments.queries), optional(segments.keys),
      f.most_queries(), p.keys(), 0, p.causal, false, p.scale, f.left, f.right);
  const Tensor& log_sum_exp = std::get<1>(results);  // [heads, batch * queries] under Segments.
  return cut_to(
      p, AttentionOutputs{f.unpacked(std::get<0>(results)),
                          f.is_ragged() ? log_sum_exp.unflatten(1, {p.q.size(0), -1}).transpose(0, 1) : log_sum_exp,
                          {}});
}

AttentionGradients flash_backward(const AttentionProblem& p, const AttentionUpstream& u, const Segments& segments) {
  const Flash f(p, segments);
  const AttentionUpstream wide = with_channels(u, f.size);
  const Tensor log_sum_exp = f.is_ragged() ? u.log_sum_exp.transpose(0, 1).flatten(1).contiguous() : u.log_sum_exp;
  const Tensor seed = p.q.new_empty({2}, at::kUInt64);  // Read only with dropout.
  const auto [q, k, v] = at::_flash_attention_backward(
      f.packed(wide.grad_out), f.packed(f.p.q), f.packed(f.p.k), f.packed(f.p.v), f.packed(wide.out), log_sum_exp,
      segments.queries, segments.keys, f.most_queries(), p.keys(), 0, p.causal, seed, seed, p.scale, f.left, f.right);
  return cut_to(p, AttentionGradients{f.unpacked(q), f.unpacked(k), f.unpacked(v)});
}

const AttentionBackend kFlashAttention{"LibTorch's flash attention", try_flash_forward, try_flash_backward};
const AttentionBackend kEfficientAttention{"LibTorch's memory-efficient attention", efficient_forward,
                                           efficient_backward};
const AttentionBackend kCpuAttention{"LibTorch's flash attention for the CPU", cpu_forward, cpu_backward};

}  // namespace rhea::kernels
