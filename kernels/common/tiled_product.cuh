// One matrix product, x @ weight, with any epilogue. The epilogue of a tile runs in short phases between the next
// tile's steps, so that its arithmetic and its memory traffic hide behind the tensor cores.
//
// A Pass says how many of the result's columns a tile has (kUnits), how the operands lie, and where the weight's boxes
// are. Its keep() takes a finished tile out of the sums, and its run() is one of the kPhases phases.
#pragma once

#include "rhea/kernels/common/product_pipeline.cuh"

namespace rhea::kernels::hopper {

struct ProductShape {
  int rows, depth, width;
  int* next_tile;  ///< TileQueue's counter. May be null.
};

using Strips = Strip[kBoxesAcross];

/// What most passes do.
template <class T>
struct RoundingPass {
  static constexpr int kUnits = kTile;
  static constexpr bool kXIsKMajor = true;

  template <class Maps>
  __device__ static void keep(const Maps& /*maps*/, const Outboxes& /*out*/, const float (&sums)[128], Strips& strips,
                              int3 /*tile*/) {
#pragma unroll
    for (int w = 0; w < 64; ++w)
      strips[w / 16][w / 4 % 4][w % 4] = Pack<T, 2>::rounded({sums[2 * w], sums[2 * w + 1]}).words[0];
  }
};

/// Stores a box of 16-bit values through the outbox `turn` % 2, which the last store but one has used.
__device__ inline void send_strip(const Outboxes& out, int turn, const CUtensorMap& map, int3 at, const Strip& strip) {
  if (out.leads()) wait_for_stores<1>();
  sync_warpgroup(out.warpgroup);
#pragma unroll
  for (int p = 0; p < kBox / kPiece; ++p) write_piece(strip[p], out.box(turn % 2), out.row(), p * kPiece);
  publish_to_copies(out.warpgroup);
  if (out.leads()) store_box(map, at, out.box(turn % 2));
}

template <class Pass>
RHEA_HOST_DEVICE int tile_count(const ProductShape& s) {
  return tiles_along(s.rows) * tiles_along(s.width, Pass::kUnits);
}

/// The first column and row of this block's half of a tile. The tiles in flight form a square, which the L2 cache
/// holds.
template <class Pass>
__device__ int3 locate(const ProductShape& s, int number) {
  constexpr int kBand = 8;
  const int in_band = kBand * tiles_along(s.width, Pass::kUnits);
  const int first = number / in_band * kBand;
  const int height = min(kBand, tiles_along(s.rows) - first);
  return {number % in_band / height * Pass::kUnits,
          (first + number % in_band % height) * kTile + half_of_tile() * (kTile / 2), 0};
}

template <class Pass, class Maps>
__device__ void feed_tiles(const ProductShape& s, const Maps& maps, Stage stage) {
  for (int n = 0;; ++n) {
    const int tile = TileQueue{stage.base, s.next_tile}.claim(n);
    if (tile >= tile_count<Pass>(s)) return;
    const int3 at = locate<Pass>(s, tile);
    const auto x_corner = [&](int box, int k) {
      return Pass::kXIsKMajor ? int3{k, at.y + box * kBox, 0} : int3{at.y + box * kBox, k, 0};
    };
    feed_tile(stage, s.depth, maps.x, x_corner, maps.weight,
              [&](int box, int k) { return Pass::weight_corner(at.x, box, k); });
  }
}

template <class T, class Pass, class Maps>
__device__ void multiply_tiles(const ProductShape& s, const Maps& maps, Stage stage, const Outboxes& out) {
  const int3 nowhere{0, s.rows, 0};  // Copies that stick out read zeros and write nothing.
  float sums[128] = {};
  Strips strips = {};
  int3 finished = nowhere;
  for (int n = 0;; ++n) {
    const int tile = TileQueue{stage.base, s.next_tile}.await(n);
    const bool only_sending = tile >= tile_count<Pass>(s);
    const int steps = only_sending ? 0 : tiles_along(s.depth, kBox);
    int3 current = only_sending ? nowhere : locate<Pass>(s, tile);
    current.y += out.warpgroup * kBox;
    const auto advance = [&](int first, int last) {
      multiply<T, kTile, Pass::kXIsKMajor, Pass::kWeightIsKMajor>(sums, stage, out.warpgroup, first, min(last, steps));
    };
    const auto start_of = [&](int phase) { return 1 + (steps - 1) * phase / Pass::kPhases; };
    advance(0, 1);
#pragma unroll
    for (int phase = 0; phase < Pass::kPhases; ++phase) {
      Pass::run(phase, maps, out, strips, finished, current);
      advance(start_of(phase), start_of(phase + 1));
    }
    wait_for_products<0>();
    settle(sums);
    if (only_sending) return;

    stage.release_previous();
    Pass::keep(maps, out, sums, strips, current);
    finished = current;
  }
}

template <class T, class Pass, class Maps>
__global__ void __cluster_dims__(2, 1, 1) __launch_bounds__(kThreads, 1)
    tiled_product_kernel(const __grid_constant__ Maps maps, const __grid_constant__ ProductShape s) {
  run_pipeline([&](Stage stage) { feed_tiles<Pass>(s, maps, stage); },
               [&](Stage stage, Outboxes out) { multiply_tiles<T, Pass>(s, maps, stage, out); });
}

/// `Maps` has the tensor maps `x` and `weight`, and whatever the epilogue needs.
template <class T, class Pass, class Maps>
void launch_tiled_product(const Maps& maps, const ProductShape& shape, Stream stream) {
  launch_pipeline(tiled_product_kernel<T, Pass, Maps>, tile_count<Pass>(shape), stream, maps, shape);
}

}  // namespace rhea::kernels::hopper
