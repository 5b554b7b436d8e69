// The frame of a persistent product kernel for Hopper. A cluster of two blocks computes a 256 x 256 tile and shares its
// loads of b. In each block, one thread feeds a ring of shared-memory stages, and two warpgroups multiply 64 rows each.
//
// A finished tile waits in registers, and leaves box by box while the tensor cores work on the next. Otherwise they
// would idle through every tile's epilogue.
#pragma once

#include <algorithm>

#include "rhea/kernels/common/hopper.cuh"

namespace rhea::kernels::hopper {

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
constexpr uint32_t kTileSlots = kOutboxBarriers + 16;
constexpr int kTileSlotCount = 8;  // The feeding thread is never more than kStages + 1 tiles ahead of any other.
constexpr uint32_t kStageNotes = kTileSlots + kTileSlotCount * 8;
constexpr size_t kSharedBytes = kAlignment + kStageNotes + kStages * 16;

RHEA_HOST_DEVICE inline int tiles_along(int size, int tile = kTile) { return (size + tile - 1) / tile; }

/// Which half of a tile's rows is this block's.
__device__ inline int half_of_tile() { return static_cast<int>(blockIdx.x % 2); }

/// Deals the tiles out to the clusters. With a counter, which starts at 0, a cluster takes the next tile whenever it is
/// free. Then a cluster that starts late, because a collective holds its multiprocessors, delays nothing. Without one,
/// the clusters take turns.
struct TileQueue {
  uint32_t base;
  int* counter;

  /// The cluster's n-th tile, for the feeding threads. The first block's asks the counter, and tells both blocks.
  __device__ int claim(int n) const {
    if (counter != nullptr && half_of_tile() == 0) {
      const int tile = atomicAdd(counter, 1);
      for (uint32_t block = 0; block < 2; ++block) {
        asm volatile(
            "{ .reg .b32 remote;\n .reg .b64 entry;\n mapa.shared::cluster.u32 remote, %0, %1;\n"
            "mov.b64 entry, {%2, %3};\n st.relaxed.cluster.shared::cluster.b64 [remote], entry; }" ::"r"(slot(n)),
            "r"(block), "r"(tile), "r"(n + 1)
            : "memory");
      }
    }
    return read(n);
  }

  /// The same for a whole warp that multiplies.
  __device__ int await(int n) const { return __shfl_sync(~0U, read(n), 0); }

  __device__ void clear(int n) const { asm volatile("st.shared.b64 [%0], 0;" ::"r"(slot(n)) : "memory"); }

 private:
  /// It holds the tile and n + 1 in one word, so a reader that finds the right number has the tile too.
  __device__ uint32_t slot(int n) const { return base + kTileSlots + n % kTileSlotCount * 8; }

  __device__ int read(int n) const {
    if (counter == nullptr) return static_cast<int>(blockIdx.x / 2 + n * (gridDim.x / 2));
    int tile = 0;
    asm volatile(
        "{ .reg .pred stale;\n .reg .b64 entry;\n .reg .b32 number;\n"
        "again: ld.relaxed.cluster.shared::cta.b64 entry, [%1];\n mov.b64 {%0, number}, entry;\n"
        "setp.ne.u32 stale, number, %2;\n @stale bra again; }"
        : "=&r"(tile)
        : "r"(slot(n)), "r"(n + 1)
        : "memory");
    return tile;
  }
};

/// One step along the ring of stages.
struct Stage {
  uint32_t base;
  uint32_t count = 0;

  __device__ uint32_t boxes() const { return base + count % kStages * kStageBytes; }
  __device__ uint32_t parity() const { return count / kStages % 2; }
  __device__ Barrier full() const { return {base + kStageBarriers + count % kStages * 16}; }
  __device__ Barrier empty() const { return {full().address + 8}; }

  /// 16 bytes in which the feeding thread can tell the others what the stage holds.
  __device__ uint32_t note() const { return base + kStageNotes + count % kStages * 16; }

