#include "rhea/kernels/random/random.h"

#include "rhea/kernels/common/op.h"
#include "rhea/kernels/random/launch.h"

namespace rhea::kernels {
namespace {

/// Without `x`, the draws themselves.
Tensor draw_rows(const OptionalTensor& x, const Tensor& row_keys, int64_t width, int64_t key, double rate) {
  const ArgCheck check("draw_rows");
  check("row_keys", row_keys).dims(1).dtype(at::kLong).contiguous();
  if (x) check("x", *x).floating().shape({row_keys.size(0), width}).contiguous().beside(row_keys);
  Tensor out = row_keys.new_empty({row_keys.size(0), width}, x && x->is_cuda() ? x->scalar_type() : at::kFloat);
  if (out.is_meta()) return x ? at::empty_like(*x) : out;
  const RowDrawArgs args{address(out),
                         address(x),
                         address<int64_t>(row_keys),
                         out.size(0),
                         width,
                         static_cast<uint64_t>(key),
                         static_cast<float>(rate),
                         dtype_of(out)};
  if (out.is_cuda()) {
    RHEA_LAUNCH(out, launch_row_draws, args);
    return out;
  }
  for (int64_t i = 0; i < out.numel(); ++i) static_cast<float*>(args.out)[i] = args.draw(i / width, i % width);
  return x ? (x->to(at::kFloat) * (1 / (1 - args.rate))).masked_fill_(out < args.rate, 0).to(x->dtype()) : out;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(rhea, library) {
  define<draw_rows>(library, "draw_rows(Tensor? x, Tensor row_keys, int width, int key, float rate) -> Tensor");
}

Tensor uniform_rows(const Tensor& row_keys, int64_t width, uint64_t key) {
  return call<draw_rows>("rhea::draw_rows", OptionalTensor(), row_keys, width, static_cast<int64_t>(key), 0.0);
}

Tensor dropout_rows(const Tensor& x, const Tensor& row_keys, uint64_t key, double rate) {
  return call<draw_rows>("rhea::draw_rows", OptionalTensor(x), row_keys, x.size(-1), static_cast<int64_t>(key), rate);
}

void fill_normal(const Tensor& part, const Shape& offsets, const Shape& global_shape, uint64_t key, float mean,
                 float deviation, float cutoff, bool uniform) {
  const ArgCheck check("fill_normal");
  const auto axes = static_cast<int>(global_shape.size());
  check("part", part).dtype(at::kFloat).dims(axes).contiguous();
  check.that(axes <= kMaxRandomAxes && offsets.size() == global_shape.size(),
             "expected one offset for each of at most ", kMaxRandomAxes, " axes");
  check.that(cutoff == 0 || cutoff >= 0.1F, "the cutoff is ", cutoff, " deviations; expected 0 or at least 0.1");
  RandomArgs args{.out = address<float>(part),
                  .count = part.numel(),
                  .axes = axes,
                  .key = key,
                  .mean = mean,
                  .deviation = deviation,
                  .uniform = uniform,
                  .cutoff = cutoff};
  int64_t stride = 1;
  for (int axis = axes - 1; axis >= 0; --axis) {
    args.sizes[axis] = part.size(axis);
    args.global_strides[axis] = stride;
    args.first_index += offsets[axis] * stride;
    stride *= global_shape[axis];
  }
  if (part.is_cuda()) RHEA_LAUNCH(part, launch_random, args);
  if (!part.is_cpu()) return;
  for (int64_t element = 0; element < args.count; ++element) args.fill(element);
}

}  // namespace rhea::kernels
