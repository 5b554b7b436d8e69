// Hopper's asynchronous barriers, tensor copies (TMA) and warpgroup products (wgmma), as the PTX manual defines them.
// Shared memory is addressed by 32-bit offsets. The device code needs sm_90a.
#pragma once

#include <cuda.h>

#include <array>

#include "rhea/kernels/common/cuda.cuh"

namespace rhea::kernels::hopper {

constexpr int kWarpgroup = 128;

/// A tensor copy moves a box of 64 x 64 16-bit elements, whose 128-byte rows it swizzles.
constexpr int kBox = 64;
constexpr uint32_t kBoxBytes = kBox * kBox * 2;

/// As an operand, FP8 is copied as pairs, so as a 16-bit matrix of half the depth. Both operands must be K-major.
struct E4m3 {};

struct Axis {
  uint64_t size, stride;  // In elements.
  uint32_t box;
};

/// Describes a 16-bit or an fp32 tensor, from its innermost axis outwards. A box reads zeros where it sticks out.
/// Its rows have 128 or 64 bytes, and are swizzled by that many.
template <size_t Rank>
CUtensorMap tensor_map(const void* data, const std::array<Axis, Rank>& axes, bool is_fp32 = false) {
  static const auto encode = [] {  // Looked up, not linked, so that the program starts without a driver.
    void* function = nullptr;
#if CUDART_VERSION >= 12050
    check_cuda(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault));
#else
    check_cuda(cudaGetDriverEntryPoint("cuTensorMapEncodeTiled", &function, cudaEnableDefault));
#endif
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
  }();
  cuuint64_t sizes[Rank];
  cuuint64_t byte_strides[Rank];
  cuuint32_t box[Rank];
  cuuint32_t element_steps[Rank];
  for (size_t i = 0; i < Rank; ++i) {
    sizes[i] = axes[i].size;
    byte_strides[i] = (is_fp32 ? 4 : 2) * axes[i].stride;
    box[i] = axes[i].box;
    element_steps[i] = 1;
  }
  const bool is_narrow = (is_fp32 ? 4 : 2) * box[0] == 64;
  CUtensorMap map;
  const CUresult status =
      encode(&map, is_fp32 ? CU_TENSOR_MAP_DATA_TYPE_FLOAT32 : CU_TENSOR_MAP_DATA_TYPE_UINT16, Rank,
             const_cast<void*>(data), sizes, byte_strides + 1, box, element_steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
             is_narrow ? CU_TENSOR_MAP_SWIZZLE_64B : CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
             CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) throw std::runtime_error("cuTensorMapEncodeTiled failed with " + std::to_string(status));
  return map;
}

/// For [count, outer, inner], with `gap` elements after each row.
inline CUtensorMap tensor_map(const void* data, uint64_t count, uint64_t outer, uint64_t inner, uint64_t gap = 0) {
  return tensor_map<3>(data, {{{inner, 1, kBox}, {outer, inner + gap, kBox}, {count, (inner + gap) * outer, 1}}});
}

__device__ inline void sync_cluster() { asm volatile("barrier.cluster.arrive;\n barrier.cluster.wait;" ::: "memory"); }

struct Barrier {
  uint32_t address;

  __device__ void init(int arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;\n fence.mbarrier_init.release.cluster;" ::"r"(address),
                 "r"(arrivals)
                 : "memory");
  }

  __device__ void arrive() const { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address) : "memory"); }

  /// Arrives once this thread's copy_pack() calls so far have landed.
  __device__ void arrive_after_packs() const {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address) : "memory");
  }

  /// Arrives, and holds the phase open until copies have delivered this many bytes.
  __device__ void expect(uint32_t bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes) : "memory");
  }

  /// The same without arriving.
  __device__ void expect_more(uint32_t bytes) const {
    asm volatile("mbarrier.expect_tx.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(bytes) : "memory");
  }

  /// Arrives at this barrier's counterpart in one block of the cluster.
  __device__ void arrive_in(uint32_t block) const {
    asm volatile(
        "{ .reg .b32 remote;\n mapa.shared::cluster.u32 remote, %0, %1;\n"
        "mbarrier.arrive.shared::cluster.b64 _, [remote]; }" ::"r"(address),
        "r"(block)
        : "memory");
  }

  /// Returns once the phase of this parity is complete.
  __device__ void wait(uint32_t parity) const {
    asm volatile(
        "{ .reg .pred done;\n again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "@!done bra again; }" ::"r"(address),
        "r"(parity)
        : "memory");
  }
};

