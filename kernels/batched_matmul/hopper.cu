// A persistent product kernel for Hopper. A cluster of two blocks computes a 256 x 256 tile and shares its loads of b.
// In each block, one thread feeds a ring of shared-memory stages, and two warpgroups multiply 64 rows each.
//
// A finished tile waits in registers, and leaves box by box while the tensor cores work on the next, whose addend takes
// its place. Otherwise they would idle through every tile's stores, which a symmetric result doubles.
#include <algorithm>

#include "rhea/kernels/batched_matmul/launch.h"
#include "rhea/kernels/common/hopper.cuh"

namespace rhea::kernels {
namespace {

using namespace hopper;
using Args = BatchedMatmulArgs;

constexpr int kTile = 256;
constexpr int kBoxesAcross = kTile / kBox;
constexpr int kPiece = 16;
constexpr int kThreads = 3 * kWarpgroup;
constexpr int kStages = 4;

// Shared memory, from an address that is a multiple of the swizzle's period.
constexpr uint32_t kAlignment = 1024;
constexpr uint32_t kStageBytes = 6 * kBoxBytes;  // Two boxes of a, then four of b.
constexpr uint32_t kOutboxes = kStages * kStageBytes;
constexpr uint32_t kStageBarriers = kOutboxes + 4 * kBoxBytes;
constexpr uint32_t kOutboxBarriers = kStageBarriers + kStages * 16;
constexpr size_t kSharedBytes = kAlignment + kOutboxBarriers + 16;

struct Maps {
  CUtensorMap a, b, out, addend;
};

RHEA_HOST_DEVICE int tiles_along(int size) { return (size + kTile - 1) / kTile; }

RHEA_HOST_DEVICE int tiles_per_matrix(const Args& a) {
  return a.symmetric ? tiles_along(a.m) * (tiles_along(a.m) + 1) / 2 : tiles_along(a.m) * tiles_along(a.n);
}

struct Place {
  int matrix, row, column;
};

/// This block's half of a tile. Tiles run along the short side first, so that the large operand is read only once.
__device__ Place locate(const Args& a, int number) {
  const int index = number % tiles_per_matrix(a);
  const int side = tiles_along(min(a.m, a.n));
  int2 tile = a.m <= a.n ? int2{index % side, index / side} : int2{index / side, index % side};
  if (a.symmetric) {
    tile.x = static_cast<int>((__fsqrt_rn(static_cast<float>(8 * index + 1)) - 1) / 2);
    tile.y = index - tile.x * (tile.x + 1) / 2;
  }
  return {number / tiles_per_matrix(a), tile.x * kTile + static_cast<int>(blockIdx.x % 2) * (kTile / 2),
          tile.y * kTile};
}

/// One step along the ring of stages.
struct Stage {
  uint32_t base;
  uint32_t count = 0;

  __device__ uint32_t boxes() const { return base + count % kStages * kStageBytes; }
  __device__ uint32_t parity() const { return count / kStages % 2; }
  __device__ Barrier full() const { return {base + kStageBarriers + count % kStages * 16}; }
  __device__ Barrier empty() const { return {full().address + 8}; }

  /// Both blocks' copies write a stage, so each warpgroup tells both that it is done.
  __device__ void release_previous() const {
    if (threadIdx.x % kWarpgroup < 2) Stage{base, count - 1}.empty().arrive_in(threadIdx.x % kWarpgroup);
  }
};

__device__ void produce(const Args& a, const Maps& maps, Stage stage) {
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
        copy_box(stage.boxes() + i * kBoxBytes, maps.a, corner(a.a_is_k_major, at.row + i * kBox), stage.full());
        copy_box_to_both(stage.boxes() + (2 + box) * kBoxBytes, maps.b, corner(a.b_is_k_major, at.column + box * kBox),
                         stage.full());
      }
    }
  }
}

/// A warp's 16 rows of a box.
using Strip = Piece[kBox / kPiece];

/// A warpgroup's two boxes of shared memory, through which results leave and addends arrive.
struct Outbox {
  uint32_t base;
  int warpgroup;

