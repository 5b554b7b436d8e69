// Plain products, for what cuBLASLt's kernels cannot do: round a sum stochastically, or run well beside collectives,
// since they give each multiprocessor a fixed share of the tiles.
#include "rhea/kernels/gemm/dense/epilogues.cuh"
#include "rhea/kernels/gemm/dense/launch.h"

namespace rhea::kernels {
namespace {

using namespace hopper;
using Bf16 = __nv_bfloat16;

CUtensorMap matrix_map(const void* data, uint64_t outer, uint64_t inner, uint64_t stride, bool is_fp32 = false) {
  const uint32_t across = is_fp32 ? kWideColumns : kBox;
  return tensor_map<3>(data, {{{inner, 1, across}, {outer, stride, kBox}, {1, stride * outer, 1}}}, is_fp32);
}

}  // namespace

void launch_matmul(const MatmulArgs& a, Stream stream) {
  using Form = MatmulArgs::Form;
  const bool is_transposed = a.form == Form::kWeightGradient;
  const ProductMaps maps{
      is_transposed ? matrix_map(a.a, a.k, a.m, a.a_stride) : matrix_map(a.a, a.m, a.k, a.a_stride),
      a.form == Form::kForward ? matrix_map(a.b, a.n, a.k, a.b_stride) : matrix_map(a.b, a.k, a.n, a.b_stride),
      matrix_map(a.out, a.m, a.n, a.out_stride, a.is_fp32), a.accumulate};
  const Dense shape{{a.m, a.k, a.n}, a.next_tile};
  if (a.is_fp32) return launch_gemm<Wide<Bf16>>(maps, shape, stream);
  if (a.accumulate) return launch_gemm<AddedStochastically>(SumMaps{maps, Rounder(a.seed)}, shape, stream);
  if (is_transposed) return launch_gemm<Rounded<Bf16, false, false>>(maps, shape, stream);
  if (a.form == Form::kForward) return launch_gemm<Rounded<Bf16, true, true>>(maps, shape, stream);
  launch_gemm<Rounded<Bf16, true, false>>(maps, shape, stream);
}

}  // namespace rhea::kernels