__device__ inline void copy_box(uint32_t to, const CUtensorMap& map, int3 at, Barrier done) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes "
      "[%0], [%1, {%2, %3, %4}], [%5];" ::"r"(to),
      "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(done.address)
      : "memory");
}

__device__ inline void copy_box(uint32_t to, const CUtensorMap& map, int4 at, Barrier done) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes "
      "[%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(to),
      "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(done.address)
      : "memory");
}

/// The addresses and the count are multiples of 16.
__device__ inline void copy_bytes(uint32_t to, const void* from, uint32_t bytes, Barrier done) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(to),
               "l"(from), "r"(bytes), "r"(done.address)
               : "memory");
}

/// Starts a copy of 16 aligned bytes, or of zeros if they are not present.
__device__ inline void copy_pack(uint32_t to, const void* from, bool is_present) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(is_present ? 16 : 0)
               : "memory");
}

__device__ inline void prefetch(const void* address) { asm volatile("prefetch.global.L1 [%0];" ::"l"(address)); }

/// Brings a box as far as the L2 cache.
__device__ inline void prefetch_box(const CUtensorMap& map, int3 at) {
  asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];" ::"l"(&map), "r"(at.x), "r"(at.y),
               "r"(at.z)
               : "memory");
}

/// One read fills the same place, and signals the same barrier, in both blocks of a cluster.
__device__ inline void copy_box_to_both(uint32_t to, const CUtensorMap& map, int3 at, Barrier done) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster "
      "[%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(to),
      "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(done.address), "h"(uint16_t{0b11})
      : "memory");
}

/// Points a product at the 16 values of k numbered `slice` in a row of boxes.
template <bool KMajor>
__device__ uint64_t operand_descriptor(uint32_t boxes, int slice, uint32_t box_bytes = kBoxBytes) {
  constexpr uint32_t kRowBytes = 2 * kBox;
  constexpr uint64_t kSwizzle128 = uint64_t{1} << 62;
  const uint32_t start = boxes + slice * 16 * (KMajor ? 2 : kRowBytes);
  const uint64_t box_stride = KMajor ? 16 : box_bytes;  // Unused when K-major: the boxes' rows simply follow on.
  const uint64_t eight_row_stride = uint64_t{8} * kRowBytes;
  return ((start & 0x3ffff) >> 4) | (box_stride >> 4 << 16) | (eight_row_stride >> 4 << 32) | kSwizzle128;
}

// clang-format off
#define RHEA_SUMS_64 \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, " \
  "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define RHEA_SUMS_128 RHEA_SUMS_64 ", " \
  "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, " \
  "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define RHEA_SUMS_192 RHEA_SUMS_128 ", " \
  "%64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, " \
  "%80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define RHEA_SUMS_256 RHEA_SUMS_192 ", " \
  "%96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111, " \
  "%112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define RHEA_FOUR(i) "+f"(d[i]), "+f"(d[(i) + 1]), "+f"(d[(i) + 2]), "+f"(d[(i) + 3])
#define RHEA_SIXTEEN(i) RHEA_FOUR(i), RHEA_FOUR((i) + 4), RHEA_FOUR((i) + 8), RHEA_FOUR((i) + 12)
#define RHEA_WGMMA(n, form, transposes) \
  asm volatile( \
      "{ .reg .pred add;\n setp.ne.b32 add, %130, 0;\n" \
      "wgmma.mma_async.sync.aligned.m64n" #n form " {" RHEA_SUMS_##n "}, %128, %129, add, 1, 1" transposes "; }" \
      : RHEA_SIXTEEN(0), RHEA_SIXTEEN(16), RHEA_SIXTEEN(32), RHEA_SIXTEEN(48), \
        RHEA_SIXTEEN(64), RHEA_SIXTEEN(80), RHEA_SIXTEEN(96), RHEA_SIXTEEN(112) \
      : "l"(a), "l"(b), "r"(static_cast<int>(accumulate)), "n"(AIsKMajor ? 0 : 1), "n"(BIsKMajor ? 0 : 1))
#define RHEA_WGMMA_IF(n) \
  if constexpr (N == (n) && std::is_same_v<T, __half>) RHEA_WGMMA(n, "k16.f32.f16.f16", ", %131, %132"); \
  if constexpr (N == (n) && std::is_same_v<T, __nv_bfloat16>) RHEA_WGMMA(n, "k16.f32.bf16.bf16", ", %131, %132"); \
  if constexpr (N == (n) && std::is_same_v<T, E4m3>) RHEA_WGMMA(n, "k32.f32.e4m3.e4m3", "")