  __device__ uint32_t box() const { return base + kOutboxes + warpgroup * 2 * kBoxBytes; }
  __device__ uint32_t mirror() const { return box() + kBoxBytes; }
  __device__ Barrier ready() const { return {base + kOutboxBarriers + warpgroup * 8}; }
  __device__ static int row() { return static_cast<int>(threadIdx.x % kWarpgroup / kWarp * kPiece); }
  __device__ static bool leads() { return threadIdx.x % kWarpgroup == 0; }

  __device__ static bool is_wanted(const Args& a, const Place& at) {
    return at.row < a.m && at.column < a.n && (!a.symmetric || at.column <= at.row);
  }
  __device__ static bool has_addend(const Args& a, const Place& at) { return a.addend != nullptr && is_wanted(a, at); }

  __device__ void send(const Args& a, const Maps& maps, const Place& at, const Strip& strip) const {
    const bool mirrored = is_wanted(a, at) && a.symmetric && at.column < at.row;
#pragma unroll
    for (int p = 0; p < kBox / kPiece; ++p) {
      write_piece(strip[p], box(), row(), p * kPiece);
      if (mirrored) write_mirrored_piece(strip[p], mirror(), row(), p * kPiece);
    }
    publish_to_copies(warpgroup);
    if (leads() && is_wanted(a, at)) store_box(maps.out, {at.column, at.row, at.matrix}, box());
    if (leads() && mirrored) store_box(maps.out, {at.row, at.column, at.matrix}, mirror());
  }

  __device__ void request_addend(const Args& a, const Maps& maps, const Place& at) const {
    if (leads()) {
      wait_for_stores();
      ready().expect(has_addend(a, at) ? kBoxBytes : 0);
      if (has_addend(a, at)) copy_box(box(), maps.addend, {at.column, at.row, at.matrix}, ready());
    }
    __syncwarp();
  }

  /// After this, both boxes are free again.
  __device__ void receive_addend(const Args& a, const Place& at, int parity, Strip& strip) const {
    ready().wait(parity);
#pragma unroll
    for (int p = 0; p < kBox / kPiece; ++p) {
      strip[p][0] = strip[p][1] = strip[p][2] = strip[p][3] = 0;
      if (has_addend(a, at)) read_piece(strip[p], box(), row(), p * kPiece);
    }
  }
};

template <class T, class Out>
__device__ void round_tile(const Args& a, const float (&sums)[128], Strip (&strips)[kBoxesAcross]) {
#pragma unroll
  for (int w = 0; w < 64; ++w) {
    uint32_t& word = strips[w / 16][w / 4 % 4][w % 4];
    const Pack<T, 2> addend{word};
    word = Pack<Out, 2>::rounded(
               {a.alpha * sums[2 * w] + a.beta * addend[0], a.alpha * sums[2 * w + 1] + a.beta * addend[1]})
               .words[0];
  }
}

/// Multiplies the stages numbered [first, last) of a tile, for its first N columns.
template <class T, int N, bool AIsKMajor, bool BIsKMajor>
__device__ void multiply(float (&sums)[128], Stage& stage, int warpgroup, int first, int last) {
#pragma unroll 1
  for (int step = first; step < last; ++step, ++stage.count) {
    stage.full().wait(stage.parity());
    begin_products();
#pragma unroll
    for (int slice = 0; slice < kBox / 16; ++slice) {
      start_product<T, N, AIsKMajor, BIsKMajor>(
          sums, operand_descriptor<AIsKMajor>(stage.boxes() + warpgroup * kBoxBytes, slice),
          operand_descriptor<BIsKMajor>(stage.boxes() + 2 * kBoxBytes, slice), step > 0 || slice > 0);
    }
    commit_products();
    wait_for_products<1>();
    if (step > 0) stage.release_previous();
  }
}

