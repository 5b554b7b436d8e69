// A block of one warpgroup turns a chunk's q, k, g and beta into a DeltaChunk.
#pragma once

#include "rhea/kernels/delta_rule/parts.cuh"

namespace rhea::kernels::delta {

/// A's transpose in fp32. The longer rows keep a warp's writes on different banks.
using Overlaps = float[kDeltaChunk][kDeltaChunk + 8];

/// Shared memory. The overlaps take the place of q and k.
struct SolveMemory {
  static constexpr uint32_t kResult = 2 * KeyTile::kBytes, kBarrier = kResult + sizeof(DeltaChunk);
  static constexpr uint32_t kBytes = kBarrier + 8;

  KeyTile q{shared_address(0)}, k{shared_address(KeyTile::kBytes)};
  Square scores{shared_address(kResult)}, solution{shared_address(kResult + Square::kBytes)};
  DeltaRows& rows = shared_at<DeltaChunk>(scores.address).rows;
  Overlaps& overlaps = shared_at<Overlaps>(q.address);
  Barrier loaded{shared_address(kBarrier)};
};

/// One warp reads g and beta, two tokens to a lane.
__device__ inline void read_gates(const DeltaRuleArgs& a, Chunk chunk, DeltaRows& rows) {
  constexpr float kSmallestBeta = 1e-10F;  // beta's gradient is later divided by its square.
  const int first = 2 * lane_of_warp();
  const int token = chunk.number * kDeltaChunk + first;
  float g[2], beta[2];
  int starts[2];
#pragma unroll
  for (int i = 0; i < 2; ++i) {  // All loads start before any is used.
    const int64_t place = int64_t{chunk.batch} * a.v.length + min(token + i, a.v.length - 1);
    g[i] = a.g[place * a.v.heads + chunk.head];
    beta[i] = a.beta[place * a.v.heads + chunk.head];
    starts[i] = a.starts != nullptr ? a.starts[place] : a.first_state != nullptr ? -1 : 0;
  }
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    g[i] = g[i] * kLog2E < kErased || starts[i] == token + i ? kErased : g[i] * kLog2E;
    if (token + i >= a.v.length) g[i] = beta[i] = 0;
    rows.beta[first + i] = fabsf(beta[i]) < kSmallestBeta ? kSmallestBeta : beta[i];
  }
  const float before = sum_before(g[0] + g[1]);
  rows.log_decay[first] = before + g[0];
  rows.log_decay[first + 1] = before + g[0] + g[1];
}

/// Each thread takes a row of q or of k.
__device__ inline void find_norms(const DeltaRuleArgs& a, const SolveMemory& memory) {
  const auto row = static_cast<int>(threadIdx.x % kDeltaChunk);
  const bool is_key = threadIdx.x >= kDeltaChunk;
  const KeyTile x = is_key ? memory.k : memory.q;
  float squares = 1e-6F;
#pragma unroll
  for (int column = 0; column < kDeltaKeys; column += kPack)
    squares += dot(x.address_of(row, column), x.address_of(row, column));
  (is_key ? memory.rows.k_factor : memory.rows.q_factor)[row] =
      (a.normalizes ? rsqrtf(squares) : 1) * (is_key ? 1 : a.scale);
}

/// From the dot products: P below the diagonal, and A's transpose above it. So each entry needs one power of 2.
template <class Ops>
__device__ void apply_decay(float (&qk)[kSquareSums], float (&kk)[kSquareSums], const SolveMemory& memory) {
  const DeltaRows& rows = memory.rows;
#pragma unroll
  for (int i = 0; i < kSquareSums; ++i) {
    const int row = row_of_sum(i);
    const bool is_below = column_of_sum(i) <= row;
    const float gap = rows.log_decay[row] - at_column(rows.log_decay, i);
    const float factor = fast_exp2(is_below ? gap : -gap) * at_column(rows.k_factor, i);
    qk[i] = is_below ? qk[i] * rows.q_factor[row] * factor : 0;
    kk[i] = is_below ? 0 : kk[i] * rows.k_factor[row] * factor * at_column(rows.beta, i);
  }
#pragma unroll
  for (int i = 0; i < kSquareSums; i += 2)
    *reinterpret_cast<float2*>(&memory.overlaps[row_of_sum(i)][column_of_sum(i)]) = {kk[i], kk[i + 1]};
  Piece scores[kSquareSums / 8];
  round_to_pieces<Bf16>(scores, qk);
  Ops::write(memory.scores, scores);
}

