// The two products of an MLP that meet its gated units U, with the units as their epilogue.
#include "rhea/kernels/activation/unit.cuh"
#include "rhea/kernels/gemm/gated/epilogues.cuh"
#include "rhea/kernels/gemm/gated/launch.h"

namespace rhea::kernels {
namespace {

using namespace hopper;
using Args = GatedMatmulArgs;

template <class T, class U>
void launch_as(const Args& a, Stream stream) {
  GatedMaps maps = maps_of_results(a);
  maps.x = tensor_map(a.x, 1, a.rows, a.dim);
  maps.weight = a.backward ? tensor_map(a.weight, 1, a.dim, a.width) : tensor_map(a.weight, 2, a.width, a.dim);
  const Dense shape{{a.rows, a.dim, a.width}, a.next_tile};
  a.backward ? launch_gemm<GatedBackward<T, U>>(maps, shape, stream)
             : launch_gemm<GatedForward<T, U>>(maps, shape, stream);
}

template <class U>
void launch_with(const Args& a, Stream stream) {
  a.dtype == Dtype::kFloat16 ? launch_as<__half, U>(a, stream) : launch_as<__nv_bfloat16, U>(a, stream);
}

}  // namespace

void launch_gated_matmul(const Args& a, Stream stream) {
  a.function == Nonlinearity::kSilu ? launch_with<Swiglu>(a, stream)
                                    : launch_with<Unit<Nonlinearity::kGeluTanh>>(a, stream);
}

}  // namespace rhea::kernels
