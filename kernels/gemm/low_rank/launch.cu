// Both gradients of a low-rank term in one pass over the wide gradient G. A warp keeps 64 columns and walks down the
// rows, 16 at a time, which go from memory straight into the tensor cores' registers.
//
// Those take 8 x 8 blocks, of which lane l holds the columns 2 (l % 4) and the next, in row l / 4. A sum may run over
// its columns in any order, so a lane reads 16 bytes at a time, and its j-th word counts as its part of block j.
#include "rhea/kernels/common/cuda.cuh"
#include "rhea/kernels/gemm/low_rank/launch.h"

namespace rhea::kernels {
namespace {

using Bf16 = __nv_bfloat16;
using Args = LowRankGradientArgs;

constexpr int kWarpColumns = 64, kStepRows = 16, kBlocks = kWarpColumns / 8;
constexpr int kWarps = kLowRankColumns / kWarpColumns, kThreads = kWarps * kWarp;

/// Which of a warp's columns is the c-th of block j.
__device__ int column_of(int j, int c) { return j / 4 * 32 + c / 2 * 8 + j % 4 * 2 + c % 2; }

__device__ uint32_t transposed(uint32_t block) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(block));
  return block;
}

/// sums (16 x 8) += a (16 x 16) @ b^T (8 x 16). The blocks of `a` are top left, bottom left, top right, bottom right.
__device__ void multiply_add(float (&sums)[4], const uint32_t (&a)[4], uint32_t b_left, uint32_t b_right) {
#if __CUDA_ARCH__ >= 800
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
      "{%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b_left), "r"(b_right));
#endif
}

/// A lane's part of 16 rows: [the upper or the lower eight][block].
template <int kEighths>
struct Step {
  uint32_t grad[2][kBlocks] = {}, left[2][kEighths] = {};

  __device__ Step(const Args& a, int first_row, int end, int first_column) {
    const int pair = lane_of_warp() % 4;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int64_t row = first_row + 8 * half + lane_of_warp() / 4;
      if (row >= end) continue;
#pragma unroll
      for (int j = 0; j < kBlocks; j += 4) {
        const int column = first_column + column_of(j, 2 * pair);
        if (column >= a.columns) continue;
        const auto pack = load(static_cast<const Bf16*>(a.grad) + row * a.grad_stride + column, Plenty());
#pragma unroll
        for (int w = 0; w < 4; ++w) grad[half][j + w] = pack.words[w];
      }
#pragma unroll
      for (int r = 0; r < kEighths; ++r)
        left[half][r] =
            load<2>(static_cast<const Bf16*>(a.left) + row * a.left_stride + 8 * r + 2 * pair, Plenty()).words[0];
    }
  }
};