// The same for sums that are an array of exactly their own size. `a` is a descriptor, or a Piece in registers.
#define RHEA_FITTED_64 RHEA_SIXTEEN(0), RHEA_SIXTEEN(16)
#define RHEA_FITTED_128 RHEA_FITTED_64, RHEA_SIXTEEN(32), RHEA_SIXTEEN(48)
#define RHEA_FROM_SHARED_64 "%32, %33, add, 1, 1, %35, %36; }"
#define RHEA_FROM_SHARED_128 "%64, %65, add, 1, 1, %67, %68; }"
#define RHEA_FROM_REGISTERS_64 "{%32, %33, %35, %36}, %37, add, 1, 1, %38; }"
#define RHEA_FROM_REGISTERS_128 "{%64, %65, %67, %68}, %69, add, 1, 1, %70; }"
#define RHEA_ADD_64 "%34"
#define RHEA_ADD_128 "%66"
#define RHEA_FITTED_WGMMA(n, type, source, ...) \
  asm volatile( \
      "{ .reg .pred add;\n setp.ne.b32 add, " RHEA_ADD_##n ", 0;\n" \
      "wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type " {" RHEA_SUMS_##n "}, " source##_##n \
      : RHEA_FITTED_##n : __VA_ARGS__)
#define RHEA_FITTED_WGMMA_IF(n, ...) \
  if constexpr (2 * Count == (n) && std::is_same_v<T, __half>) RHEA_FITTED_WGMMA(n, "f16", __VA_ARGS__); \
  if constexpr (2 * Count == (n) && std::is_same_v<T, __nv_bfloat16>) RHEA_FITTED_WGMMA(n, "bf16", __VA_ARGS__)
#define RHEA_FITTED_WGMMAS(...) RHEA_FITTED_WGMMA_IF(64, __VA_ARGS__); RHEA_FITTED_WGMMA_IF(128, __VA_ARGS__)
// clang-format on

/// Starts a 64 x N x 16 product (x 32 in FP8), into the first N / 2 of `d`. Of each 16 x 8 block of its warp's rows,
/// lane l holds columns 2 (l % 4) and the next, in rows l / 4 and l / 4 + 8.
template <class T, int N, bool AIsKMajor, bool BIsKMajor>
__device__ void start_product(float (&d)[128], uint64_t a, uint64_t b, bool accumulate) {
  RHEA_WGMMA_IF(64);
  RHEA_WGMMA_IF(128);
  RHEA_WGMMA_IF(192);
  RHEA_WGMMA_IF(256);
}

__device__ inline void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

/// Returns when at most `InFlight` committed groups are still running.
template <int InFlight>
__device__ void wait_for_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(InFlight) : "memory");
}

/// Keeps the compiler from reading accumulators ahead of the wait for them.
template <int Count>
__device__ void settle(float (&d)[Count]) {
#pragma unroll
  for (int i = 0; i < Count; ++i) asm volatile("" : "+f"(d[i])::"memory");
}

/// A lane's pairs of 16-bit values in the four 8 x 8 blocks of a 16 x 16 piece, as a product leaves them: top left,
/// bottom left, top right, bottom right.
using Piece = uint32_t[4];

/// Starts a 64 x N x 16 product into all of `d`, where N = 2 Count is 64 or 128.
template <class T, bool AIsKMajor, bool BIsKMajor, int Count>
__device__ void start_narrow_product(float (&d)[Count], uint64_t a, uint64_t b, bool accumulate) {
  RHEA_FITTED_WGMMAS(RHEA_FROM_SHARED, "l"(a), "l"(b), "r"(static_cast<int>(accumulate)), "n"(AIsKMajor ? 0 : 1),
                     "n"(BIsKMajor ? 0 : 1));
}

/// The same, with each warp's 16 x 16 part of `a` in registers.
template <class T, bool BIsKMajor, int Count>
__device__ void start_narrow_product(float (&d)[Count], const Piece& a, uint64_t b, bool accumulate) {
  RHEA_FITTED_WGMMAS(RHEA_FROM_REGISTERS, "r"(a[0]), "r"(a[1]), "r"(static_cast<int>(accumulate)), "r"(a[2]), "r"(a[3]),
                     "l"(b), "n"(BIsKMajor ? 0 : 1));
}

