// Each rank gathers all keys and values, and attends with its own two chunks of queries. The backward pass gathers them
// again, so a rank keeps only its own between the passes, and reduce-scatters their gradients.
//
// Traffic overlaps compute because both are cut into pieces: into groups of key/value heads, and into the sequences'
// two halves. One group travels while another is in use, and the early queries need only the early half.
#include "rhea/framework/nn/attention/context_parallel.h"

#include <ATen/ATen.h>

#include <algorithm>

#include "rhea/framework/base/error.h"
#include "rhea/kernels/attention/backend.h"

namespace rhea {
namespace {

constexpr int kEarly = 0, kLate = 1;

/// The work of one group of heads. Keys and values travel side by side, as one tensor of [..., size + value size].
class HeadGroup {
 public:
  static std::vector<HeadGroup> split(const kernels::AttentionProblem& own, const Mesh& cp) {
    constexpr int64_t kMostGroups = 4;
    if (own.queries() % 2 != 0 || own.k.size(2) == 0 || own.q.size(2) % own.k.size(2) != 0) {
      throw Error(c10::str("attention: context parallelism needs an even length and whole groups of heads, but q is ",
                           own.q.sizes(), " and k is ", own.k.sizes()));
    }
    int64_t count = kMostGroups;
    while (own.k.size(2) % count != 0) --count;
    std::vector<HeadGroup> groups;
    groups.reserve(count);
    for (int64_t index = 0; index < count; ++index) groups.push_back({own, cp, index, count});
    return groups;
  }

  /// The view of one of this rank's two chunks, in [batch, tokens, heads, channels] and in [batch, heads, tokens].
  Tensor part(const Tensor& x, int half) const {
    const bool heads_first = x.dim() == 3;
    return x.chunk(2, heads_first ? 2 : 1)[half].chunk(count_, heads_first ? 1 : 2)[index_];
  }

  void start_gather() {
    for (const int half : {kEarly, kLate}) {
      Transfer& t = transfers_[half];
      t.own = at::cat({part(own_.k, half), part(own_.v, half)}, 3).unsqueeze(0);
      t.by_rank = t.own.new_empty(shape_for(cp_.size()));
      t.pending = cp_.start_all_gather({t.by_rank}, {t.own});
    }
  }

  /// One chunk's queries, with the keys that they may see. It waits for those.
  kernels::AttentionProblem problem(int half) {
    for (int needed = kEarly; needed <= (own_.causal ? half : kLate); ++needed) finish_gather(needed);
    kernels::AttentionProblem p = own_;
    p.q = part(own_.q, half);
    p.first_query = p.queries() * (half == kEarly ? cp_.rank() : 2 * cp_.size() - 1 - cp_.rank());
    const Tensor seen = p.causal ? gathered_.narrow(1, 0, p.first_query + p.queries()) : gathered_;
    p.k = seen.narrow(3, 0, own_.k.size(3));
    p.v = seen.narrow(3, own_.k.size(3), own_.v.size(3));
    return p;
  }

  /// The first call is for the late chunk, which sees every key that the early one does.
  void add_gradients(const kernels::AttentionGradients& grads) {
    const bool is_first = !gradients_.defined();
    const int64_t keys = grads.k.size(1);
    if (is_first) {
      gradients_ = at::empty_like(gathered_);
      gradients_.slice(1, keys).zero_();
    }
    const Tensors sums = gradients_.narrow(1, 0, keys).split_with_sizes({own_.k.size(3), own_.v.size(3)}, 3);
    is_first ? sums[0].copy_(grads.k) : sums[0].add_(grads.k);
    is_first ? sums[1].copy_(grads.v) : sums[1].add_(grads.v);
  }

  void start_reduce(int half) {
    Transfer& t = transfers_[half];
    t.by_rank = at::stack(chunks_by_rank(gradients_, half));
    t.own = t.by_rank.new_empty(shape_for(1));
    t.pending = cp_.start_reduce_scatter({t.own}, {t.by_rank});
  }

  void finish_reduce(const kernels::AttentionGradients& into) {
    for (const int half : {kLate, kEarly}) {
      Transfer t = std::exchange(transfers_[half], {});
      t.pending.wait();
      const Tensors grads = t.own[0].split_with_sizes({own_.k.size(3), own_.v.size(3)}, 3);
      part(into.k, half).copy_(grads[0]);
      part(into.v, half).copy_(grads[1]);
    }
  }

