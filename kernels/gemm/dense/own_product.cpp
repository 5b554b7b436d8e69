#include "rhea/kernels/gemm/dense/own_product.h"

#include "rhea/kernels/common/beside_collectives.h"
#include "rhea/kernels/common/op.h"
#include "rhea/kernels/gemm/dense/launch.h"

namespace rhea::kernels {

bool suits_own_product(const LtProduct& p) {
  const bool is_weight_gradient = p.a.stride(1) != 1 && p.b.stride(1) == 1;
  const bool has_form = p.out.scalar_type() == at::kFloat ? is_weight_gradient
                                                          : !p.accumulate && (is_weight_gradient || p.a.stride(1) == 1);
  return has_hopper_kernels(p.a) && p.a.scalar_type() == at::kBFloat16 && !p.bias && has_form;
}

void run_own_product(const LtProduct& p, int64_t seed) {
  using Form = MatmulArgs::Form;
  const auto outer_stride = [](const Tensor& x) { return x.stride(x.stride(1) == 1 ? 0 : 1); };
  const Tensor counter = tile_counter(p.a);
  const MatmulArgs args{.out = address(p.out),
                        .a = address(p.a),
                        .b = address(p.b),
                        .m = static_cast<int>(p.a.size(0)),
                        .n = static_cast<int>(p.b.size(1)),
                        .k = static_cast<int>(p.a.size(1)),
                        .out_stride = outer_stride(p.out),
                        .a_stride = outer_stride(p.a),
                        .b_stride = outer_stride(p.b),
                        .form = p.a.stride(1) != 1   ? Form::kWeightGradient
                                : p.b.stride(1) == 1 ? Form::kInputGradient
                                                     : Form::kForward,
                        .is_fp32 = p.out.scalar_type() == at::kFloat,
                        .accumulate = p.accumulate,
                        .seed = static_cast<float>(seed),
                        .next_tile = address<int>(counter)};
  RHEA_LAUNCH_ON_HOPPER(p.out, launch_matmul, args);
}

}  // namespace rhea::kernels
