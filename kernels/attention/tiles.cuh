// What the forward and the backward kernel share. Both follow FlashAttention-3 (Shah et al. 2024, arXiv:2407.08608):
// one thread copies tiles into shared memory, and two warpgroups multiply 64 rows each.
//
// What is particular here is that a row's mask is a run of columns, whose bounds are read on the device. So a launch
// does not depend on the documents, and tiles outside the runs are never visited.
#pragma once

#include <algorithm>
#include <numbers>

#include "rhea/kernels/attention/launch.h"
#include "rhea/kernels/common/hopper.cuh"

namespace rhea::kernels::hopper {

constexpr int kBlockThreads = 3 * kWarpgroup;
constexpr int kConsumerWarps = 2 * kWarpgroup / kWarp;
constexpr float kLog2E = std::numbers::log2e_v<float>;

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

/// Which of a consumer warpgroup's 64 rows holds the thread's sums i with i % 4 < 2. The others are 8 rows below.
__device__ inline int upper_row() {
  return static_cast<int>(threadIdx.x % kWarpgroup / kWarp * 16 + threadIdx.x % kWarp / 4);
}

/// Sum i is in this column, and then kLaneColumns * (lane % 4) further.
__device__ constexpr int column_of(int i) { return i / 4 * 8 + i % 2; }
constexpr int kLaneColumns = 2;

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

__device__ inline float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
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

/// Rounds sums to 16 bits. A product's results are then laid out as the next one needs its left operand.
template <class T, int Count>
__device__ void round_to_pieces(Piece (&pieces)[Count / 8], const float (&sums)[Count]) {
#pragma unroll
  for (int i = 0; i < Count; i += 2) pieces[i / 8][i / 2 % 4] = Pack<T, 2>::rounded({{sums[i], sums[i + 1]}}).words[0];
}

/// Rows x Columns 16-bit values in shared memory, as boxes of Rows x 64.
template <int Rows, int Columns>
struct Tile {
  static constexpr uint32_t kBoxStride = Rows * kBox * 2;
  static constexpr uint32_t kBytes = Rows * Columns * 2;

  uint32_t address;

  __device__ Tile from_row(int row) const { return {address + row * kBox * 2}; }
  __device__ Tile from_column(int column) const { return {address + column / kBox * kBoxStride}; }

  /// Operands of a product that sums over 16 of the columns, or of the rows.
  __device__ uint64_t columns(int slice) const {
    return operand_descriptor<true>(address, 0) + (slice / 4 * kBoxStride + slice % 4 * 32) / 16;
  }
  __device__ uint64_t rows(int slice) const {
    return operand_descriptor<false>(address, 0, kBoxStride) + slice * kBox * 2;
  }

  __device__ void load(const CUtensorMap& map, int batch, int token, int head, Barrier done) const {
#pragma unroll
    for (int column = 0; column < Columns; column += kBox)
      copy_box(from_column(column).address, map, make_int4(column, head, token, batch), done);
  }

  /// A warpgroup writes 64 rows.
  __device__ void write(const Piece (&pieces)[Columns / 16]) const {
    const auto row = static_cast<int>(threadIdx.x % kWarpgroup / kWarp * 16);
#pragma unroll
    for (int i = 0; i < Columns / 16; ++i) write_piece(pieces[i], from_column(16 * i).address, row, 16 * i % kBox);
  }

  /// A warpgroup sends its 64 rows of sums to global memory, through this tile.
  template <class T>
  __device__ void store(const float (&sums)[Columns / 2], const CUtensorMap& map, int batch, int token,
                        int head) const {
    Piece pieces[Columns / 16];
    round_to_pieces<T>(pieces, sums);
    write(pieces);
    publish_to_copies(static_cast<int>(threadIdx.x / kWarpgroup) - 1);
    if (threadIdx.x % kWarpgroup != 0) return;
#pragma unroll
    for (int column = 0; column < Columns; column += kBox)
      store_box(map, make_int4(column, head, token, batch), from_column(column).address);
  }
};

/// Starts sums = a b^T, for 64 rows of a.
template <class T, int Count, int RowsOfA, int Size>
__device__ void start_dot_products(float (&sums)[Count], Tile<RowsOfA, Size> a, Tile<2 * Count, Size> b) {
  begin_products();
#pragma unroll
  for (int slice = 0; slice < Size / 16; ++slice)
    start_narrow_product<T, true, true>(sums, a.columns(slice), b.columns(slice), slice > 0);
  commit_products();
}

/// Starts sums += weights b.
template <class T, int Rows, int Size>
__device__ void start_weighted_sums(float (&sums)[Size / 2], const Piece (&weights)[Rows / 16], Tile<Rows, Size> b) {
  begin_products();
#pragma unroll
  for (int slice = 0; slice < Rows / 16; ++slice) start_narrow_product<T>(sums, weights[slice], b.rows(slice));
  commit_products();
}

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

extern __shared__ __align__(1024) uint8_t attention_memory[];  // The swizzle's period.

__device__ inline uint32_t shared_address(uint32_t offset) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(attention_memory)) + offset;
}

inline CUtensorMap heads_map(const HeadsView& x, uint32_t tokens_in_box) {
  const auto axis = [](int size, int64_t stride, uint32_t box) {
    return Axis{static_cast<uint64_t>(size), static_cast<uint64_t>(stride), box};
  };
  return tensor_map<4>(x.data, {axis(x.size, 1, kBox), axis(x.heads, x.head_stride, 1),
                                axis(x.length, x.token_stride, tokens_in_box), axis(x.batch, x.batch_stride, 1)});
}

/// Calls the template lambda `function` with the element type and the padded head size.
template <class Function>
void dispatch_heads(const AttentionArgs& a, const Function& function) {
  const auto with_size = [&]<class T>() {
    return padded_head_size(a) == kBox ? function.template operator()<T, kBox>()
                                       : function.template operator()<T, 2 * kBox>();
  };
  return a.dtype == Dtype::kFloat16 ? with_size.template operator()<__half>()
                                    : with_size.template operator()<__nv_bfloat16>();
}

template <class Params>
void launch_specialized(void (*kernel)(Params), int blocks, int shared_bytes, Stream stream, const Params& params) {
  check_cuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes));
  launch(kernel, {static_cast<unsigned>(blocks), kBlockThreads, static_cast<size_t>(shared_bytes)}, stream, params);
}

}  // namespace rhea::kernels::hopper
