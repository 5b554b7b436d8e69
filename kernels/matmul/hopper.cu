// Plain products, for use beside collectives. cuBLASLt's kernels give each multiprocessor a fixed share of the tiles.
#include "rhea/kernels/common/tiled_product.cuh"
#include "rhea/kernels/matmul/launch.h"

namespace rhea::kernels {
namespace {

using namespace hopper;
using Bf16 = __nv_bfloat16;

struct Maps {
  CUtensorMap x, weight, out;
  bool accumulate;
};

template <bool XIsKMajor, bool WeightIsKMajor>
struct Rounded : RoundingPass<Bf16> {
  static constexpr int kPhases = kBoxesAcross;
  static constexpr bool kXIsKMajor = XIsKMajor, kWeightIsKMajor = WeightIsKMajor;

  __device__ static int3 weight_corner(int column, int box, int k) {
    return WeightIsKMajor ? int3{k, column + box * kBox, 0} : int3{column + box * kBox, k, 0};
  }

  __device__ static void run(int phase, const Maps& maps, const Outboxes& out, Strips& strips, int3 tile,
                             int3 /*next*/) {
    send_strip(out, phase, maps.out, {tile.x + phase * kBox, tile.y, 0}, strips[phase]);
  }
};

/// A box of fp32 has 32 columns, so a tile has eight. The spare registers hold four, and the first four leave at once.
struct Wide {
  static constexpr int kUnits = kTile, kPhases = kBoxesAcross, kColumns = kBox / 2;
  static constexpr bool kXIsKMajor = false, kWeightIsKMajor = false;

  __device__ static int3 weight_corner(int column, int box, int k) { return {column + box * kBox, k, 0}; }

  /// strip[j] has, for the j-th eight columns, two values of one row and two of the row eight below it.
  __device__ static void send(const Maps& maps, const Outboxes& out, int box, int3 tile, const Strip& strip) {
    if (out.leads()) wait_for_stores<1>();
    sync_warpgroup(out.warpgroup);
    const uint32_t lane = threadIdx.x % kWarp;
#pragma unroll
    for (int pair = 0; pair < 8; ++pair) {
      // address_in_box() counts 16-bit columns, of which a float takes two.
      const uint32_t to =
          address_in_box(out.box(box % 2), out.row() + lane / 4 + pair % 2 * 8, pair / 2 * 16 + lane % 4 * 4);
      asm volatile("st.shared.v2.b32 [%0], {%1, %2};" ::"r"(to + lane % 2 * 8), "r"(strip[pair / 2][pair % 2 * 2]),
                   "r"(strip[pair / 2][pair % 2 * 2 + 1])
                   : "memory");
    }
    publish_to_copies(out.warpgroup);
    const int3 at{tile.x + box * kColumns, tile.y, 0};
    if (out.leads() && maps.accumulate) add_box(maps.out, at, out.box(box % 2));
    if (out.leads() && !maps.accumulate) store_box(maps.out, at, out.box(box % 2));
  }

  __device__ static void keep(const Maps& maps, const Outboxes& out, const float (&sums)[128], Strips& strips,
                              int3 tile) {
#pragma unroll
    for (int box = 0; box < 2 * kBoxesAcross; ++box) {
      Strip& strip = strips[box % kBoxesAcross];
#pragma unroll
      // Adding 0 forces a copy. The assembler would otherwise rename registers, and then not overlap the products.
      for (int w = 0; w < 16; ++w) strip[w / 4][w % 4] = __float_as_uint(__fadd_rn(sums[16 * box + w], 0));
      if (box < kBoxesAcross) send(maps, out, box, tile, strip);
    }
  }

  __device__ static void run(int phase, const Maps& maps, const Outboxes& out, Strips& strips, int3 tile,
                             int3 /*next*/) {
    send(maps, out, kBoxesAcross + phase, tile, strips[phase]);
  }
};

CUtensorMap matrix_map(const void* data, uint64_t outer, uint64_t inner, uint64_t stride, bool is_fp32 = false) {
  const uint32_t across = is_fp32 ? Wide::kColumns : kBox;
  return tensor_map<3>(data, {{{inner, 1, across}, {outer, stride, kBox}, {1, stride * outer, 1}}}, is_fp32);
}

}  // namespace

void launch_matmul(const MatmulArgs& a, Stream stream) {
  using Form = MatmulArgs::Form;
  const bool is_transposed = a.form == Form::kWeightGradient;
  const Maps maps{
      is_transposed ? matrix_map(a.a, a.k, a.m, a.a_stride) : matrix_map(a.a, a.m, a.k, a.a_stride),
      a.form == Form::kForward ? matrix_map(a.b, a.n, a.k, a.b_stride) : matrix_map(a.b, a.k, a.n, a.b_stride),
      matrix_map(a.out, a.m, a.n, a.out_stride, a.is_fp32), a.accumulate};
  const ProductShape shape{a.m, a.k, a.n, a.next_tile};
  if (a.is_fp32) return launch_tiled_product<Bf16, Wide>(maps, shape, stream);
  if (is_transposed) return launch_tiled_product<Bf16, Rounded<false, false>>(maps, shape, stream);
  if (a.form == Form::kForward) return launch_tiled_product<Bf16, Rounded<true, true>>(maps, shape, stream);
  launch_tiled_product<Bf16, Rounded<true, false>>(maps, shape, stream);
}

}  // namespace rhea::kernels
