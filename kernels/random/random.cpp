#include "rhea/kernels/random/random.h"

#include "rhea/kernels/common/op.h"
#include "rhea/kernels/random/launch.h"

namespace rhea::kernels {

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