template <int kRank>
__global__ void __launch_bounds__(kThreads, kRank > 16 ? 1 : 2) shares_kernel(Args a) {
  constexpr int kEighths = kRank / 8;
  __shared__ float2 of_warps[2][kWarps][kEighths][2][kWarp];
  const int lane = lane_of_warp(), warp = static_cast<int>(threadIdx.x / kWarp);
  const int first_column = static_cast<int>(blockIdx.x) * kLowRankColumns + warp * kWarpColumns;
  const int begin = static_cast<int>(blockIdx.y) * a.rows_per_block, end = min(begin + a.rows_per_block, a.rows);

  uint32_t right[kEighths][kBlocks] = {};  // Transposed.
#pragma unroll
  for (int i = 0; i < kEighths * kBlocks; ++i) {
    const int column = first_column + column_of(i % kBlocks, lane % 4 * 2);
    const uint16_t* from = static_cast<const uint16_t*>(a.right) + column * kRank + i / kBlocks * 8 + lane / 4;
    if (column < a.columns) right[i / kBlocks][i % kBlocks] = from[0] | uint32_t{from[kRank]} << 16;
  }

  float grad_right[kEighths][kBlocks / 2][4] = {};
  Step<kEighths> next(a, begin, end, first_column);
  for (int row = begin, turn = 0; row < end; row += kStepRows, turn ^= 1) {
    const Step<kEighths> now = next;
    next = {a, row + kStepRows, end, first_column};
    float grad_left[kEighths][4] = {};
    uint32_t left[2][kEighths];
#pragma unroll
    for (int i = 0; i < 2 * kEighths; ++i) left[i % 2][i / 2] = transposed(now.left[i % 2][i / 2]);
#pragma unroll
    for (int j = 0; j < kBlocks; j += 2) {
      const uint32_t piece[4]{now.grad[0][j], now.grad[1][j], now.grad[0][j + 1], now.grad[1][j + 1]};
      const uint32_t mirrored[4]{transposed(piece[0]), transposed(piece[2]), transposed(piece[1]),
                                 transposed(piece[3])};
#pragma unroll
      for (int r = 0; r < kEighths; ++r) {
        multiply_add(grad_left[r], piece, right[r][j], right[r][j + 1]);
        multiply_add(grad_right[r][j / 2], mirrored, left[0][r], left[1][r]);
      }
    }
#pragma unroll
    for (int i = 0; i < 2 * kEighths; ++i)
      of_warps[turn][warp][i / 2][i % 2][lane] = {grad_left[i / 2][i % 2 * 2], grad_left[i / 2][i % 2 * 2 + 1]};
    __syncthreads();
    const int own_row = row + warp % 2 * 8 + lane / 4;
    if (warp >= 2 * kEighths || own_row >= end) continue;
    float2 sum{};
#pragma unroll
    for (const auto& of_warp : of_warps[turn]) {
      const float2 term = of_warp[warp / 2][warp % 2][lane];
      sum = {sum.x + term.x, sum.y + term.y};
    }
    float* to = a.left_shares + (int64_t{blockIdx.x} * a.rows + own_row) * kRank + warp / 2 * 8 + lane % 4 * 2;
    *reinterpret_cast<float2*>(to) = sum;
  }

#pragma unroll
  for (int i = 0; i < kEighths * kBlocks; ++i) {
    const int j = i % kBlocks, column = first_column + column_of(j, lane / 4);
    const float* sums = &grad_right[i / kBlocks][j / 2][j % 2 * 2];
    float* to = a.right_shares + (int64_t{blockIdx.y} * a.columns + column) * kRank + i / kBlocks * 8 + lane % 4 * 2;
    if (column < a.columns) *reinterpret_cast<float2*>(to) = {sums[0], sums[1]};
  }
}

/// One thread for each two numbers of grad_left, and then of grad_right.
__global__ void sum_shares_kernel(Args a, dim3 blocks) {
  const int64_t lefts = int64_t{a.rows} * a.rank, rights = int64_t{a.columns} * a.rank;
  const bool is_left = 2 * global_thread() < lefts;
  const int64_t i = 2 * global_thread() - (is_left ? 0 : lefts);
  if (!is_left && i >= rights) return;
  const float* shares = (is_left ? a.left_shares : a.right_shares) + i;
  Floats<2> sum{};
#pragma unroll 8
  for (unsigned share = 0; share < (is_left ? blocks.x : blocks.y); ++share) {
    const auto terms = load<2>(shares + share * (is_left ? lefts : rights), Plenty());
    sum = {sum[0] + terms[0], sum[1] + terms[1]};
  }
  sum = {a.scale * sum[0], a.scale * sum[1]};
  if (!is_left) return store(a.grad_right + i, sum, Plenty());
  store(static_cast<Bf16*>(a.grad_left) + i / a.rank * a.grad_left_stride + i % a.rank, sum, Plenty());
}

}  // namespace

void launch_low_rank_gradients(const Args& a, Stream stream) {
  const dim3 blocks(ceil_div(a.columns, kLowRankColumns), ceil_div(a.rows, a.rows_per_block));
  const auto kernel = a.rank == 8 ? shares_kernel<8> : a.rank == 16 ? shares_kernel<16> : shares_kernel<32>;
  launch(kernel, {blocks, kThreads}, stream, a);
  launch(sum_shares_kernel, flat_grid((int64_t{a.rows} + a.columns) * a.rank / 2), stream, a, blocks);
}

}  // namespace rhea::kernels
