// Products with a low-rank term, plain or with gated units, for operands in bf16 or FP8.
#include "rhea/kernels/activation/unit.cuh"
#include "rhea/kernels/gemm/dense/epilogues.cuh"
#include "rhea/kernels/gemm/float8/epilogues.cuh"
#include "rhea/kernels/gemm/low_rank/launch.h"

namespace rhea::kernels {
namespace {

using namespace hopper;
using Bf16 = __nv_bfloat16;

template <class Results>
struct LowRankMaps : WithUnits<Results> {
  CUtensorMap left, right;
};

struct WholeAndTerm : Whole {
  int rank;
};

template <class Epilogue, class Results>
void launch_with_term(const LowRankArgs& a, const Results& results, Stream stream) {
  const int depth = std::is_same_v<typename Epilogue::Operand, E4m3> ? a.dim / 2 : a.dim;
  LowRankMaps<Results> maps{{results, a.x_range, a.weight_range},
                            tensor_map(a.left, 1, a.rows, a.rank),
                            tensor_map(a.right, Epilogue::kMatricesPerWeight, a.width, a.rank)};
  maps.x = tensor_map(a.x, 1, a.rows, depth);
  maps.weight = Epilogue::kWeightIsKMajor ? tensor_map(a.weight, Epilogue::kMatricesPerWeight, a.width, depth)
                                          : tensor_map(a.weight, 1, depth, a.width);
  launch_gemm<Epilogue>(maps, Numbered<WholeAndTerm>{{{a.rows, depth, a.width}, a.rank}, a.next_tile}, stream);
}

template <class Forward, class Backward, class Results>
void launch_either(const LowRankArgs& a, const Results& results, Stream stream) {
  a.backward ? launch_with_term<Backward>(a, results, stream) : launch_with_term<Forward>(a, results, stream);
}

}  // namespace

void launch_low_rank_matmul(const LowRankArgs& a, Stream stream) {
  using Geglu = Unit<Nonlinearity::kGeluTanh>;
  if (a.gate_up == nullptr) {
    const ProductMaps results{.out = tensor_map(a.out, 1, a.rows, a.width)};
    if (a.x_range != nullptr) return launch_with_term<OfCodes<Rounded<Bf16, true, true>>>(a, results, stream);
    return launch_either<Rounded<Bf16, true, true>, Rounded<Bf16, true, false>>(a, results, stream);
  }
  const GatedMaps results = maps_of_results(a);
  if (a.x_range != nullptr)
    return launch_either<OfCodes<GatedForward<Bf16, Swiglu>>, OfCodes<GatedBackward<Bf16, Swiglu>>>(a, results, stream);
  if (a.function == Nonlinearity::kSilu)
    return launch_either<GatedForward<Bf16, Swiglu>, GatedBackward<Bf16, Swiglu>>(a, results, stream);
  launch_either<GatedForward<Bf16, Geglu>, GatedBackward<Bf16, Geglu>>(a, results, stream);
}

}  // namespace rhea::kernels