  void free_sequences() { gathered_ = gradients_ = Tensor(); }

 private:
  /// One half of the sequences on its way. by_rank: [ranks, batch, chunk, heads, channels]; own has one rank.
  struct Transfer {
    Tensor own, by_rank;
    Pending pending;
  };

  HeadGroup(const kernels::AttentionProblem& own, const Mesh& cp, int64_t index, int64_t count)
      : own_(own), cp_(cp), index_(index), count_(count) {}

  Shape shape_for(int ranks) const {
    return {ranks, own_.k.size(0), own_.keys() / 2, own_.k.size(2) / count_, own_.k.size(3) + own_.v.size(3)};
  }

  /// Views of each rank's chunk in one half of whole sequences. Rank 0 has the last of the late chunks.
  Tensors chunks_by_rank(const Tensor& sequences, int half) const {
    Tensors chunks = sequences.chunk(2, 1)[half].chunk(cp_.size(), 1);
    if (half == kLate) std::ranges::reverse(chunks);
    return chunks;
  }

  void finish_gather(int half) {
    Transfer t = std::exchange(transfers_[half], {});
    if (!t.by_rank.defined()) return;
    const Shape s = shape_for(cp_.size());
    if (!gathered_.defined()) gathered_ = t.own.new_empty({s[1], 2 * s[0] * s[2], s[3], s[4]});
    t.pending.wait();
    const Tensors chunks = chunks_by_rank(gathered_, half);
    for (int rank = 0; rank < cp_.size(); ++rank) chunks[rank].copy_(t.by_rank[rank]);
  }

  const kernels::AttentionProblem& own_;
  const Mesh& cp_;
  int64_t index_, count_;
  std::array<Transfer, 2> transfers_;
  Tensor gathered_, gradients_;  // Of whole sequences: [batch, length, heads, channels].
};

}  // namespace

kernels::AttentionOutputs shared_attention_forward(const kernels::AttentionProblem& own, const Mesh& cp) {
  std::vector<HeadGroup> groups = HeadGroup::split(own, cp);
  const kernels::AttentionOutputs whole = kernels::blank_outputs(own);
  groups[0].start_gather();
  for (size_t i = 0; i < groups.size(); ++i) {
    HeadGroup& group = groups[i];
    if (i + 1 < groups.size()) groups[i + 1].start_gather();
    for (const int half : {kEarly, kLate}) {
      const kernels::AttentionOutputs outputs = kernels::attention_forward(group.problem(half));
      group.part(whole.out, half).copy_(outputs.out);
      group.part(whole.log_sum_exp, half).copy_(outputs.log_sum_exp);
      if (own.wants_max_score) group.part(whole.max_score, half).copy_(outputs.max_score);
    }
    group.free_sequences();
  }
  return whole;
}

kernels::AttentionGradients shared_attention_backward(const kernels::AttentionProblem& own,
                                                      const kernels::AttentionUpstream& upstream, const Mesh& cp) {
  std::vector<HeadGroup> groups = HeadGroup::split(own, cp);
  const kernels::AttentionGradients whole = kernels::blank_gradients(own);
  groups[0].start_gather();
  for (size_t i = 0; i < groups.size(); ++i) {
    HeadGroup& group = groups[i];
    if (i + 1 < groups.size()) groups[i + 1].start_gather();
    for (const int half : {kLate, kEarly}) {
      const auto part = [&](const Tensor& x) { return group.part(x, half); };
      kernels::AttentionUpstream u{part(upstream.out), part(upstream.log_sum_exp), part(upstream.grad_out)};
      if (upstream.grad_log_sum_exp) u.grad_log_sum_exp = part(*upstream.grad_log_sum_exp);
      const kernels::AttentionGradients grads = kernels::attention_backward(group.problem(half), u);
      part(whole.q).copy_(grads.q);
      group.add_gradients(grads);
      // Early queries add nothing to late keys, unless they look ahead.
      if (half == (own.causal ? kLate : kEarly)) group.start_reduce(kLate);
    }
    group.start_reduce(kEarly);
    group.free_sequences();
    if (i > 0) groups[i - 1].finish_reduce(whole);
  }
  groups.back().finish_reduce(whole);
  return whole;
}

}  // namespace rhea
