// Attention as its formula says, in fp32, for any problem. It takes the queries a chunk at a time, so that memory stays
// linear in the length. Tensors are [batch, kv_heads, heads for each kv head or 1, tokens, channels].
#include <ATen/ATen.h>

#include "rhea/kernels/attention/backend.h"

namespace rhea::kernels {
namespace {

class Formula {
 public:
  explicit Formula(const AttentionProblem& p) : p_(p), q_(grouped(p.q)), k_(grouped(p.k)), v_(grouped(p.v)) {}

  AttentionOutputs forward() const {
    Tensors outs;
    Tensors log_sum_exps;
    Tensors max_scores;
    for (const Chunk& chunk : chunks()) {
      Tensor scores = masked(capped_scores(chunk), chunk);
      const Tensor largest = scores.amax(-1, /*keepdim=*/true);
      const Tensor sum = scores.sub_(largest).exp_().sum(-1, /*keepdim=*/true);
      outs.push_back(scores.matmul(chunk.keys(v_)) / sum);
      log_sum_exps.push_back(largest + sum.log());
      max_scores.push_back(largest);
    }
    const auto by_head = [](const Tensors& parts) { return at::cat(parts, 3).flatten(1, 2).squeeze(3); };
    return {ungrouped(at::cat(outs, 3)), by_head(log_sum_exps), p_.wants_max_score ? by_head(max_scores) : Tensor()};
  }

  /// grad_scores = p * (grad_out v^T - delta), with delta = sum over channels of (grad_out * out) - grad_log_sum_exp.
  AttentionGradients backward(const AttentionUpstream& u) const {
    const auto by_row = [&](const Tensor& x) { return x.unflatten(1, {p_.k.size(2), -1}).unsqueeze(4); };
    const Tensor grad_out = grouped(u.grad_out);
    const Tensor delta = (grad_out * grouped(u.out)).sum(-1, /*keepdim=*/true);
    if (u.grad_log_sum_exp) delta.sub_(by_row(*u.grad_log_sum_exp));
    const Tensor grad_k = at::zeros_like(k_);
    const Tensor grad_v = at::zeros_like(v_);
    Tensors grad_q;
    for (const Chunk& chunk : chunks()) {
      const Tensor scores = capped_scores(chunk);
      const Tensor grad_scores = chunk.queries(grad_out).matmul(chunk.keys(v_).mT()).sub_(chunk.queries(delta));
      if (p_.softcap) grad_scores.mul_(1 - (scores / *p_.softcap).square_());
      const Tensor p = masked(scores, chunk).sub_(chunk.queries(by_row(u.log_sum_exp))).exp_();
      grad_scores.mul_(p).mul_(p_.scale);
      grad_q.push_back(grad_scores.matmul(chunk.keys(k_)));
      chunk.keys(grad_k).add_(grad_scores.mT().matmul(chunk.queries(q_)).sum(2, /*keepdim=*/true));
      chunk.keys(grad_v).add_(p.mT().matmul(chunk.queries(grad_out)).sum(2, /*keepdim=*/true));
    }
    return {ungrouped(at::cat(grad_q, 3)), ungrouped(grad_k), ungrouped(grad_v)};
  }

 private:
  /// Some queries, and the keys that their positions alone do not rule out.
  struct Chunk {
    int64_t first, end, first_key, end_key;

    Tensor queries(const Tensor& x) const { return x.slice(3, first, end); }
    Tensor keys(const Tensor& x) const { return x.slice(3, first_key, end_key); }
  };

  std::vector<Chunk> chunks() const {
    constexpr int64_t kMostScores = 1 << 25;
    const int64_t size = std::max<int64_t>(kMostScores / (p_.q.size(0) * p_.q.size(2) * p_.keys()), 1);
    const int64_t reach = p_.window.value_or(p_.keys());
    std::vector<Chunk> chunks;
    for (int64_t first = 0; first < p_.queries(); first += size) {
      const int64_t end = std::min(first + size, p_.queries());
      chunks.push_back({first, end, std::max<int64_t>(p_.first_query + first - reach + 1, 0),
                        std::min(p_.first_query + end + (p_.causal ? 0 : reach - 1), p_.keys())});
    }
    return chunks;
  }

  Tensor capped_scores(const Chunk& chunk) const {
    const Tensor scores = chunk.queries(q_).matmul(chunk.keys(k_).mT()).mul_(p_.scale);
    return p_.softcap ? scores.div_(*p_.softcap).tanh_().mul_(*p_.softcap) : scores;
  }

  /// In place.
  Tensor masked(const Tensor& scores, const Chunk& c) const {
    if (p_.mask) scores.add_(c.queries(p_.mask->unsqueeze(1)).slice(4, c.first_key, c.end_key));
    return scores.masked_fill_(hidden_keys(p_, c.first, c.end, c.first_key, c.end_key).unsqueeze(1).unsqueeze(1),
                               -INFINITY);
  }

  Tensor grouped(const Tensor& x) const { return x.transpose(1, 2).to(at::kFloat).unflatten(1, {p_.k.size(2), -1}); }
  Tensor ungrouped(const Tensor& x) const { return x.flatten(1, 2).transpose(1, 2).to(p_.q.dtype()).contiguous(); }

  const AttentionProblem& p_;
  Tensor q_, k_, v_;
};

}  // namespace

const AttentionBackend kFormulaAttention{
    "the plain formula", [](const AttentionProblem& p) { return AttentionBackend::Forward(Formula(p).forward()); },
    [](const AttentionProblem& p, const AttentionUpstream& u) {
      return AttentionBackend::Backward(Formula(p).backward(u));
    },
    /*takes_grad_log_sum_exp=*/true};

}  // namespace rhea::kernels
