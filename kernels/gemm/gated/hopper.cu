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
  GatedMaps maps{.x = tensor_map(a.x, 1, a.rows, a.dim),
                 .gate = map_of_half(a.gate_up, 0, a.rows, a.width),
                 .up = map_of_half(a.gate_up, 1, a.rows, a.width)};
  const Dense shape{{a.rows, a.dim, a.width}, a.next_tile};
  if (a.backward) {
    maps.remakes_hidden = a.hidden != nullptr;
    if (maps.remakes_hidden) maps.hidden = tensor_map(a.hidden, 1, a.rows, a.width);
    maps.weight = tensor_map(a.weight, 1, a.dim, a.width);
    for (const int which : {0, 1}) maps.out[which] = map_of_half(a.out, which, a.rows, a.width);
    launch_gemm<GatedBackward<T, U>>(maps, shape, stream);
  } else {
    maps.weight = tensor_map(a.weight, 2, a.width, a.dim);
    maps.out[0] = tensor_map(a.out, 1, a.rows, a.width);
    launch_gemm<GatedForward<T, U>>(maps, shape, stream);
  }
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
