#include "rhea/kernels/rope/rope.h"

#include "rhea/kernels/common/op.h"
#include "rhea/kernels/float8/float8.h"
#include "rhea/kernels/partial_sums/partial_sums.h"
#include "rhea/kernels/rms_norm/rms_norm.h"
#include "rhea/kernels/rope/launch.h"

namespace rhea::kernels {
namespace {

using Pair = std::tuple<Tensor, Tensor>;

struct Rotation {
  Tensor table;
  OptionalTensor positions;
  bool neighbours;
};

Tensor rotate(const Tensor& x, const Rotation& r, int direction) {
  const int64_t pairs = r.table.size(1) / 2;
  if (pairs == 0) return x.to(at::kFloat);
  const int64_t axis = r.neighbours ? 4 : 3;  // Of a pair's two members.
  const Tensor rows = r.positions ? r.table.index({*r.positions}) : r.table.narrow(0, 0, x.size(1));
  const Tensors angles = rows.unsqueeze(-2).tensor_split(2, -1);
  const Tensor result = x.to(at::kFloat, /*non_blocking=*/false, /*copy=*/true);
  const Tensor paired = result.narrow(3, 0, 2 * pairs).unflatten(3, r.neighbours ? Shape{pairs, 2} : Shape{2, pairs});
  const Tensors members = paired.unbind(axis);
  const Tensor sine = direction * angles[1];
  paired.copy_(
      at::stack({members[0] * angles[0] - members[1] * sine, members[1] * angles[0] + members[0] * sine}, axis));
  return result;
}

Tensor head_rows(const Tensor& x) { return x.to(at::kFloat).flatten(0, 2).contiguous(); }

Tensor forward_twin(const Tensor& qkv, const RopeArgs& a, const Rotation& rotation, const OptionalTensor& norm_weight) {
  Tensors parts = qkv.to(at::kFloat).split_with_sizes({a.heads, a.kv_heads, a.kv_heads}, 2);
  for (const int i : {0, 1}) {
    if (norm_weight) {
      parts[i] = add_rms_norm(head_rows(parts[i]), {}, (*norm_weight)[i].to(at::kFloat) + a.norm_offset, a.eps)
                     .normed.view_as(parts[i]);
    }
    parts[i] = rotate(parts[i], rotation, 1);
  }
  return at::cat(parts, 2);
}

Pair backward_twin(Tensors grads, const RopeArgs& a, const Rotation& rotation, const OptionalTensor& qkv,
                   const OptionalTensor& norm_weight) {
  Tensors grad_weights;
  for (const int i : {0, 1}) {
    grads[i] = rotate(grads[i], rotation, -1);
    if (!norm_weight || !qkv) continue;
    const Tensor x = head_rows(qkv->narrow(2, int64_t{i} * a.heads, grads[i].size(2)));
    const Tensor weight = (*norm_weight)[i].to(at::kFloat) + a.norm_offset;
    const Tensor inverse_rms = add_rms_norm(x, {}, weight, a.eps).inverse_rms;
    const RmsNormGradients norm = add_rms_norm_backward(head_rows(grads[i]), {}, x, inverse_rms, weight);
    grads[i] = norm.input.view_as(grads[i]);
    grad_weights.push_back(norm.weight);
  }
  return {at::cat(grads, 2), norm_weight ? at::stack(grad_weights) : Tensor()};
}

/// Checks what both passes share. `fused` is the output: the rotated qkv, or its gradient.
RopeArgs checked_args(const ArgCheck& check, const Tensor& fused, int64_t heads, const Rotation& rotation,
                      const OptionalTensor& qkv, const OptionalTensor& norm_weight, double eps, double norm_offset) {
  check("out", fused).floating().dims(4).contiguous();
  const auto& [table, positions, neighbours] = rotation;
  const int64_t length = fused.size(1);
  const int64_t kv_heads = (fused.size(2) - heads) / 2;
  const int64_t size = fused.size(3);
  check.that(kv_heads >= 0 && kv_heads <= heads && heads + 2 * kv_heads == fused.size(2), fused.size(2),
             " fused heads do not split into ", heads, " query heads and as many key as value heads");
  check.that(size > 0 && size % 2 == 0 && size <= kMaxHeadSize, "the head size is ", size,
             "; expected an even size of at most ", kMaxHeadSize);
  check.that(fused.numel() / size <= INT32_MAX, "there are more than 2^31 heads over all tokens");
  check("table", table).beside(fused).dtype(at::kFloat).dims(2).contiguous();
  const int64_t fewest_rows = table.size(1) == 0 ? 0 : positions ? 1 : length;
  check.that(table.size(0) >= fewest_rows && table.size(1) <= size && table.size(1) % 2 == 0, "table has shape ",
             table.sizes(), "; expected at least ", fewest_rows, " rows of an even width of at most ", size);
  if (positions)
    check("positions", *positions).beside(fused).dtype(at::kInt).shape({fused.size(0), length}).contiguous();
  if (qkv) check("qkv", *qkv).like(fused).shape(fused.sizes()).contiguous();
  if (norm_weight) check("norm_weight", *norm_weight).like(fused).shape({2, size}).contiguous();
  check.that(qkv || !norm_weight, "a norm needs the forward pass's input");
  return {.out = address(fused),
          .qkv = address(qkv),
          .table = address<float>(table),
          .positions = address<int32_t>(positions),
          .norm_weight = address(norm_weight),
          .tokens = static_cast<int>(fused.size(0) * length),
          .length = static_cast<int>(length),
          .heads = static_cast<int>(heads),
          .kv_heads = static_cast<int>(kv_heads),
          .size = static_cast<int>(size),
          .table_rows = static_cast<int>(table.size(0)),
          .rotated = static_cast<int>(table.size(1)),
          .neighbours = neighbours,
          .eps = static_cast<float>(eps),
          .dtype = dtype_of(fused),
          .norm_offset = static_cast<float>(norm_offset)};
}

void forward(const Tensor& out, const Tensor& qkv, int64_t heads, const Tensor& table,
             const OptionalTensor& norm_weight, double eps, const OptionalTensor& positions, bool neighbours,
             double norm_offset) {
  const Rotation rotation{table, positions, neighbours};
  const RopeArgs args = checked_args(ArgCheck("rope_into"), out, heads, rotation, qkv, norm_weight, eps, norm_offset);
  if (out.numel() == 0) return;
  if (out.is_cpu()) out.copy_(forward_twin(qkv, args, rotation, norm_weight));
  if (out.is_cuda()) RHEA_LAUNCH(out, launch_rope, args);
}

Pair backward(const Tensor& grad_q, const Tensor& grad_k, const Tensor& grad_v, const Tensor& table,
              const OptionalTensor& qkv, const OptionalTensor& norm_weight, double eps, const OptionalTensor& positions,
              bool neighbours, double norm_offset, const OptionalTensor& range) {
  const Rotation rotation{table, positions, neighbours};
  const ArgCheck check("rope_backward");
  check("grad_q", grad_q).dims(4).contiguous();
  check("grad_k", grad_k).like(grad_q).dims(4).contiguous();
  Shape shape = grad_q.sizes().vec();
  shape[2] = grad_k.size(2);
  check("grad_k", grad_k).shape(shape);
  check("grad_v", grad_v).like(grad_q).shape(shape).contiguous();
  shape[2] = grad_q.size(2) + 2 * grad_k.size(2);
  Tensor out = grad_q.new_empty(shape);
  RopeArgs args = checked_args(check, out, grad_q.size(2), rotation, qkv, norm_weight, eps, norm_offset);
  if (range) {
    check_quantizable(check, out.flatten(2).flatten(0, 1), *range, /*transposed=*/false);
    check.that(args.size % kFloat8Multiple == 0 && args.rotated % kFloat8Multiple == 0,
               "FP8 needs the head size and the rotated channels to be multiples of ", kFloat8Multiple);
  }
  if (out.is_cpu()) {
    const auto [grad, grad_weight] = backward_twin({grad_q, grad_k, grad_v}, args, rotation, qkv, norm_weight);
    if (!range) return {grad.to(out.dtype()), grad_weight};
    return {quantize(grad.flatten(0, 2), *range, Layouts::kPlain).plain.values.view(shape), grad_weight};
  }
  if (range) out = at::empty_like(out, at::kFloat8_e4m3fn);
  if (out.is_meta()) return {out, norm_weight ? at::empty_like(*norm_weight, at::kFloat) : Tensor()};

  args.out = address(out);
  args.range = address<Float8Range>(range);
  args.blocks = 2 * multiprocessors_of(out);
  const Tensor partials = norm_weight ? out.new_empty({args.blocks, 2, args.size}, at::kFloat) : Tensor();
  args.weight_partials = address<float>(partials);
  args.grads[0] = address(grad_q);
  args.grads[1] = address(grad_k);
  args.grads[2] = address(grad_v);
  RHEA_LAUNCH(out, launch_rope_backward, args);
  return {out, norm_weight ? sum_partials(partials) : Tensor()};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(rhea, library) {
  define<forward>(library,
                  "rope_into(Tensor(a!) out, Tensor qkv, int heads, Tensor table, Tensor? norm_weight, float eps, "
                  "Tensor? positions=None, bool neighbours=False, float norm_offset=0) -> ()");
  define<backward>(library,
                   "rope_backward(Tensor grad_q, Tensor grad_k, Tensor grad_v, Tensor table, Tensor? qkv, "
                   "Tensor? norm_weight, float eps, Tensor? positions=None, bool neighbours=False, float "
                   "norm_offset=0, Tensor(a!)? range=None) -> (Tensor, Tensor)");
}

void rope_into(const Tensor& out, const Tensor& qkv, int64_t heads, const Tensor& table,
               const OptionalTensor& norm_weight, double eps, const OptionalTensor& positions, RopePairs pairs,
               double norm_offset) {
  call<forward>("rhea::rope_into", out, qkv, heads, table, norm_weight, eps, positions, pairs == RopePairs::kNeighbours,
                norm_offset);
}

RopeGradients rope_backward(const Tensor& grad_q, const Tensor& grad_k, const Tensor& grad_v, const Tensor& table,
                            const OptionalTensor& qkv, const OptionalTensor& norm_weight, double eps,
                            const OptionalTensor& positions, RopePairs pairs, double norm_offset,
                            const OptionalTensor& range) {
  const auto [grad_qkv, grad_weight] =
      call<backward>("rhea::rope_backward", grad_q, grad_k, grad_v, table, qkv, norm_weight, eps, positions,
                     pairs == RopePairs::kNeighbours, norm_offset, range);
  return {grad_qkv, grad_weight};
}

}  // namespace rhea::kernels
