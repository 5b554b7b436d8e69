// What the forward and the backward kernels share. They follow FlashAttention-3 (Shah et al. 2024, arXiv:2407.08608):
// one thread copies tiles into shared memory, and two warpgroups multiply 64 rows each.
//
// What is particular here is that a row's mask is a run of columns, whose bounds are read on the device. So a launch
// does not depend on the documents, and tiles outside the runs are never visited.
#pragma once

#include <algorithm>

#include "rhea/kernels/attention/launch.h"
#include "rhea/kernels/common/hopper_tiles.cuh"

namespace rhea::kernels::hopper {

constexpr int kBlockThreads = 3 * kWarpgroup;
constexpr int kConsumerWarps = 2 * kWarpgroup / kWarp;

/// The columns [first, end) of a row. Both bounds grow with the row.
struct Run {
  int first, end;
};

__device__ inline Run keys_seen_by(const Visibility& v, int batch, int query) {
  const int position = v.first_query + min(query, v.queries - 1);
  Run run{max(position - v.window + 1, 0), v.causal ? position + 1 : min(position + v.window, v.keys)};
  if (v.starts != nullptr) {
    run.first = max(run.first, v.starts[batch * v.row_stride + position]);
    if (!v.causal) run.end = min(run.end, v.ends[batch * v.row_stride + position]);
  }
  return run;
}

/// May be empty.
__device__ inline Run queries_that_see(const Visibility& v, int batch, int key) {
  key = min(key, v.keys - 1);
  Run run{v.causal ? key : key - v.window + 1, key + v.window};
  if (v.starts != nullptr) {
    run.first = max(run.first, v.starts[batch * v.row_stride + key]);
    run.end = min(run.end, v.ends[batch * v.row_stride + key]);
  }
  return {max(run.first - v.first_query, 0), min(run.end - v.first_query, v.queries)};
}

/// The order of a kernel's jobs, each of which is a tile of one head. The heads of a sequence are cut into sections.
/// Within one, the longest jobs come first, and the short ones fill the gaps. A section is as small as still keeps the
/// GPU busy to the end of its longest job, so that what its jobs read again and again stays in the L2 cache.
struct JobOrder {
  int tiles, heads, section = 1;

  JobOrder(int64_t tile_count, int head_count) : tiles(static_cast<int>(tile_count)), heads(head_count) {
    constexpr int kFewestJobs = 256;
    while (section < heads && (heads % section != 0 || section * tiles < kFewestJobs)) ++section;
  }

  __device__ int batch(int job) const { return job / heads / tiles; }
  __device__ int head(int job) const { return job / tiles % heads / section * section + job % section; }
  __device__ int rank(int job) const { return job / section % tiles; }  ///< 0 for the longest.
};

/// Sets the scores outside each row's run to -inf. Most tiles lie within the runs, and cost one vote.
template <int Count>
__device__ void mask_outside(float (&scores)[Count], const Run (&runs)[2], int first_column) {
  if (__all_sync(~0U, runs[1].first <= first_column && runs[0].end >= first_column + 2 * Count)) return;
  const int origin = first_column + kLaneColumns * static_cast<int>(threadIdx.x % 4);
  const int firsts[] = {runs[0].first - origin, runs[1].first - origin};
  const int ends[] = {runs[0].end - origin, runs[1].end - origin};
#pragma unroll
  for (int i = 0; i < Count; ++i) {
    if (column_of(i) < firsts[i / 2 % 2] || column_of(i) >= ends[i / 2 % 2]) scores[i] = -INFINITY;
  }
}

__device__ inline float fast_tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

/// The softmax's exponent, to base 2, is `outer` * x. x is q . k, or under a soft cap tanh(`inner` * q . k).
struct ScoreScales {
  float inner, outer;

  explicit ScoreScales(const AttentionArgs& a)
      : inner(a.softcap > 0 ? a.scale / a.softcap : 0), outer(kLog2E * (a.softcap > 0 ? a.softcap : a.scale)) {}
};

template <int Rows, int Columns>
__device__ void load_heads(Tile<Rows, Columns> tile, const CUtensorMap& map, int batch, int token, int head,
                           Barrier done) {
#pragma unroll
  for (int column = 0; column < Columns; column += kBox)
    copy_box(tile.from_column(column).address, map, make_int4(column, head, token, batch), done);
}

/// Step n of a ring of tiles. The producer fills a slot, and the consumers empty it.
template <class Held, int Slots, uint32_t Tiles, uint32_t Barriers>
struct RingSlot {
  uint32_t n;

