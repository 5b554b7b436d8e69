// rhea's own kernels for Hopper: everything but dense masks, for heads of up to 256 channels.
#include "rhea/kernels/attention/backend.h"
#include "rhea/kernels/attention/launch.h"
#include "rhea/kernels/common/op.h"

namespace rhea::kernels {
namespace {

bool hopper_fits(const AttentionProblem& p) {
  return is_16_bit_on_gpu(p) && has_hopper_kernels(p.q) && !p.mask &&
         std::max(p.q.size(3), p.v.size(3)) <= kLargestAttentionHead;
}

AttentionArgs args_of(const AttentionProblem& p, const Tensor& out, const Tensor& log_sum_exp) {
  return {.q = view_of(p.q),
          .k = view_of(p.k),
          .v = view_of(p.v),
          .out = view_of(out),
          .visibility = {.starts = address<int32_t>(p.starts),
                         .ends = address<int32_t>(p.ends),
                         .row_stride = p.starts ? p.starts->stride(0) : 0,
                         .queries = static_cast<int>(p.queries()),
                         .keys = static_cast<int>(p.keys()),
                         .first_query = static_cast<int>(p.first_query),
                         .window = static_cast<int>(p.window.value_or(p.keys())),
                         .causal = p.causal},
          .scale = static_cast<float>(p.scale),
          .softcap = static_cast<float>(p.softcap.value_or(0)),
          .log_sum_exp = address<float>(log_sum_exp),
          .dtype = dtype_of(p.q)};
}

AttentionBackend::Forward hopper_forward(const AttentionProblem& p) {
  if (!hopper_fits(p)) return std::nullopt;
  AttentionOutputs outputs = blank_outputs(p);
  const AttentionArgs args = args_of(p, outputs.out, outputs.log_sum_exp);
  const Tensor next_tile = p.q.new_zeros({1}, at::kInt);
  if (p.out_range) outputs.codes = at::empty_like(outputs.out, at::kFloat8_e4m3fn);
  const AttentionExtras extras{address<float>(outputs.max_score), address<uint8_t>(outputs.codes),
                               address<Float8Range>(p.out_range)};
  RHEA_LAUNCH_ON_HOPPER(p.q, launch_attention, args, extras, address<int>(next_tile));
  return outputs;
}

/// A block of the backward pass takes a tile of keys with its query heads. Where that makes too few blocks to keep all
/// multiprocessors busy to the end, the query heads are split into parts. Under a short window all blocks take
/// as long, so whole waves of them will do.
///
/// Around 8,192 tokens, each query head is a part. The heads that are in work then fit into the L2 cache, which saves
/// more than adding up the parts costs.
int64_t parts_of_group(const AttentionProblem& p) {
  const int64_t group = p.q.size(2) / p.k.size(2);
  if (!p.starts && !p.window && p.queries() >= 6144 && p.keys() <= 16'384) return group;
  const int64_t blocks = p.k.size(0) * ceil_div(p.keys(), kAttentionTile) * p.k.size(2);
  const int64_t wave = multiprocessors_of(p.q);
  const auto fills_gpu = [&](int64_t count) {
    return count >= 3 * wave ||
           (4 * p.window.value_or(p.keys()) <= p.keys() && 10 * count >= 9 * round_up(count, wave));
  };
  int64_t parts = 1;
  while (parts < group && (group % parts != 0 || !fills_gpu(blocks * parts))) ++parts;
  return parts;
}

AttentionBackend::Backward hopper_backward(const AttentionProblem& p, const AttentionUpstream& u) {
  if (!hopper_fits(p)) return std::nullopt;
  const AttentionArgs forward = args_of(p, u.out, u.log_sum_exp);
  const int64_t batch = p.q.size(0);
  const int64_t parts = parts_of_group(p);
  const int64_t rows = batch * p.q.size(2) * round_up(p.queries(), kAttentionTile);
  const auto in_parts = [&](const Tensor& x) { return x.new_empty({batch, p.keys(), x.size(2) * parts, x.size(3)}); };
  const AttentionGradients grads{p.q.new_empty(p.q.sizes()), in_parts(p.k), in_parts(p.v)};
  const Tensor sums = p.q.new_empty({rows, has_wide_heads(forward) ? 0 : padded_head_size(forward)}, at::kFloat);
  const Tensor row_terms = sums.new_empty({rows, 2});
  const Tensor order = sums.new_empty({batch, ceil_div(p.keys(), kAttentionTile)}, at::kInt);
  const AttentionBackwardArgs args{.forward = forward,
                                   .grad_out = view_of(u.grad_out),
                                   .grad_q = view_of(grads.q),
                                   .grad_k = view_of(grads.k),
                                   .grad_v = view_of(grads.v),
                                   .grad_log_sum_exp = address<float>(u.grad_log_sum_exp),
                                   .grad_q_sums = address<float>(sums),
                                   .row_terms = address<float>(row_terms),
                                   .order = address<int>(order)};
  RHEA_LAUNCH_ON_HOPPER(p.q, launch_attention_backward, args);
  const auto summed = [&](const Tensor& x) { return parts == 1 ? x : x.unflatten(2, {-1, parts}).sum(3); };
  return AttentionGradients{grads.q, summed(grads.k), summed(grads.v)};
}

}  // namespace

const AttentionBackend kHopperAttention{"rhea's kernels for Hopper", hopper_forward, hopper_backward,
                                        /*takes_grad_log_sum_exp=*/true};

}  // namespace rhea::kernels
