// The products of hopper.cu with a low-rank term, for operands in bf16 or FP8.
#include "rhea/kernels/activation/unit.cuh"
#include "rhea/kernels/gemm/float8/epilogues.cuh"

namespace rhea::kernels {
namespace {

using namespace hopper;
using Bf16 = __nv_bfloat16;

struct LowRankMaps : WithUnits<GatedMaps> {
  CUtensorMap left, right;
};

struct WholeAndTerm : Whole {
  int rank;
};

template <class Forward, class Backward>
void launch_low_rank(const LowRankArgs& a, Stream stream) {
  constexpr bool kIsFloat8 = std::is_same_v<typename Forward::Operand, E4m3>;
  const int depth = kIsFloat8 ? a.dim / 2 : a.dim;
  const int matrices = a.backward ? 1 : 2;
  LowRankMaps maps{{maps_of_results(a), a.x_range, a.weight_range},
                   tensor_map(a.left, 1, a.rows, a.rank),
                   tensor_map(a.right, matrices, a.width, a.rank)};
  maps.x = tensor_map(a.x, 1, a.rows, depth);
  maps.weight = a.backward && !kIsFloat8 ? tensor_map(a.weight, 1, depth, a.width)
                                         : tensor_map(a.weight, matrices, a.width, depth);
  const Numbered<WholeAndTerm> shape{{{a.rows, depth, a.width}, a.rank}, a.next_tile};
  a.backward ? launch_gemm<Backward>(maps, shape, stream) : launch_gemm<Forward>(maps, shape, stream);
}

}  // namespace

void launch_low_rank_gated_matmul(const LowRankArgs& a, Stream stream) {
  using Geglu = Unit<Nonlinearity::kGeluTanh>;
  if (a.x_range != nullptr)
    return launch_low_rank<OfCodes<GatedForward<Bf16, Swiglu>>, OfCodes<GatedBackward<Bf16, Swiglu>>>(a, stream);
  if (a.function == Nonlinearity::kSilu)
    return launch_low_rank<GatedForward<Bf16, Swiglu>, GatedBackward<Bf16, Swiglu>>(a, stream);
  launch_low_rank<GatedForward<Bf16, Geglu>, GatedBackward<Bf16, Geglu>>(a, stream);
}

}  // namespace rhea::kernels