/// Where in a swizzled box eight values start.
__device__ inline uint32_t address_in_box(uint32_t box, uint32_t row, uint32_t column) {
  return box + row * 2 * kBox + ((column / 8) ^ (row % 8)) * 16;
}

__device__ inline void read_piece(Piece& piece, uint32_t box, int row, int column) {
  const uint32_t lane = threadIdx.x % kWarp;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(piece[0]), "=r"(piece[1]), "=r"(piece[2]), "=r"(piece[3])
               : "r"(address_in_box(box, row + lane % 16, column + lane / 16 * 8))
               : "memory");
}

/// Reads the transpose of the piece at (column, row).
__device__ inline void read_mirrored_piece(Piece& piece, uint32_t box, int row, int column) {
  const uint32_t lane = threadIdx.x % kWarp;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(piece[0]), "=r"(piece[2]), "=r"(piece[1]), "=r"(piece[3])
               : "r"(address_in_box(box, column + lane % 16, row + lane / 16 * 8))
               : "memory");
}

__device__ inline void write_piece(const Piece& piece, uint32_t box, int row, int column) {
  const uint32_t lane = threadIdx.x % kWarp;
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                   address_in_box(box, row + lane % 16, column + lane / 16 * 8)),
               "r"(piece[0]), "r"(piece[1]), "r"(piece[2]), "r"(piece[3])
               : "memory");
}

/// Writes the piece's transpose at (column, row).
__device__ inline void write_mirrored_piece(const Piece& piece, uint32_t box, int row, int column) {
  const uint32_t lane = threadIdx.x % kWarp;
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                   address_in_box(box, column + lane % 16, row + lane / 16 * 8)),
               "r"(piece[0]), "r"(piece[2]), "r"(piece[1]), "r"(piece[3])
               : "memory");
}

__device__ inline void sync_warpgroup(int warpgroup) {
  asm volatile("bar.sync %0, %1;" ::"r"(warpgroup + 1), "n"(kWarpgroup) : "memory");
}

/// For the two warpgroups of a block that multiply.
__device__ inline void sync_both_warpgroups() { asm volatile("bar.sync 3, %0;" ::"n"(2 * kWarpgroup) : "memory"); }

/// Orders this thread's writes to shared memory before later tensor copies and products.
__device__ inline void publish_writes() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

/// Makes a warpgroup's writes to shared memory visible to tensor copies.
__device__ inline void publish_to_copies(int warpgroup) {
  publish_writes();
  sync_warpgroup(warpgroup);
}

/// What sticks out of the tensor is not written.
__device__ inline void store_box(const CUtensorMap& map, int3 at, uint32_t box) {
  asm volatile(
      "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];\n cp.async.bulk.commit_group;" ::
          "l"(&map),
      "r"(at.x), "r"(at.y), "r"(at.z), "r"(box)
      : "memory");
}

__device__ inline void store_box(const CUtensorMap& map, int4 at, uint32_t box) {
  asm volatile(
      "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%1, %2, %3, %4}], [%5];\n"
      "cp.async.bulk.commit_group;" ::"l"(&map),
      "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(box)
      : "memory");
}

/// The addresses and the count are multiples of 16.
__device__ inline void store_bytes(void* to, uint32_t from, uint32_t bytes) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;\n cp.async.bulk.commit_group;" ::"l"(to),
               "r"(from), "r"(bytes)
               : "memory");
}

/// A store that adds a box to what the tensor holds.
__device__ inline void add_box(const CUtensorMap& map, int3 at, uint32_t box) {
  asm volatile(
      "cp.reduce.async.bulk.tensor.3d.global.shared::cta.add.tile.bulk_group [%0, {%1, %2, %3}], [%4];\n"
      "cp.async.bulk.commit_group;" ::"l"(&map),
      "r"(at.x), "r"(at.y), "r"(at.z), "r"(box)
      : "memory");
}

/// A store that adds floats from shared memory to those at `to`, atomically.
__device__ inline void add_floats(float* to, uint32_t from, uint32_t bytes) {
  asm volatile(
      "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;\n cp.async.bulk.commit_group;" ::"l"(
          to),
      "r"(from), "r"(bytes)
      : "memory");
}

/// Returns once all but the last `InFlight` of this thread's stores have read their boxes.
template <int InFlight>
__device__ void wait_for_stores() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(InFlight) : "memory");
}

}  // namespace rhea::kernels::hopper
