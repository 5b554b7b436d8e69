// Hopper's product kernel, x @ weight. The epilogue of a tile runs in short phases between the next tile's steps, so
// that its arithmetic and its memory traffic hide behind the tensor cores.
//
// A Scheduler cuts the work into tiles and loads their operands. Its feed() runs on kFeeders threads, and its await()
// tells a multiplying warpgroup the next Tile. With columns_of(), only a tile's first columns are multiplied. With a
// `rank`, each sum ends with maps.left @ maps.right^T, of that depth and in bf16.
//
// An Epilogue says how many of the result's columns a tile has (kUnits), how the operands lie, and where the weight's
// boxes are. Its keep() takes a finished tile out of the sums, and its run() is one of the kPhases phases. Each
// thread has one of its own, from begin() to end().
#pragma once

#include "rhea/kernels/gemm/pipeline.cuh"

namespace rhea::kernels::hopper {

/// A warpgroup's 64 rows of a tile.
struct Tile {
  int3 at;    ///< The first column, the first row, and which of the result's matrices.
  int steps;  ///< Stages to multiply.
  bool is_past_the_end;
  int columns = kTile;  ///< That are wanted.
};

using Strips = Strip[kBoxesAcross];

/// A lane holds values of this row, in its even words, and of the one eight below.
__device__ inline int row_of_lane(int3 tile) {
  return tile.y + Outboxes::row() + static_cast<int>(threadIdx.x % kWarp / 4);
}

/// What most epilogues do.
template <class T>
struct Rounding {
  using Operand = T;
  static constexpr int kUnits = kTile, kMatricesPerWeight = 1;
  static constexpr bool kXIsKMajor = true;

  __device__ static void begin(const auto& /*maps*/) {}
  __device__ static void end() {}

  __device__ static void keep(const auto& /*maps*/, const Outboxes& /*out*/, const float (&sums)[128], Strips& strips,
                              int3 /*tile*/) {
#pragma unroll
    for (int w = 0; w < 64; ++w)
      strips[w / 16][w / 4 % 4][w % 4] = Pack<T, 2>::rounded({sums[2 * w], sums[2 * w + 1]}).words[0];
  }
};

/// Stores what write(box) puts into the outbox `turn` % 2, which the last store but one has used.
template <class Write>
__device__ void send_box(const Outboxes& out, int turn, const CUtensorMap& map, int3 at, const Write& write) {
  if (out.leads()) wait_for_stores<1>();
  sync_warpgroup(out.warpgroup);
  write(out.box(turn % 2));
  publish_to_copies(out.warpgroup);
  if (out.leads()) store_box(map, at, out.box(turn % 2));
}

template <bool Transposes = false>
__device__ void write_strip(const Strip& strip, uint32_t box) {
#pragma unroll
  for (int p = 0; p < kBox / kPiece; ++p) {
    if constexpr (Transposes) {
      write_mirrored_piece(strip[p], box, Outboxes::row(), p * kPiece);
    } else {
      write_piece(strip[p], box, Outboxes::row(), p * kPiece);
    }
  }
}

__device__ inline int3 mirrored(int3 at) { return {at.y, at.x, at.z}; }

template <bool Transposes = false>
__device__ void send_strip(const Outboxes& out, int turn, const CUtensorMap& map, int3 at, const Strip& strip) {
  send_box(out, turn, map, Transposes ? mirrored(at) : at, [&](uint32_t box) { write_strip<Transposes>(strip, box); });
}

/// The first column and row of this block's half of a tile that has `Units` columns. Tiles are numbered down bands of
/// eight, so that those in flight form a square, which the L2 cache holds.
template <int Units>
__device__ int3 place_in_bands(int number, const int& rows, const int& width) {
  constexpr int kBand = 8;
  const int in_band = kBand * tiles_along(width, Units);
  const int first = number / in_band * kBand;
  const int height = min(kBand, tiles_along(rows) - first);
  return {number % in_band / height * Units, (first + number % in_band % height) * kTile + half_of_tile() * (kTile / 2),
          0};
}

/// The corner of one of the two boxes of x that the half tile `at` takes from depth k on.
template <class Epilogue>
__device__ int3 x_corner(int3 at, int box, int k) {
  return Epilogue::kXIsKMajor ? int3{k, at.y + box * kBox, 0} : int3{at.y + box * kBox, k, 0};
}

template <class Scheduler>
concept AddsLowRank = requires(Scheduler scheduler) { scheduler.rank; };

/// The scheduler of products whose sizes the host knows. A Tiling has their `depth`, counts the tiles, and places each.
template <class Tiling>
struct Numbered : Tiling {
  static constexpr int kFeeders = 1;

  int* next_tile;  ///< TileQueue's counter. May be null.

  template <class Epilogue, class Maps>
  __device__ void feed(const Maps& maps, Stage stage) const {
    for (int n = 0;; ++n) {
      const int tile = TileQueue{stage.base, next_tile}.claim(n);
      if (tile >= Tiling::template most_tiles<Epilogue>()) return;
      const int3 at = Tiling::template place<Epilogue>(tile);
      const auto in_matrix = [&](int3 corner) { return int3{corner.x, corner.y, corner.z + at.z}; };
      feed_tile(
          stage, Tiling::depth, maps.x, [&](int box, int k) { return in_matrix(x_corner<Epilogue>(at, box, k)); },
          maps.weight, [&](int box, int k) { return in_matrix(Epilogue::weight_corner(at.x, box, k)); });
      if constexpr (AddsLowRank<Tiling>) {
        const auto right_corner = [&](int box, int k) {
          const int3 corner = Epilogue::weight_corner(at.x, box, k);
          return Epilogue::kWeightIsKMajor ? corner : mirrored(corner);
        };
        feed_tile(
            stage, Tiling::rank, maps.left, [&](int box, int k) { return x_corner<Epilogue>(at, box, k); }, maps.right,
            right_corner);
      }
    }
  }