template <class T, bool AIsKMajor, bool BIsKMajor>
__device__ void consume(const Args& a, const Maps& maps, Stage stage) {
  constexpr int kStepsPerCopy = 4;  // Long enough for a box to leave, or to arrive.
  const Outbox outbox{stage.base, __shfl_sync(~0U, static_cast<int>(threadIdx.x / kWarpgroup), 0) - 1};
  const Place nowhere{0, a.m, a.n};
  float sums[128] = {};
  Strip strips[kBoxesAcross] = {};
  Place finished = nowhere;
  for (int tile = blockIdx.x / 2;; tile += gridDim.x / 2) {
    const bool only_sending = tile >= a.count * tiles_per_matrix(a);
    const int steps = only_sending ? 0 : (a.k + kBox - 1) / kBox;
    Place current = only_sending ? nowhere : locate(a, tile);
    current.row += outbox.warpgroup * kBox;

    // On the diagonal, narrower products save no time but they save power, which is what limits a long run.
    const auto run = [&]<int N>() {
      const auto advance = [&](int first, int last) {
        multiply<T, N, AIsKMajor, BIsKMajor>(sums, stage, outbox.warpgroup, first, min(last, steps));
      };
      advance(0, 1);
#pragma unroll
      for (int box = 0; box < kBoxesAcross; ++box) {
        const Place next{current.matrix, current.row, current.column + box * kBox};
        const int step = 1 + 2 * kStepsPerCopy * box;
        outbox.send(a, maps, {finished.matrix, finished.row, finished.column + box * kBox}, strips[box]);
        advance(step, step + kStepsPerCopy);
        outbox.request_addend(a, maps, next);
        advance(step + kStepsPerCopy, box + 1 < kBoxesAcross ? step + 2 * kStepsPerCopy : steps);
        outbox.receive_addend(a, next, box % 2, strips[box]);
      }
      wait_for_products<0>();
      settle(sums);
    };
    const int columns = a.symmetric ? current.row + kBox - current.column : kTile;
    if (columns == 64) {
      run.template operator()<64>();
    } else if (columns == 128) {
      run.template operator()<128>();
    } else if (columns == 192) {
      run.template operator()<192>();
    } else {
      run.template operator()<kTile>();
    }
    if (only_sending) return;

    stage.release_previous();
    if (a.out_dtype == Dtype::kBFloat16) {
      round_tile<T, __nv_bfloat16>(a, sums, strips);
    } else {
      round_tile<T, __half>(a, sums, strips);
    }
    finished = current;
  }
}

template <class T, bool AIsKMajor, bool BIsKMajor>
__global__ void __cluster_dims__(2, 1, 1) __launch_bounds__(kThreads, 1)
    matmul_kernel(const __grid_constant__ Maps maps, const __grid_constant__ Args a) {
  extern __shared__ uint8_t shared[];
  const auto base = static_cast<uint32_t>(round_up(__cvta_generic_to_shared(shared), kAlignment));
  if (threadIdx.x < kStages) {
    Stage{base, threadIdx.x}.full().init(1);
    Stage{base, threadIdx.x}.empty().init(4);
  }
  if (threadIdx.x < 2) Outbox{base, static_cast<int>(threadIdx.x)}.ready().init(1);
  sync_cluster();
  if (threadIdx.x < kWarpgroup) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    if (threadIdx.x == 0) produce(a, maps, {base});
    __syncwarp();
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    consume<T, AIsKMajor, BIsKMajor>(a, maps, {base});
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
  const auto operand = [&](const void* data, bool k_major, int other) {
    return k_major ? tensor_map(data, a.count, other, a.k) : tensor_map(data, a.count, a.k, other);
  };
  const Maps maps{operand(a.a, a.a_is_k_major, a.m), operand(a.b, a.b_is_k_major, a.n),
                  tensor_map(a.out, a.count, a.m, a.n),
                  tensor_map(a.addend != nullptr ? a.addend : a.out, a.count, a.m, a.n)};
  const unsigned clusters =
      std::min(device_attribute(cudaDevAttrMultiProcessorCount) / 2, a.count * tiles_per_matrix(a));
  launch(kernel, {2 * clusters, kThreads, kSharedBytes}, stream, maps, a);
}

}  // namespace rhea::kernels
