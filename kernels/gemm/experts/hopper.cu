#include "rhea/kernels/activation/swiglu.cuh"
#include "rhea/kernels/gemm/dense/epilogues.cuh"
#include "rhea/kernels/gemm/experts/launch.h"
#include "rhea/kernels/gemm/experts/schedulers.cuh"
#include "rhea/kernels/gemm/gated/epilogues.cuh"

namespace rhea::kernels {
namespace {

using namespace hopper;
using Args = ExpertMatmulArgs;
using Form = Args::Form;

static_assert(kExpertTileRows == kBox && row_weight_shares(kTile) == 2 * kBoxesAcross);

template <class Tiling, bool Gathers>
Grouped<Tiling, Gathers> scheduler_for(const Args& a) {
  return {{{a.ends, a.groups, a.rows}, a.depth, a.width},
          {static_cast<const uint16_t*>(a.x), a.index, a.depth},
          a.next_tile};
}

template <class T>
void launch_units(const Args& a, Stream stream) {
  GatedMaps maps{.gate = map_of_half(a.gate_up, 0, a.rows, a.width),
                 .up = map_of_half(a.gate_up, 1, a.rows, a.width),
                 .rows = a.rows,
                 .row_weights = a.row_weights,
                 .row_weight_grads = a.row_weight_grads};
  if (a.form == Form::kUnits) {
    maps.weight = tensor_map(a.weight, uint64_t{2} * a.groups, a.width, a.depth);
    maps.out[0] = tensor_map(a.out, 1, a.rows, a.width);
    return launch_gemm<GatedForward<T, Swiglu, true>>(maps, scheduler_for<ByRows, true>(a), stream);
  }
  maps.weight = tensor_map(a.weight, a.groups, a.depth, a.width);
  for (const int which : {0, 1}) maps.out[which] = map_of_half(a.out, which, a.rows, a.width);
  launch_gemm<GatedBackward<T, Swiglu, true>>(maps, scheduler_for<ByRows, true>(a), stream);
}

template <class T, bool WeightIsKMajor>
void launch_rows(const Args& a, Stream stream) {
  const ProductMaps maps{tensor_map(a.x, 1, a.rows, a.depth),
                         WeightIsKMajor ? tensor_map(a.weight, a.groups, a.width, a.depth)
                                        : tensor_map(a.weight, a.groups, a.depth, a.width),
                         tensor_map(a.out, 1, a.rows, a.width)};
  launch_gemm<Rounded<T, true, WeightIsKMajor>>(maps, scheduler_for<ByRows, false>(a), stream);
}

template <class T, bool Transposes>
void launch_outer(const Args& a, Stream stream) {
  const int outer = Transposes ? a.width : a.depth;
  const int inner = Transposes ? a.depth : a.width;
  const ProductMaps maps{.weight = tensor_map(a.weight, 1, a.rows, a.width),
                         .out = map_of_results<Transposes>(a.out, a.groups, outer, inner, a.is_fp32),
                         .accumulate = a.accumulate};
  if (a.is_fp32) return launch_gemm<Wide<T, Transposes>>(maps, scheduler_for<ByDepth, true>(a), stream);
  launch_gemm<Rounded<T, false, false, Transposes>>(maps, scheduler_for<ByDepth, true>(a), stream);
}

template <class T>
void launch_as(const Args& a, Stream stream) {
  switch (a.form) {
    case Form::kUnits:
    case Form::kUnitsBackward:
      return launch_units<T>(a, stream);
    case Form::kRows:
      return launch_rows<T, false>(a, stream);
    case Form::kRowsByTranspose:
      return launch_rows<T, true>(a, stream);
    case Form::kOuter:
      return launch_outer<T, false>(a, stream);
    case Form::kOuterTransposed:
      return launch_outer<T, true>(a, stream);
  }
}

}  // namespace

void launch_expert_matmul(const Args& a, Stream stream) {
  a.dtype == Dtype::kFloat16 ? launch_as<__half>(a, stream) : launch_as<__nv_bfloat16>(a, stream);
}

}  // namespace rhea::kernels
