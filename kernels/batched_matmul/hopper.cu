// A persistent product kernel for Hopper. A cluster of two blocks computes a 256 x 256 tile and shares its loads of b.
// In each block, one thread feeds a ring of shared-memory stages, and two warpgroups multiply 64 rows each.
//
// A finished tile waits in registers, and is stored piece by piece while the tensor cores work on the next, whose
// addend takes its place. Otherwise they would idle through every tile's stores, which a symmetric result doubles.
#include <algorithm>

#include "rhea/kernels/batched_matmul/launch.h"
#include "rhea/kernels/common/hopper.cuh"

namespace rhea::kernels {
namespace {

using namespace hopper;
using Args = BatchedMatmulArgs;

constexpr int kTile = 256;
constexpr int kThreads = 3 * kWarpgroup;
constexpr int kStages = 4;
constexpr uint32_t kStageBytes = 6 * kBoxBytes;  // Two boxes of a, then four of b.
constexpr uint32_t kAlignment = 1024;            // The swizzle's period.
constexpr size_t kSharedBytes = kAlignment + kStages * (kStageBytes + 2 * sizeof(uint64_t));

RHEA_HOST_DEVICE int tiles_per_matrix(const Args& a) {
  const auto rows = static_cast<int>(ceil_div(a.m, kTile));
  return a.symmetric ? rows * (rows + 1) / 2 : rows * static_cast<int>(ceil_div(a.n, kTile));
}

constexpr int kPiece = 16;  // A warp stores 16 x 16 values at a time.
constexpr int kPieces = kTile / kPiece;

struct Place {
  int matrix, row, column;
};

/// This block's half of the tile.
__device__ Place locate(const Args& a, int number) {
  const int index = number % tiles_per_matrix(a);
  const auto rows = static_cast<int>(ceil_div(a.m, kTile));
  const int row =
      a.symmetric ? static_cast<int>((__fsqrt_rn(static_cast<float>(8 * index + 1)) - 1) / 2) : index % rows;
  const int column = a.symmetric ? index - row * (row + 1) / 2 : index / rows;
  return {number / tiles_per_matrix(a), row * kTile + static_cast<int>(blockIdx.x % 2) * (kTile / 2), column * kTile};
}

/// One step along the ring of stages.
struct Stage {
  uint32_t base;
  uint32_t count = 0;

  __device__ uint32_t boxes() const { return base + count % kStages * kStageBytes; }
  __device__ uint32_t parity() const { return count / kStages % 2; }
  __device__ Barrier full() const { return {base + kStages * kStageBytes + count % kStages * 16}; }
  __device__ Barrier empty() const { return {full().address + 8}; }

