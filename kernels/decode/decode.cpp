#include "rhea/kernels/decode/decode.h"

#include "rhea/kernels/attention/backend.h"
#include "rhea/kernels/common/op.h"
#include "rhea/kernels/decode/launch.h"

namespace rhea::kernels {
namespace {

AttentionOutputs decode_twin(const AttentionProblem& p, const Tensor& keys, const Tensor& values,
                             const Tensor& places) {
  const Tensor index = places.view({-1, 1, 1, 1});
  keys.scatter_(1, index.expand_as(p.k), p.k);
  values.scatter_(1, index.expand_as(p.v), p.v);
  const auto by_group = [](const Tensor& x) { return x.to(at::kFloat).transpose(1, 2); };
  const Tensor q = p.q.to(at::kFloat).squeeze(1).unflatten(1, {keys.size(2), -1});
  Tensor scores = q.matmul(by_group(keys).mT()) * p.scale;  // [rows, key heads, group, tokens]
  if (p.softcap) scores = *p.softcap * (scores / *p.softcap).tanh();
  const Tensor distance = index - at::arange(keys.size(1), places.options());
  scores.masked_fill_((distance < 0) | (distance >= p.window.value_or(keys.size(1))), -INFINITY);
  return {scores.softmax(3).matmul(by_group(values)).flatten(1, 2).unsqueeze(1).to(p.q.dtype()),
          scores.logsumexp(3).flatten(1).unsqueeze(2)};
}

}  // namespace

AttentionOutputs attend_to_cache(const AttentionProblem& p, const Tensor& keys, const Tensor& values,
                                 const Tensor& places) {
  const ArgCheck check("attend_to_cache");
  const int64_t rows = keys.size(0), heads = p.q.size(2), kv_heads = keys.size(2);
  check("q", p.q).floating().shape({rows, 1, heads, keys.size(3)});
  check("k", p.k).like(p.q).like(keys).shape({rows, 1, kv_heads, keys.size(3)});
  check("v", p.v).like(p.q).like(values).shape({rows, 1, kv_heads, values.size(3)});
  check("keys", keys).contiguous();
  check("values", values).shape({rows, keys.size(1), kv_heads, values.size(3)}).contiguous();
  check("places", places).beside(p.q).dtype(at::kLong).shape({rows, 1}).contiguous();
  check.that(kv_heads > 0 && heads % kv_heads == 0, kv_heads, " key heads do not divide ", heads, " query heads");
  check.that(p.causal && !p.mask && !p.starts && !p.wants_max_score,
             "only causal attention without a mask has a cache");
  if (!p.q.is_cuda() || std::max(keys.size(3), values.size(3)) > kLargestDecodedHead)
    return decode_twin(p, keys, values, places);

  // Blocks share a head's keys where that leaves each enough of them, and the GPU has room for the blocks.
  constexpr int64_t kFewestKeys = 256;
  const int64_t window = std::min(p.window.value_or(keys.size(1)), keys.size(1));
  const int64_t splits =
      std::max<int64_t>(std::min(window / kFewestKeys, int64_t{2} * multiprocessors_of(p.q) / (rows * heads)), 1);
  const auto readable = [](const Tensor& x) { return x.stride(3) == 1 ? x : x.contiguous(); };
  const Tensors inputs{readable(p.q), readable(p.k), readable(p.v)};
  AttentionOutputs outputs = blank_outputs(p);
  const Tensor partials = outputs.log_sum_exp.new_empty({rows, heads, splits, values.size(3) + 1});
  const DecodeArgs args{.q = view_of(inputs[0]),
                        .k = view_of(inputs[1]),
                        .v = view_of(inputs[2]),
                        .keys = view_of(keys),
                        .values = view_of(values),
                        .out = view_of(outputs.out),
                        .places = address<int64_t>(places),
                        .log_sum_exp = address<float>(outputs.log_sum_exp),
                        .window = static_cast<int>(window),
                        .scale = static_cast<float>(p.scale),
                        .softcap = static_cast<float>(p.softcap.value_or(0)),
                        .dtype = dtype_of(p.q),
                        .splits = static_cast<int>(splits),
                        .partials = address<float>(partials)};
  RHEA_LAUNCH(p.q, launch_decode, args);
  return outputs;
}

}  // namespace rhea::kernels