  template <class Epilogue>
  __device__ Tile await(int n, const Stage& stage, int warpgroup) const {
    const int tile = TileQueue{stage.base, next_tile}.await(n);
    const bool is_past_the_end = tile >= Tiling::template most_tiles<Epilogue>();
    const int steps = is_past_the_end ? 0 : tiles_along(Tiling::depth, kBox);
    int3 at = is_past_the_end ? Tiling::nowhere() : Tiling::template place<Epilogue>(tile);
    at.y += warpgroup * kBox;
    return {at, steps, is_past_the_end};
  }
};

/// One whole product.
struct Whole {
  int rows, depth, width;

  template <class Epilogue>
  RHEA_HOST_DEVICE int most_tiles() const {
    return tiles_along(rows) * tiles_along(width, Epilogue::kUnits);
  }

  template <class Epilogue>
  __device__ int3 place(int tile) const {
    return place_in_bands<Epilogue::kUnits>(tile, rows, width);
  }

  /// Copies that stick out read zeros and write nothing.
  __device__ int3 nowhere() const { return {0, rows, 0}; }
};

using Dense = Numbered<Whole>;

/// How many of a tile's steps come before a phase. The phases are spread evenly, unless the epilogue sets their
/// distance. Its last phase then follows the last step.
template <class Epilogue>
__device__ int steps_before(int phase, int steps) {
  if constexpr (requires { Epilogue::kStepsPerPhase; }) {
    return phase + 1 < Epilogue::kPhases ? 1 + Epilogue::kStepsPerPhase * phase : max(steps, 1);
  } else {
    return 1 + (steps - 1) * phase / Epilogue::kPhases;
  }
}

/// Multiplies a tile's first N columns, and between its steps runs the epilogue of the `finished` one.
template <int N, class Scheduler, class Epilogue, class Maps>
__device__ void multiply_tile(const Tile& tile, int3 finished, Epilogue& epilogue, const Maps& maps, Stage& stage,
                              const Outboxes& out, float (&sums)[128], Strips& strips) {
  if constexpr (N < kTile) {
    if (tile.columns != N)
      return multiply_tile<N + kBox, Scheduler>(tile, finished, epilogue, maps, stage, out, sums, strips);
  }
  const auto advance = [&](int first, int last) {
    multiply<typename Epilogue::Operand, N, Epilogue::kXIsKMajor, Epilogue::kWeightIsKMajor,
             Scheduler::kFeeders == kWarpgroup>(sums, stage, out.warpgroup, first, min(last, tile.steps));
  };
  advance(0, 1);
#pragma unroll
  for (int phase = 0; phase < Epilogue::kPhases; ++phase) {
    epilogue.run(phase, maps, out, strips, finished, tile.at);
    advance(steps_before<Epilogue>(phase, tile.steps), steps_before<Epilogue>(phase + 1, tile.steps));
  }
  wait_for_products<0>();
  settle(sums);
}

template <class Epilogue, class Scheduler, class Maps>
__device__ void multiply_tiles(const Scheduler& scheduler, const Maps& maps, Stage stage, const Outboxes& out) {
  constexpr bool kNarrows = requires { scheduler.columns_of(int3{}); };
  float sums[128] = {};
  Strips strips = {};
  Epilogue epilogue;
  epilogue.begin(maps);
  int3 finished = scheduler.nowhere();
  for (int n = 0;; ++n) {
    Tile tile = scheduler.template await<Epilogue>(n, stage, out.warpgroup);
    if constexpr (kNarrows) tile.columns = scheduler.columns_of(tile.at);
    multiply_tile<kNarrows ? kBox : kTile, Scheduler>(tile, finished, epilogue, maps, stage, out, sums, strips);
    if (tile.is_past_the_end) return epilogue.end();
    if constexpr (AddsLowRank<Scheduler>) {
      multiply<__nv_bfloat16, kTile, true, true>(sums, stage, out.warpgroup, 1, 1 + tiles_along(scheduler.rank, kBox));
      wait_for_products<0>();
      settle(sums);
    }

    stage.release_previous();
    epilogue.keep(maps, out, sums, strips, tile.at);
    finished = tile.at;
  }
}

template <class Scheduler, class Epilogue, class Maps>
__global__ void __cluster_dims__(2, 1, 1) __launch_bounds__(kThreads, 1)
    gemm(const __grid_constant__ Maps maps, const __grid_constant__ Scheduler scheduler) {
  run_pipeline<Scheduler::kFeeders>(
      [&](Stage stage) { scheduler.template feed<Epilogue>(maps, stage); },
      [&](Stage stage, Outboxes out) { multiply_tiles<Epilogue>(scheduler, maps, stage, out); });
}

/// `Maps` has the tensor maps `x` and `weight`, and whatever the epilogue needs.
template <class Epilogue, class Scheduler, class Maps>
void launch_gemm(const Maps& maps, const Scheduler& scheduler, Stream stream) {
  launch_pipeline(gemm<Scheduler, Epilogue, Maps>, scheduler.template most_tiles<Epilogue>(), stream, maps, scheduler);
}

}  // namespace rhea::kernels::hopper
