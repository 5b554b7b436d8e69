// The functions of HopperOps, for any GPU since Ampere. All threads share each copy, and only loads are asynchronous.
#pragma once

#include "rhea/kernels/common/tiles.cuh"

namespace rhea::kernels::hopper {

struct AmpereOps {
  using Heads = HeadsView;
  static Heads heads(const HeadsView& x) { return x; }

  __device__ static void init(Barrier barrier) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(barrier.address), "r"(blockDim.x) : "memory");
  }

  __device__ static void wait(Barrier barrier, uint32_t phase) {
    asm volatile(
        "{ .reg .pred done;\n again: mbarrier.test_wait.parity.shared.b64 done, [%0], %1;\n @!done bra again; }" ::"r"(
            barrier.address),
        "r"(phase % 2)
        : "memory");
    __syncwarp();
  }

  __device__ static void end_loads(Barrier done) { done.arrive_after_packs(); }

  template <int Columns>
  __device__ static void load(Tile<kBox, Columns> to, const Heads& from, HeadsPlace at, Barrier /*done*/) {
    for_each_pack(to, from, at, [&](uint32_t shared, const void* global) {
      copy_pack(shared, global != nullptr ? global : from.data, global != nullptr);
    });
  }

  __device__ static void load(uint32_t to, const void* from, uint32_t bytes, Barrier /*done*/) {
    for (uint32_t i = threadIdx.x; i < bytes / 16; i += blockDim.x)
      copy_pack(to + 16 * i, static_cast<const uint4*>(from) + i, /*is_present=*/true);
  }

  __device__ static void publish() {}

  template <int Columns>
  __device__ static void store(const Heads& to, HeadsPlace at, Tile<kBox, Columns> from) {
    for_each_pack(from, to, at, [](uint32_t shared, void* global) {
      if (global != nullptr) *static_cast<uint4*>(global) = shared_at<uint4>(shared);
    });
  }

  __device__ static void store(void* to, uint32_t from, uint32_t bytes) {
    for (uint32_t i = threadIdx.x; i < bytes / 16; i += blockDim.x)
      static_cast<uint4*>(to)[i] = shared_at<uint4>(from + 16 * i);
  }

  __device__ static void finish_stores() {}

  template <class To, int Count>
  __device__ static void write(To to, const Piece (&pieces)[Count]) {
#pragma unroll
    for (int i = 0; i < 8 * Count; i += 2) {
      const uint32_t pair = pieces[i / 8][i / 2 % 4];
      if constexpr (To::kIsTransposed) {
        shared_at<uint16_t>(to.address_of(column_of_sum(i), row_of_sum(i))) = pair & 0xffffU;
        shared_at<uint16_t>(to.address_of(column_of_sum(i + 1), row_of_sum(i))) = pair >> 16;
      } else {
        shared_at<uint32_t>(to.address_of(row_of_sum(i), column_of_sum(i))) = pair;
      }
    }
  }

  /// Each warp multiplies its own 16 rows of `a`.
  template <class T, int Count, class A, class B>
  __device__ static void start_matmul(float (&sums)[Count], const A& a, B b, bool accumulate) {
    static_assert(std::is_same_v<T, __nv_bfloat16>);
#pragma unroll
    for (float& sum : sums) sum = accumulate ? sum : 0;
#pragma unroll
    for (int slice = 0; slice < B::kRows / 16; ++slice) {
      if constexpr (std::is_array_v<A>) {
        add_slice(sums, a[slice], b, slice);
      } else {
        Piece left;
        a.read(left, warp_row(), 16 * slice);
        add_slice(sums, left, b, slice);
      }
    }
  }

  template <int InFlight = 0, class... Sums>
  __device__ static void finish_matmuls(Sums&... /*sums*/) {}

 private:
  /// Calls use(shared address, global address or null) for this thread's share of a tile's packs.
  template <int Columns, class Use>
  __device__ static void for_each_pack(Tile<kBox, Columns> tile, const Heads& x, HeadsPlace at, const Use& use) {
    for (unsigned i = threadIdx.x * kPack; i < kBox * Columns; i += blockDim.x * kPack) {
      const auto row = static_cast<int>(i / Columns), column = static_cast<int>(i % Columns);
      const bool is_inside = at.token + row < x.length && at.channel + column < x.size;
      use(tile.address_of(row, column),
          is_inside ? x.at<uint16_t>(at.batch, at.token + row, at.head) + at.channel + column : nullptr);
    }
  }

  template <int Count, class B>
  __device__ static void add_slice(float (&sums)[Count], const Piece& left, B b, int slice) {
#pragma unroll
    for (int i = 0; i < Count; i += 8) {
      Piece right;
      b.t().read(right, 2 * i, 16 * slice);
      add_block(sums + i, left, right[0], right[2]);
      add_block(sums + i + 4, left, right[1], right[3]);
    }
  }

  /// 16 x 8 sums.
  __device__ static void add_block(float* d, const Piece& a, uint32_t upper, uint32_t lower) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
        "{%0, %1, %2, %3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(upper), "r"(lower));
  }
};

}  // namespace rhea::kernels::hopper