/// Finds T by forward substitution, in fp32. Four lanes share two columns, and each holds four rows of every 16.
///
/// A row is rounded to bf16 before the later ones use it, so that they make up for its error. Where keys repeat, what
/// counts are sums along T's columns, and those then do not add up 64 roundings.
__device__ inline void substitute(const SolveMemory& memory) {
  // The first columns take longest. Blocks give them to different warps, which have different schedulers.
  const auto first_block = static_cast<int>((threadIdx.x / kWarp + blockIdx.x + blockIdx.x / 128) % 4);
  const int column = 16 * first_block + lane_of_warp() / 4 * 2, own_rows = 4 * (lane_of_warp() % 4);
  float2 t[4][4];
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    const int row = i / 4 * 16 + own_rows + i % 4;
    t[i / 4][i % 4] = {row == column ? memory.rows.beta[column] : 0,
                       row == column + 1 ? memory.rows.beta[column + 1] : 0};
  }
  const auto rounded = [](float2 x) { return Pack<Bf16, 2>::rounded({{x.x, x.y}}).words[0]; };
#pragma unroll
  for (int block = 0; block < 4; ++block) {
    if (block < first_block) continue;
#pragma unroll
    for (int j = 0; j < 16; ++j) {
      const Pack<Bf16, 2> row{__shfl_sync(~0U, rounded(t[block][j % 4]), j / 4, 4)};
#pragma unroll
      for (int later = block; later < 4; ++later) {
        const auto a =
            *reinterpret_cast<const Pack<float, 4>*>(&memory.overlaps[16 * block + j][16 * later + own_rows]);
#pragma unroll
        for (int n = 0; n < 4; ++n) t[later][n] = {t[later][n].x - a[n] * row[0], t[later][n].y - a[n] * row[1]};
      }
    }
  }
#pragma unroll
  for (int i = 0; i < 16; ++i)
    shared_at<uint32_t>(memory.solution.address_of(i / 4 * 16 + own_rows + i % 4, column)) = rounded(t[i / 4][i % 4]);
}

__device__ inline void weigh_row(DeltaRows& rows, int row) {
  const float a = fast_exp2(rows.log_decay[row]);
  rows.q_read[row] = a * rows.q_factor[row];
  rows.k_read[row] = a * rows.k_factor[row];
  rows.k_write[row] = fast_exp2(rows.log_decay[kDeltaChunk - 1] - rows.log_decay[row]) * rows.k_factor[row];
}

template <class Ops>
__global__ void __launch_bounds__(kWarpgroup, 4) solve_kernel(const __grid_constant__ Params<Ops> p) {
  const DeltaRuleArgs& a = p.args.forward;
  const auto block = static_cast<int>(blockIdx.x);
  const Chunk chunk{block / a.v.heads / a.chunks, block / a.v.heads % a.chunks, block % a.v.heads};
  const SolveMemory memory;
  if (threadIdx.x == 0) Ops::init(memory.loaded);
  __syncthreads();
  Ops::load(memory.q, p.q, chunk.keys(a), memory.loaded);
  Ops::load(memory.k, p.k, chunk.keys(a), memory.loaded);
  Ops::end_loads(memory.loaded);
  if (threadIdx.x / kWarp == 1) read_gates(a, chunk, memory.rows);

  float qk[kSquareSums], kk[kSquareSums];
  Ops::wait(memory.loaded, 0);
  Ops::template start_matmul<Bf16>(qk, memory.q, memory.k.t(), /*accumulate=*/false);
  Ops::template start_matmul<Bf16>(kk, memory.k, memory.k.t(), /*accumulate=*/false);
  find_norms(a, memory);
  Ops::finish_matmuls(qk, kk);
  __syncthreads();
  apply_decay<Ops>(qk, kk, memory);
  __syncthreads();

  if (threadIdx.x < kDeltaChunk) weigh_row(memory.rows, static_cast<int>(threadIdx.x));
  substitute(memory);
  Ops::publish();
  __syncthreads();
  Ops::store(a.solved + block, memory.scores.address, sizeof(DeltaChunk));
  Ops::finish_stores();
}

}  // namespace rhea::kernels::delta
