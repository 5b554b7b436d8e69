// Documents on LibTorch's kernels. Flash attention takes a list of segments, but its time and scratch memory grow with
// the list's length, and a captured step would need room for one segment for each token.
//
// So every `span`-th query, and the last, is an anchor. Flash attention takes the documents that hold an anchor, of
// which there are few. Each other document lies between two anchors. Memory-efficient attention takes those, span by
// span and under a span x span mask. Both run on all queries, and each query keeps one of the two results.
#include <ATen/ATen.h>

#include "rhea/kernels/attention/backend.h"

namespace rhea::kernels {
namespace {

class PackedRows {
 public:
  PackedRows(const AttentionProblem& p, const Tensor& starts, const Tensor& ends)
      : p_(p),
        span_(std::clamp<int64_t>(round_up(p.queries() / 32, 64), 64, 512)),
        spans_(ceil_div(p.queries(), span_)),
        starts_(at_queries(starts)),
        ends_(at_queries(ends).clamp_max(p.keys())) {
    const Tensor anchor_before = count_to(p.queries()).div(span_, "floor") * span_ + p.first_query;
    const Tensor anchor_after = (anchor_before + span_).clamp_max(p.first_query + p.queries() - 1);
    is_long_ = (starts_ <= anchor_before) | (ends_ > anchor_after);
  }

  AttentionBackend::Forward forward() const {
    const AttentionOutputs of_long = flash_forward(p_, long_documents());
    const auto of_short = kEfficientAttention.forward(short_documents());
    if (!of_short) return std::nullopt;
    return AttentionOutputs{at::where(is_long_.unsqueeze(2).unsqueeze(3), of_long.out, from_spans(of_short->out)),
                            at::where(is_long_.unsqueeze(1), of_long.log_sum_exp,
                                      from_spans(of_short->log_sum_exp.transpose(1, 2)).transpose(1, 2))};
  }

  /// A huge log-sum-exp makes a query's probabilities 0 in the kernel that it does not belong to.
  AttentionBackend::Backward backward(const AttentionUpstream& u) const {
    constexpr double kHuge = 1e30;
    const Tensor is_long = is_long_.unsqueeze(1);
    AttentionGradients grads =
        flash_backward(p_, {u.out, u.log_sum_exp.masked_fill(~is_long, kHuge), u.grad_out}, long_documents());
    const Tensor log_sum_exp = in_spans(u.log_sum_exp.masked_fill(is_long, kHuge).transpose(1, 2), kHuge);
    const auto of_short = kEfficientAttention.backward(
        short_documents(), {in_spans(u.out), log_sum_exp.transpose(1, 2).contiguous(), in_spans(u.grad_out)});
    if (!of_short) return std::nullopt;
    grads.q.add_(from_spans(of_short->q));
    at_queries(grads.k).add_(from_spans(of_short->k));
    at_queries(grads.v).add_(from_spans(of_short->v));
    return grads;
  }

 private:
  /// Cuts each row where the anchors' documents start and end. Repeated cuts make empty segments.
  Segments long_documents() const {
    const int64_t batch = p_.q.size(0);
    const Tensor anchors = (count_to(spans_ + 1) * span_).clamp_max(p_.queries() - 1);
    const Tensor bounds =
        at::cat({starts_.new_zeros({batch, 1}), starts_.index_select(1, anchors), ends_.index_select(1, anchors)}, 1);
    const Tensor cuts = std::get<0>(bounds.sort(1));
    const auto through_batch = [&](const Tensor& in_row, int64_t length) {
      return at::constant_pad_nd((in_row + count_to(batch).unsqueeze(1) * length).flatten(), {0, 1}, batch * length);
    };
    return {through_batch((cuts - p_.first_query).clamp(0, p_.queries()), p_.queries()),
            through_batch(cuts, p_.keys())};
  }

  AttentionProblem short_documents() const {
    return {.q = in_spans(p_.q),
            .k = in_spans(at_queries(p_.k)),
            .v = in_spans(at_queries(p_.v)),
            .scale = p_.scale,
            .causal = p_.causal,
            .window = p_.window < span_ ? p_.window : std::nullopt,
            .mask = same_id_mask(in_spans(starts_, -1), p_.q.scalar_type())};
  }

  Tensor count_to(int64_t end) const { return at::arange(end, starts_.options()); }
  Tensor at_queries(const Tensor& x) const { return x.narrow(1, p_.first_query, p_.queries()); }

  /// From [batch, queries, ...] to [batch * spans, span, ...], and back.
  Tensor in_spans(const Tensor& x, double filler = 0) const {
    Shape padding(2 * (x.dim() - 1));
    padding.back() = spans_ * span_ - p_.queries();
    return (padding.back() > 0 ? at::constant_pad_nd(x, padding, filler) : x)
        .unflatten(1, {spans_, span_})
        .flatten(0, 1);
  }
  Tensor from_spans(const Tensor& x) const {
    return x.unflatten(0, {-1, spans_}).flatten(1, 2).narrow(1, 0, p_.queries());
  }

  const AttentionProblem& p_;
  int64_t span_, spans_;
  Tensor starts_, ends_;  // Of the queries' documents, [batch, queries].
  Tensor is_long_;
};

AttentionBackend::Forward packed_forward(const AttentionProblem& p) {
  if (!p.starts || !p.ends || !flash_fits(p) || p.wants_max_score) return std::nullopt;
  return PackedRows(p, *p.starts, *p.ends).forward();
}

AttentionBackend::Backward packed_backward(const AttentionProblem& p, const AttentionUpstream& u) {
  if (!p.starts || !p.ends || !flash_fits(p)) return std::nullopt;
  return PackedRows(p, *p.starts, *p.ends).backward(u);
}

}  // namespace

const AttentionBackend kPackedAttention{"LibTorch's kernels for packed documents", packed_forward, packed_backward};

}  // namespace rhea::kernels
