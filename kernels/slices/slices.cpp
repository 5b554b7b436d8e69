#include "rhea/kernels/slices/slices.h"

#include "rhea/kernels/common/op.h"
#include "rhea/kernels/slices/launch.h"

namespace rhea::kernels {
namespace {

Stack checked_stack(const ArgCheck& check, std::string_view name, const Tensor& x, int64_t axis = 1) {
  check(name, x).floating().dims(3).contiguous();
  check.that(axis == 1 || axis == 2, "the axis is ", axis, "; expected 1 or 2");
  return {address(x), x.size(0), x.size(1), x.size(2), dtype_of(x)};
}

Tensor take_twin(const Tensor& x, int64_t axis, const Tensor& index, const Shape& shape) {
  const Tensor sources = index.unsqueeze(3 - axis).expand(shape);
  const Tensor taken = (sources >= 0) & (sources < x.size(axis));
  if (x.numel() == 0) return x.new_zeros(shape);
  const Tensor values = x.gather(axis, sources * taken);
  return values.masked_fill(values == 0, -0.0).masked_fill(~taken, 0);
}

Tensor sums(const Tensor& x, int64_t axis, int64_t power) {
  const ArgCheck check("slice_sums");
  const Stack stack = checked_stack(check, "x", x, axis);
  check.that(power == 1 || power == 2, "the power is ", power, "; expected 1 or 2");
  if (x.is_cpu()) return x.to(at::kFloat).abs().pow_(power).sum(3 - axis);
  Tensor out = x.new_empty({x.size(0), x.size(axis)}, at::kFloat);
  if (x.is_cuda()) RHEA_LAUNCH(x, launch_slice_sums, address<float>(out), stack, axis == 1, power == 2);
  return out;
}

void scale_rows(const Tensor& out, const Tensor& x, const Tensor& factors) {
  const ArgCheck check("scale_rows_into");
  const Stack from = checked_stack(check, "x", x);
  const Stack to = checked_stack(check, "out", out);
  check("out", out).beside(x).shape(x.sizes());
  check("factors", factors).beside(x).dtype(at::kFloat).shape({from.count, from.rows}).contiguous();
  if (x.is_cpu()) out.copy_(x * factors.unsqueeze(2));
  if (x.is_cuda()) RHEA_LAUNCH(x, launch_scale_rows, to, from, address<float>(factors));
}

Tensor take(const Tensor& x, int64_t axis, const Tensor& index) {
  const ArgCheck check("take_slices");
  const Stack from = checked_stack(check, "x", x, axis);
  check("index", index).beside(x).dtype(at::kLong).dims(2).shape({from.count, index.size(1)}).contiguous();
  Shape shape = x.sizes().vec();
  shape[axis] = index.size(1);
  if (x.is_cpu()) return take_twin(x, axis, index, shape).contiguous();
  Tensor out = x.new_empty(shape);
  if (x.is_cuda())
    RHEA_LAUNCH(x, launch_take_slices, checked_stack(check, "out", out), from, axis == 1, address<int64_t>(index));
  return out;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(rhea, library) {
  define<sums>(library, "slice_sums(Tensor x, int axis, int power) -> Tensor");
  define<scale_rows>(library, "scale_rows_into(Tensor(a!) out, Tensor x, Tensor factors) -> ()");
  define<take>(library, "take_slices(Tensor x, int axis, Tensor index) -> Tensor");
}

Tensor slice_sums(const Tensor& x, int64_t axis, int64_t power) {
  return call<sums>("rhea::slice_sums", x, axis, power);
}

void scale_rows_into(const Tensor& out, const Tensor& x, const Tensor& factors) {
  call<scale_rows>("rhea::scale_rows_into", out, x, factors);
}

Tensor take_slices(const Tensor& x, int64_t axis, const Tensor& index) {
  return call<take>("rhea::take_slices", x, axis, index);
}

}  // namespace rhea::kernels
