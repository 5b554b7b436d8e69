#include "rhea/kernels/gemm/dense/epilogues.cuh"
#include "rhea/kernels/gemm/experts/schedulers.cuh"
#include "rhea/kernels/gemm/float8/epilogues.cuh"
#include "rhea/kernels/gemm/float8/launch.h"

namespace rhea::kernels {
namespace {

using namespace hopper;
using Bf16 = __nv_bfloat16;
using Args = Float8MatmulArgs;
using Form = Args::Form;

/// With `per_group` matrices of `width` rows in each group of b.
template <class Maps>
Maps operand_maps(const Args& a, int per_group = 1) {
  const uint64_t pairs = a.depth / 2;
  const uint64_t count = a.form == Form::kOuter ? 1 : per_group * a.groups;
  Maps maps{};
  if (a.index == nullptr) maps.x = tensor_map(a.a, 1, a.rows, pairs);
  maps.weight = tensor_map<3>(a.b, {{{pairs, 1, kBox},
                                     {static_cast<uint64_t>(a.width), static_cast<uint64_t>(a.b_row_stride / 2), kBox},
                                     {count, static_cast<uint64_t>(a.b_group_stride / per_group / 2), 1}}});
  maps.x_range = a.a_range;
  maps.weight_range = a.b_range;
  return maps;
}

template <bool Gathers>
Grouped<ByRows, Gathers> by_rows(const Args& a) {
  return {{{a.ends, a.groups, a.rows}, a.depth / 2, a.width},
          {reinterpret_cast<const uint16_t*>(a.a), a.index, a.depth / 2},
          a.next_tile};
}

template <template <bool> class Epilogue>
void launch_units(const Args& a, QuantizingMaps maps, Stream stream) {
  maps.gate = map_of_half(a.out, 0, a.rows, a.width);
  maps.up = map_of_half(a.out, 1, a.rows, a.width);
  maps.rows = a.rows;
  maps.row_weights = a.row_weights;
  maps.row_weight_grads = a.row_weight_grads;
  maps.out_range = a.codes.range;
  maps.out[0] = map_of_codes(a.codes.plain, a.rows, a.width, a.codes.plain_stride);
  if (a.ends != nullptr) return launch_gemm<Epilogue<true>>(maps, by_rows<true>(a), stream);
  launch_gemm<Epilogue<false>>(maps, Dense{{a.rows, a.depth / 2, a.width}, a.next_tile}, stream);
}

void launch_units_backward(const Args& a, Stream stream) {
  auto maps = operand_maps<QuantizingMaps>(a);
  maps.out[1] = map_of_codes(a.codes.plain + a.width, a.rows, a.width, a.codes.plain_stride);
  for (const int64_t half : {0, 1})
    maps.transposed[half] = map_of_codes(a.codes.transposed + half * a.width * a.rows, a.width, a.rows, a.rows);
  maps.hidden = map_of_codes(a.hidden.transposed, a.width, a.rows, a.rows);
  maps.hidden_range = a.hidden.range;
  launch_units<QuantizingBackward>(a, maps, stream);
}

void launch_plain(const Args& a, Stream stream) {
  auto maps = operand_maps<WithUnits<ProductMaps>>(a);
  maps.accumulate = a.accumulate;
  maps.out = map_of_results(a.out, a.form == Form::kOuter ? a.groups : 1, a.rows, a.width, a.is_fp32);
  using Narrow = OfCodes<Rounded<Bf16, true, true>>;
  if (a.form == Form::kRows) return launch_gemm<Narrow>(maps, by_rows<false>(a), stream);
  const Grouped<ByDepth, false> by_depth{{{a.ends, a.groups, a.depth}, a.rows, a.width}, {}, a.next_tile};
  a.is_fp32 ? launch_gemm<OfCodes<Wide<Bf16>>>(maps, by_depth, stream) : launch_gemm<Narrow>(maps, by_depth, stream);
}

void launch_added(const Args& a, Stream stream) {
  auto maps = operand_maps<WithUnits<SumMaps>>(a);
  maps.out = tensor_map(a.out, 1, a.rows, a.width);
  maps.round = Rounder(a.seed);
  launch_gemm<OfCodes<AddedStochastically>>(maps, Dense{{a.rows, a.depth / 2, a.width}, a.next_tile}, stream);
}

}  // namespace

void launch_float8_matmul(const Args& a, Stream stream) {
  if (a.form == Form::kAdded) return launch_added(a, stream);
  if (a.form == Form::kUnits)
    return launch_units<QuantizingForward>(a, operand_maps<QuantizingMaps>(a, /*per_group=*/2), stream);
  a.form == Form::kUnitsBackward ? launch_units_backward(a, stream) : launch_plain(a, stream);
}

}  // namespace rhea::kernels
