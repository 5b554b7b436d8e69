// The epilogues that apply gated units U, and their derivative. If they are `Weighted`, each row's units have a factor.
#pragma once

#include "rhea/kernels/gemm/gated/launch.h"
#include "rhea/kernels/gemm/gemm.cuh"

namespace rhea::kernels::hopper {

struct GatedMaps {
  CUtensorMap x, weight, gate, up, out[2], hidden;
  bool remakes_hidden;
  int rows;
  const float* row_weights;
  float* row_weight_grads;  ///< [2 * boxes across the tiles, rows]: each half of a box writes its own share.
};

/// The gates (0) or the ups (1) of a 16-bit matrix of [rows, 2 * width].
inline CUtensorMap map_of_half(void* matrix, int which, int rows, int width) {
  return tensor_map(static_cast<uint16_t*>(matrix) + which * width, 1, rows, width, /*gap=*/width);
}

/// All maps but those of the two operands.
inline GatedMaps maps_of_results(const GatedMatmulArgs& a) {
  GatedMaps maps{.gate = map_of_half(a.gate_up, 0, a.rows, a.width),
                 .up = map_of_half(a.gate_up, 1, a.rows, a.width),
                 .remakes_hidden = a.hidden != nullptr};
  if (maps.remakes_hidden) maps.hidden = tensor_map(a.hidden, 1, a.rows, a.width);
  maps.out[0] = a.backward ? map_of_half(a.out, 0, a.rows, a.width) : tensor_map(a.out, 1, a.rows, a.width);
  if (a.backward) maps.out[1] = map_of_half(a.out, 1, a.rows, a.width);
  return maps;
}

template <bool Weighted>
__device__ Floats<2> weights_of_lane(const GatedMaps& maps, int3 tile) {
  if (!Weighted) return {1, 1};
  if (tile.y >= maps.rows) return {0, 0};  // These sums are another expert's, and must not count as a largest value.
  return {maps.row_weights[row_of_lane(tile)], maps.row_weights[row_of_lane(tile) + 8]};
}

/// A tile is 128 units' gates and then their ups. It sends out three boxes for every two of its own.
template <class T, class U, bool Weighted = false>
struct GatedForward : Rounding<T> {
  static constexpr int kUnits = kTile / 2, kMatricesPerWeight = 2, kPhases = 8;
  static constexpr bool kWeightIsKMajor = true;

  __device__ static int3 weight_corner(int unit, int box, int k) { return {k, unit + box % 2 * kBox, box / 2}; }

  __device__ static void activate(Piece& gates, const Piece& ups, const Floats<2>& weights) {
#pragma unroll
    for (int w = 0; w < 4; ++w) {
      const Pack<T, 2> gate{gates[w]};
      const Pack<T, 2> up{ups[w]};
      const float p = weights[w % 2];
      gates[w] = Pack<T, 2>::rounded({p * U(gate[0], up[0]).value(), p * U(gate[1], up[1]).value()}).words[0];
    }
  }

  __device__ static void run(int phase, const GatedMaps& maps, const Outboxes& out, Strips& strips, int3 tile,
                             int3 /*next*/) {
    const int box = phase / 4;
    const int part = phase % 4;
    const int3 at{tile.x + box * kBox, tile.y, 0};
    if (part == 0) send_strip(out, box, maps.gate, at, strips[box]);
    if (part == 1) send_strip(out, box + 1, maps.up, at, strips[2 + box]);
    if (part < 2) return;
    const Floats<2> weights = weights_of_lane<Weighted>(maps, tile);
#pragma unroll
    for (int p = 2 * part - 4; p < 2 * part - 2; ++p) activate(strips[box][p], strips[2 + box][p], weights);
    if (part == 3) send_strip(out, box, maps.out[0], at, strips[box]);
  }
};

/// A tile is the gradient of 256 units. For each of its boxes, the gates and ups arrive and their gradients replace
/// them. The units themselves take the place of their gradient in the registers, and leave before the next box arrives.
template <class T, class U, bool Weighted = false>
struct GatedBackward : Rounding<T> {
  static constexpr int kPhases = 17;
  static constexpr bool kWeightIsKMajor = false;

