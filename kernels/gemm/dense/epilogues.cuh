// The epilogues that only store a product, or add it to a sum. One that `Transposes` stores the product's transpose.
#pragma once

#include "rhea/kernels/compact/formats.h"
#include "rhea/kernels/gemm/gemm.cuh"

namespace rhea::kernels::hopper {

struct ProductMaps {
  CUtensorMap x, weight, out;
  bool accumulate;  ///< Only for fp32.
};

template <class T, bool XIsKMajor, bool WeightIsKMajor, bool Transposes = false>
struct Rounded : Rounding<T> {
  static constexpr int kPhases = kBoxesAcross;
  static constexpr bool kXIsKMajor = XIsKMajor, kWeightIsKMajor = WeightIsKMajor;

  __device__ static int3 weight_corner(int column, int box, int k) {
    return WeightIsKMajor ? int3{k, column + box * kBox, 0} : int3{column + box * kBox, k, 0};
  }

  __device__ static void run(int phase, const ProductMaps& maps, const Outboxes& out, Strips& strips, int3 tile,
                             int3 /*next*/) {
    send_strip<Transposes>(out, phase, maps.out, {tile.x + phase * kBox, tile.y, tile.z}, strips[phase]);
  }
};

struct SumMaps : ProductMaps {
  Rounder round = Rounder(kToNearest);
};

/// Adds a weight's gradient to a bf16 sum, as add_stochastically() does. Two boxes of the sum arrive, change and leave
/// at a time.
struct AddedStochastically : Rounded<__nv_bfloat16, false, false> {
  static constexpr int kPhases = 8;

  __device__ static void add(const Strip& terms, uint32_t box, Rounder round) {
    using Pair = Pack<__nv_bfloat16, 2>;
#pragma unroll
    for (int p = 0; p < kBox / kPiece; ++p) {
      Piece sums;
      read_piece(sums, box, Outboxes::row(), p * kPiece);
#pragma unroll
      for (int w = 0; w < 4; ++w) {
        const auto bits = [&](int i) { return round(Pair{sums[w]}[i] + Pair{terms[p][w]}[i], 16); };
        sums[w] = bits(0) >> 16 | bits(1);
      }
      write_piece(sums, box, Outboxes::row(), p * kPiece);
    }
  }

  __device__ static void run(int phase, const SumMaps& maps, const Outboxes& out, Strips& strips, int3 tile,
                             int3 /*next*/) {
    const int half = phase / 4;
    const int part = phase % 4;
    const auto at = [&](int box) { return int3{tile.x + (2 * half + box) * kBox, tile.y, 0}; };
    if (part == 0 && out.leads()) {
      wait_for_stores<0>();
      out.ready().expect(2 * kBoxBytes);
      for (int box = 0; box < 2; ++box) copy_box(out.box(box), maps.out, at(box), out.ready());
    }
    __syncwarp();
    if (part == 2) out.ready().wait(half);
    if (part >= 2) add(strips[2 * half + part - 2], out.box(part - 2), maps.round);
    if (part < 3) return;
    publish_to_copies(out.warpgroup);
    for (int box = 0; box < 2 && out.leads(); ++box) store_box(maps.out, at(box), out.box(box));
  }
};

constexpr int kWideColumns = kBox / 2;

/// Contiguous matrices, for Rounded or for Wide.
template <bool Transposes = false>
CUtensorMap map_of_results(void* out, uint64_t count, uint64_t outer, uint64_t inner, bool is_fp32) {
  if (!is_fp32) return tensor_map(out, count, outer, inner);
  constexpr uint32_t kRows = Transposes ? kWideColumns : kBox;
  return tensor_map<3>(out, {{{inner, 1, kWideColumns}, {outer, inner, kRows}, {count, inner * outer, 1}}}, is_fp32);
}

/// A box of fp32 has 32 columns, so a tile has eight. The spare registers hold four, and the first four leave at once.
/// A transposed box leaves as two squares of 32 x 32.
template <class T, bool Transposes = false>
struct Wide : Rounding<T> {
  static constexpr int kPhases = kBoxesAcross;
  static constexpr bool kXIsKMajor = false, kWeightIsKMajor = false;

  __device__ static int3 weight_corner(int column, int box, int k) { return {column + box * kBox, k, 0}; }

  /// strip[j] has, for the j-th eight columns, two values of one row and two of the row eight below it.
  /// address_in_box() counts 16-bit columns, of which a float takes two.
  __device__ static void write(uint32_t box, const Strip& strip) {
    const uint32_t lane = threadIdx.x % kWarp;
#pragma unroll
    for (int pair = 0; pair < 8; ++pair) {
      const uint32_t row = Outboxes::row() + lane / 4 + pair % 2 * 8;
      const uint32_t* values = &strip[pair / 2][pair % 2 * 2];
      if constexpr (Transposes) {
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          const uint32_t column = pair / 2 * 8 + lane % 4 * 2 + i;
          const uint32_t to = address_in_box(box, row / kWideColumns * kWideColumns + column, row % kWideColumns * 2);
          asm volatile("st.shared.b32 [%0], %1;" ::"r"(to + row % 4 * 4), "r"(values[i]) : "memory");
        }
      } else {
        const uint32_t to = address_in_box(box, row, pair / 2 * 16 + lane % 4 * 4);
        asm volatile("st.shared.v2.b32 [%0], {%1, %2};" ::"r"(to + lane % 2 * 8), "r"(values[0]), "r"(values[1])
                     : "memory");
      }
    }
  }

  __device__ static void send(const ProductMaps& maps, const Outboxes& out, int box, int3 tile, const Strip& strip) {
    constexpr int kStores = Transposes ? 2 : 1;
    if (out.leads()) wait_for_stores<kStores>();
    sync_warpgroup(out.warpgroup);
    write(out.box(box % 2), strip);
    publish_to_copies(out.warpgroup);
    const int column = tile.x + box * kWideColumns;
#pragma unroll
    for (int i = 0; i < kStores; ++i) {
      const int3 at = Transposes ? int3{tile.y + i * kWideColumns, column, tile.z} : int3{column, tile.y, tile.z};
      const uint32_t from = out.box(box % 2) + i * kBoxBytes / 2;
      if (out.leads() && maps.accumulate) add_box(maps.out, at, from);
      if (out.leads() && !maps.accumulate) store_box(maps.out, at, from);
    }
  }

  __device__ static void keep(const ProductMaps& maps, const Outboxes& out, const float (&sums)[128], Strips& strips,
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

  __device__ static void run(int phase, const ProductMaps& maps, const Outboxes& out, Strips& strips, int3 tile,
                             int3 /*next*/) {
    send(maps, out, kBoxesAcross + phase, tile, strips[phase]);
  }
};

}  // namespace rhea::kernels::hopper