  /// Both blocks' copies write a stage, so each warpgroup tells both that it is done.
  __device__ void release_previous() const {
    if (threadIdx.x % kWarpgroup < 2) Stage{base, count - 1}.empty().arrive_in(threadIdx.x % kWarpgroup);
  }
};

/// Feeds the ring with one tile's k values. a_at(i, k) and b_at(i, k) give the corner of the tile's i-th box.
template <class A, class B>
__device__ void feed_tile(Stage& stage, int depth, const CUtensorMap& a, const A& a_at, const CUtensorMap& b,
                          const B& b_at) {
#pragma unroll 1
  for (int k = 0; k < depth; k += kBox, ++stage.count) {
    stage.empty().wait(stage.parity() ^ 1);
    stage.full().expect(kStageBytes);
    for (int i = 0; i < 2; ++i) {
      const int box = 2 * half_of_tile() + i;
      copy_box(stage.boxes() + i * kBoxBytes, a, a_at(i, k), stage.full());
      copy_box_to_both(stage.boxes() + (2 + box) * kBoxBytes, b, b_at(box, k), stage.full());
    }
  }
}

/// Multiplies the stages numbered [first, last) of a tile, for its first N columns. Unlike a tensor copy, copy_pack()
/// needs a fence before a product reads what it wrote.
template <class T, int N, bool AIsKMajor, bool BIsKMajor, bool ReadsPacks = false>
__device__ void multiply(float (&sums)[128], Stage& stage, int warpgroup, int first, int last) {
#pragma unroll 1
  for (int step = first; step < last; ++step, ++stage.count) {
    stage.full().wait(stage.parity());
    if constexpr (ReadsPacks) publish_writes();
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

/// A warp's 16 rows of a box.
using Strip = Piece[kBox / kPiece];

/// A warpgroup's two boxes of shared memory, through which results leave and an epilogue's inputs arrive.
struct Outboxes {
  uint32_t base;
  int warpgroup;

  __device__ uint32_t box(int i) const { return base + kOutboxes + (2 * warpgroup + i) * kBoxBytes; }
  __device__ Barrier ready() const { return {base + kOutboxBarriers + warpgroup * 8}; }
  __device__ static int row() { return static_cast<int>(threadIdx.x % kWarpgroup / kWarp * kPiece); }
  __device__ static bool leads() { return threadIdx.x % kWarpgroup == 0; }
};

/// A kernel's whole body: `Feeders` threads run produce(stage), and two warpgroups run consume(stage, outboxes).
/// The first feeder arrives at each stage's barrier. If all of a warpgroup feed, the copies of each arrive there too.
template <int Feeders = 1, class Produce, class Consume>
__device__ void run_pipeline(const Produce& produce, const Consume& consume) {
  extern __shared__ uint8_t shared[];
  const auto base = static_cast<uint32_t>(round_up(__cvta_generic_to_shared(shared), kAlignment));
  if (threadIdx.x < kStages) {
    Stage{base, threadIdx.x}.full().init(Feeders == kWarpgroup ? 1 + kWarpgroup : 1);
    Stage{base, threadIdx.x}.empty().init(4);
  }
  if (threadIdx.x < 2) Outboxes{base, static_cast<int>(threadIdx.x)}.ready().init(1);
  if (threadIdx.x < kTileSlotCount) TileQueue{base}.clear(static_cast<int>(threadIdx.x));
  sync_cluster();
  if (threadIdx.x < kWarpgroup) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    if (threadIdx.x < Feeders) produce(Stage{base});
    __syncwarp();
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    consume(Stage{base}, Outboxes{base, __shfl_sync(~0U, static_cast<int>(threadIdx.x / kWarpgroup), 0) - 1});
    if (Outboxes::leads()) wait_for_stores<0>();
  }
  sync_cluster();  // A block's shared memory must outlive its partner's signals to it.
}

template <class... Params>
void launch_pipeline(void (*kernel)(Params...), int tiles, Stream stream, const std::type_identity_t<Params>&... args) {
  check_cuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kSharedBytes));
  const unsigned clusters = std::min(device_attribute(cudaDevAttrMultiProcessorCount) / 2, tiles);
  launch(kernel, {2 * clusters, kThreads, kSharedBytes}, stream, args...);
}

}  // namespace rhea::kernels::hopper