  __device__ static int3 weight_corner(int unit, int box, int k) { return {unit + box * kBox, k, 0}; }

  __device__ static void request(const GatedMaps& maps, const Outboxes& out, int3 at, int3 after) {
    if (out.leads()) {
      prefetch_box(maps.gate, after);
      prefetch_box(maps.up, after);
      wait_for_stores<0>();
      out.ready().expect(2 * kBoxBytes);
      copy_box(out.box(0), maps.gate, at, out.ready());
      copy_box(out.box(1), maps.up, at, out.ready());
    }
    __syncwarp();
  }

  /// Adds grad * unit to each row's `sums`, which become the gradient of its weight.
  __device__ static void differentiate(const Outboxes& out, int column, Piece& grads, const Floats<2>& weights,
                                       Floats<2>& sums) {
    Piece gates;
    Piece ups;
    read_piece(gates, out.box(0), out.row(), column);
    read_piece(ups, out.box(1), out.row(), column);
#pragma unroll
    for (int w = 0; w < 4; ++w) {
      const Pack<T, 2> grad{grads[w]};
      const U first(Pack<T, 2>{gates[w]}[0], Pack<T, 2>{ups[w]}[0]);
      const U second(Pack<T, 2>{gates[w]}[1], Pack<T, 2>{ups[w]}[1]);
      const float p = weights[w % 2];
      gates[w] = Pack<T, 2>::rounded({first.grad_gate(p * grad[0]), second.grad_gate(p * grad[1])}).words[0];
      ups[w] = Pack<T, 2>::rounded({first.grad_up(p * grad[0]), second.grad_up(p * grad[1])}).words[0];
      if constexpr (Weighted) sums[w % 2] += grad[0] * first.value() + grad[1] * second.value();
      grads[w] = Pack<T, 2>::rounded({first.value(), second.value()}).words[0];
    }
    write_piece(gates, out.box(0), out.row(), column);
    write_piece(ups, out.box(1), out.row(), column);
  }

  __device__ static void write_share(const GatedMaps& maps, int3 at, int half, const Floats<2>& sums) {
    float* share = maps.row_weight_grads + int64_t{2 * (at.x / kBox) + half} * maps.rows + row_of_lane(at);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float sum = reduce_lanes(sums[i], 4);
      if (at.y < maps.rows && threadIdx.x % 4 == 0) share[8 * i] = sum;
    }
  }

  __device__ static void run(int phase, const GatedMaps& maps, const Outboxes& out, Strips& strips, int3 tile,
                             int3 next) {
    const int box = phase / 4;
    const int part = phase % 4;
    const int3 at{tile.x + box * kBox, tile.y, 0};
    const bool sends_hidden = !Weighted && maps.remakes_hidden && box > 0;
    if (part == 0 && sends_hidden) send_strip(out, 0, maps.hidden, {at.x - kBox, at.y, 0}, strips[max(box - 1, 0)]);
    if (box == kBoxesAcross) return;
    if (part == (sends_hidden ? 1 : 0))
      request(maps, out, at, box + 1 < kBoxesAcross ? int3{at.x + kBox, at.y, 0} : next);
    if (part == 2) out.ready().wait(box % 2);
    if (part < 2) return;
    const Floats<2> weights = weights_of_lane<Weighted>(maps, tile);
    Floats<2> sums{};
#pragma unroll
    for (int p = 2 * part - 4; p < 2 * part - 2; ++p) differentiate(out, p * kPiece, strips[box][p], weights, sums);
    if constexpr (Weighted) write_share(maps, at, part - 2, sums);
    if (part == 2) return;
    publish_to_copies(out.warpgroup);
    if (out.leads()) {
      store_box(maps.out[0], at, out.box(0));
      store_box(maps.out[1], at, out.box(1));
    }
  }
};

}  // namespace rhea::kernels::hopper