  /// Both blocks' copies write this stage, so each warpgroup tells both that it is done.
  __device__ void release_previous() const {
    if (threadIdx.x % kWarpgroup < 2) Stage{base, count - 1}.empty().arrive_in(threadIdx.x % kWarpgroup);
  }
};

__device__ void produce(const Args& a, const CUtensorMap& map_a, const CUtensorMap& map_b, Stage stage) {
  const auto first_box = static_cast<int>(blockIdx.x % 2) * 2;
  for (int tile = blockIdx.x / 2; tile < a.count * tiles_per_matrix(a); tile += gridDim.x / 2) {
    const Place at = locate(a, tile);
#pragma unroll 1
    for (int k = 0; k < a.k; k += kBox, ++stage.count) {
      const auto corner = [&](bool k_major, int other) {
        return k_major ? int3{k, other, at.matrix} : int3{other, k, at.matrix};
      };
      stage.empty().wait(stage.parity() ^ 1);
      stage.full().expect(kStageBytes);
      for (int i = 0; i < 2; ++i) {
        const int box = first_box + i;
        copy_box(stage.boxes() + i * kBoxBytes, map_a, corner(a.a_is_k_major, at.row + i * kBox), stage.full());
        copy_box_to_both(stage.boxes() + (2 + box) * kBoxBytes, map_b, corner(a.b_is_k_major, at.column + box * kBox),
                         stage.full());
      }
    }
  }
}

/// A lane's pairs of values in the four 8 x 8 blocks of a piece: top left, bottom left, top right, bottom right.
using Piece = uint32_t[4];

__device__ int64_t offset_of(const Args& a, int matrix, int row, int column) {
  return (int64_t{matrix} * a.m + row) * a.n + column;
}

__device__ void write_piece(const Args& a, const Place& at, const Piece& piece) {
  const int lane = threadIdx.x % kWarp;
  const bool odd = lane % 2 == 1;
  const int column = at.column + lane % 4 / 2 * 4 + (odd ? 8 : 0);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    // Neighbours trade a pair, so that each row is written as one whole 32-byte sector.
    const uint32_t traded = __shfl_xor_sync(~0U, odd ? piece[half] : piece[2 + half], 1);
    const int row = at.row + 8 * half + lane / 4;
    auto* target = reinterpret_cast<uint2*>(static_cast<uint16_t*>(a.out) + offset_of(a, at.matrix, row, column));
    if (row < a.m && column < a.n) *target = odd ? uint2{traded, piece[2 + half]} : uint2{piece[half], traded};
  }
}

__device__ void store_piece(const Args& a, const Place& at, const Piece& piece) {
  if (a.symmetric && at.column > at.row) return;
  write_piece(a, at, piece);
  if (!a.symmetric || at.column == at.row) return;
  const Piece mirrored{transpose_block(piece[0]), transpose_block(piece[2]), transpose_block(piece[1]),
                       transpose_block(piece[3])};
  write_piece(a, {at.matrix, at.column, at.row}, mirrored);
}

__device__ void load_addend(const Args& a, const Place& at, Piece& piece) {
  const int lane = threadIdx.x % kWarp;
#pragma unroll
  for (int block = 0; block < 4; ++block) {
    const int row = at.row + block % 2 * 8 + lane / 4;
    const int column = at.column + block / 2 * 8 + lane % 4 * 2;
    const uint16_t* source = static_cast<const uint16_t*>(a.addend) + offset_of(a, at.matrix, row, column);
    piece[block] =
        a.addend != nullptr && row < a.m && column < a.n ? __ldg(reinterpret_cast<const uint32_t*>(source)) : 0;
  }
}

/// Stores piece `number` of the finished tile, and loads that of the current tile's addend. Registers cannot be indexed
/// at run time, so the pieces form a queue.
__device__ void swap_piece(const Args& a, int number, const Place& finished, const Place& current,
                           Piece (&pieces)[kPieces]) {
  store_piece(a, {finished.matrix, finished.row, finished.column + number * kPiece}, pieces[0]);
#pragma unroll
  for (int w = 0; w < 4 * (kPieces - 1); ++w) pieces[w / 4][w % 4] = pieces[w / 4 + 1][w % 4];
  load_addend(a, {current.matrix, current.row, current.column + number * kPiece}, pieces[kPieces - 1]);
}

template <class T, class Out>
__device__ void round_tile(const Args& a, const float (&sums)[128], Piece (&pieces)[kPieces]) {
#pragma unroll
  for (int w = 0; w < 4 * kPieces; ++w) {
    uint32_t& word = pieces[w / 4][w % 4];
    const Pack<T, 2> addend{word};
    word = Pack<Out, 2>::rounded(
               {a.alpha * sums[2 * w] + a.beta * addend[0], a.alpha * sums[2 * w + 1] + a.beta * addend[1]})
               .words[0];
  }
}

template <class T, bool AIsKMajor, bool BIsKMajor>
__device__ void consume(const Args& a, Stage stage) {
  const int warp = __shfl_sync(~0U, threadIdx.x / kWarp, 0) - kWarpgroup / kWarp;
  const auto steps = static_cast<int>(ceil_div(a.k, kBox));
  const Place nowhere{0, a.m, a.n};
  float sums[128] = {};
  Piece pieces[kPieces] = {};
  Place finished = nowhere;
  for (int tile = blockIdx.x / 2; tile < a.count * tiles_per_matrix(a); tile += gridDim.x / 2) {
    Place current = locate(a, tile);
    current.row += warp * kPiece;
    const auto multiply = [&](int step) {
      stage.full().wait(stage.parity());
      begin_products();
#pragma unroll
      for (int slice = 0; slice < kBox / 16; ++slice) {
        start_product<T, AIsKMajor, BIsKMajor>(
            sums, operand_descriptor<AIsKMajor>(stage.boxes() + warp / 4 * kBoxBytes, slice),
            operand_descriptor<BIsKMajor>(stage.boxes() + 2 * kBoxBytes, slice), step > 0 || slice > 0);
      }
      commit_products();
      wait_for_products<1>();
      if (step > 0) stage.release_previous();
      ++stage.count;
    };
#pragma unroll 1
    for (int step = 0; step < kPieces; ++step) {
      if (step < steps) multiply(step);
      swap_piece(a, step, finished, current, pieces);
    }
#pragma unroll 1
    for (int step = kPieces; step < steps; ++step) multiply(step);
    wait_for_products<0>();
    stage.release_previous();
    settle(sums);
    if (a.out_dtype == Dtype::kBFloat16) {
      round_tile<T, __nv_bfloat16>(a, sums, pieces);
    } else {
      round_tile<T, __half>(a, sums, pieces);
    }
    finished = current;
  }
#pragma unroll 1
  for (int rest = 0; rest < kPieces; ++rest) swap_piece(a, rest, finished, nowhere, pieces);
}

template <class T, bool AIsKMajor, bool BIsKMajor>
__global__ void __cluster_dims__(2, 1, 1) __launch_bounds__(kThreads, 1)
    matmul_kernel(const __grid_constant__ CUtensorMap map_a, const __grid_constant__ CUtensorMap map_b,
                  const __grid_constant__ Args a) {
  extern __shared__ uint8_t shared[];
  const auto base = static_cast<uint32_t>(round_up(__cvta_generic_to_shared(shared), kAlignment));
  if (threadIdx.x < kStages) {
    Stage{base, threadIdx.x}.full().init(1);
    Stage{base, threadIdx.x}.empty().init(4);
  }
  sync_cluster();
  if (threadIdx.x < kWarpgroup) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    if (threadIdx.x == 0) produce(a, map_a, map_b, {base});
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    consume<T, AIsKMajor, BIsKMajor>(a, {base});
  }
  sync_cluster();  // A block's shared memory must outlive its partner's signals to it.
}

template <class T>
auto kernel_for(const Args& a) {
  if (a.a_is_k_major) return a.b_is_k_major ? matmul_kernel<T, true, true> : matmul_kernel<T, true, false>;
  return a.b_is_k_major ? matmul_kernel<T, false, true> : matmul_kernel<T, false, false>;
}

}  // namespace

void launch_batched_matmul(const Args& a, Stream stream) {
  const auto kernel = a.dtype == Dtype::kFloat16 ? kernel_for<__half>(a) : kernel_for<__nv_bfloat16>(a);
  check_cuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kSharedBytes));
  const auto map = [&](const void* data, bool k_major, int other) {
    return k_major ? tensor_map(data, a.count, other, a.k) : tensor_map(data, a.count, a.k, other);
  };
  const unsigned clusters =
      std::min(device_attribute(cudaDevAttrMultiProcessorCount) / 2, a.count * tiles_per_matrix(a));
  launch(kernel, {2 * clusters, kThreads, kSharedBytes}, stream, map(a.a, a.a_is_k_major, a.m),
         map(a.b, a.b_is_k_major, a.n), a);
}

}  // namespace rhea::kernels