  __device__ Held tile() const { return {shared_address(Tiles + n % Slots * Held::kBytes)}; }
  __device__ Barrier full() const { return {shared_address(Barriers + n % Slots * 16)}; }
  __device__ Barrier empty() const { return {full().address + 8}; }
  __device__ void wait_until_full() const { full().wait(n / Slots % 2); }
  __device__ void wait_until_empty() const { empty().wait((n / Slots % 2) ^ 1); }

  __device__ void init(int consumers) const {
    full().init(1);
    empty().init(consumers);
  }

  /// A narrower tile may take the slot.
  template <class Loaded = Held>
  __device__ void load(const CUtensorMap& map, int batch, int token, int head) const {
    full().expect(Loaded::kBytes);
    load_heads(Loaded{tile().address}, map, batch, token, head, full());
  }
};

/// A warpgroup sends its 64 rows of sums to global memory, through a tile.
template <class T, int Count, class Through>
__device__ void store_heads(const float (&sums)[Count], Through tile, const CUtensorMap& map, int batch, int token,
                            int head) {
  Piece pieces[Count / 8];
  round_to_pieces<T>(pieces, sums);
  HopperOps::write(tile, pieces);
  publish_to_copies(static_cast<int>(threadIdx.x / kWarpgroup) - 1);
  if (threadIdx.x % kWarpgroup != 0) return;
#pragma unroll
  for (int column = 0; column < 2 * Count; column += kBox)
    store_box(map, make_int4(column, head, token, batch), tile.from_column(column).address);
}

/// Starts sums = a b^T, for 64 rows of a.
template <class T, int Count, int RowsOfA, int Size>
__device__ void start_dot_products(float (&sums)[Count], Tile<RowsOfA, Size> a, Tile<2 * Count, Size> b) {
  HopperOps::start_matmul<T>(sums, a, b.t(), /*accumulate=*/false);
}

/// Starts sums += weights b.
template <class T, int Rows, int Size>
__device__ void start_weighted_sums(float (&sums)[Size / 2], const Piece (&weights)[Rows / 16], Tile<Rows, Size> b) {
  HopperOps::start_matmul<T>(sums, weights, b, /*accumulate=*/true);
}

/// The warpgroups take turns at the tensor cores, so that one's softmax runs beside the other's products.
struct Turns {
  static constexpr int kFirstBarrier = 4;  // After those of sync_warpgroup() and sync_both_warpgroups().
  int warpgroup;

  __device__ void wait() const {
    asm volatile("bar.sync %0, %1;" ::"r"(kFirstBarrier + warpgroup), "n"(2 * kWarpgroup) : "memory");
  }
  __device__ void pass() const {
    asm volatile("bar.arrive %0, %1;" ::"r"(kFirstBarrier + 1 - warpgroup), "n"(2 * kWarpgroup) : "memory");
  }
};

/// One lane tells a barrier that its warp is done.
__device__ inline void warp_arrives(Barrier barrier) {
  if (threadIdx.x % kWarp == 0) barrier.arrive();
}

/// A kernel's body after its barriers are set up: one thread runs produce(), and two warpgroups consume(0 or 1).
template <class Produce, class Consume>
__device__ void specialize_warps(const Produce& produce, const Consume& consume) {
  __syncthreads();
  if (threadIdx.x < kWarpgroup) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 24;");
    if (threadIdx.x == 0) produce();
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 240;");
    consume(__shfl_sync(~0U, static_cast<int>(threadIdx.x / kWarpgroup), 0) - 1);
    wait_for_stores<0>();
  }
}

/// Calls the template lambda `function` with the element type, and the padded sizes of keys and of values.
template <class Function>
void dispatch_heads(const AttentionArgs& a, const Function& function) {
  const auto with_sizes = [&]<class T>() {
    switch (padded_head_size(a)) {
      case 64:
        return function.template operator()<T, 64, 64>();
      case 128:
        return function.template operator()<T, 128, 128>();
      case 192:
        return function.template operator()<T, 192, 128>();
      default:
        return function.template operator()<T, 256, 256>();
    }
  };
  return a.dtype == Dtype::kFloat16 ? with_sizes.template operator()<__half>()
                                    : with_sizes.template operator()<__nv_bfloat16>();
}

template <class Params>
void launch_specialized(void (*kernel)(Params), int blocks, int shared_bytes, Stream stream, const Params& params) {
  launch_with_tiles(kernel, blocks, kBlockThreads, shared_bytes, stream, params);
}

}  // namespace rhea::kernels::hopper
