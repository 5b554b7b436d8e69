// Tiles on Hopper: one thread starts each copy, and matmuls run while the threads go on.
#pragma once

#include "rhea/kernels/common/tiles.cuh"

namespace rhea::kernels::hopper {

inline CUtensorMap heads_map(const HeadsView& x, uint32_t tokens_in_box) {
  const auto axis = [](int size, int64_t stride, uint32_t box) {
    return Axis{static_cast<uint64_t>(size), static_cast<uint64_t>(stride), box};
  };
  return tensor_map<4>(x.data, {axis(x.size, 1, kBox), axis(x.heads, x.head_stride, 1),
                                axis(x.length, x.token_stride, tokens_in_box), axis(x.batch, x.batch_stride, 1)});
}

/// Copies are called by all threads of a block, and the rest by a warpgroup.
struct HopperOps {
  /// How a kernel reaches a HeadsView, for tiles of 64 tokens. What lies outside reads as zeros, and is not written.
  using Heads = CUtensorMap;
  static Heads heads(const HeadsView& x) { return heads_map(x, kBox); }

  /// One thread sets a barrier up. Each of its phases ends when the loads before an end_loads() have landed.
  __device__ static void init(Barrier barrier) { barrier.init(1); }
  __device__ static void wait(Barrier barrier, uint32_t phase) { barrier.wait(phase % 2); }
  __device__ static void end_loads(Barrier done) {
    if (threadIdx.x == 0) done.arrive();
  }

  template <int Columns>
  __device__ static void load(Tile<kBox, Columns> to, const Heads& from, HeadsPlace at, Barrier done) {
    if (threadIdx.x != 0) return;
    done.expect_more(to.kBytes);
#pragma unroll
    for (int c = 0; c < Columns; c += kBox)
      copy_box(to.from_column(c).address, from, make_int4(at.channel + c, at.head, at.token, at.batch), done);
  }

  __device__ static void load(uint32_t to, const void* from, uint32_t bytes, Barrier done) {
    if (threadIdx.x != 0) return;
    done.expect_more(bytes);
    copy_bytes(to, from, bytes, done);
  }

  /// After a thread's writes to shared memory, and before the barrier behind which a store or a matmul reads them.
  __device__ static void publish() { publish_writes(); }

  template <int Columns>
  __device__ static void store(const Heads& to, HeadsPlace at, Tile<kBox, Columns> from) {
    if (threadIdx.x != 0) return;
#pragma unroll
    for (int c = 0; c < Columns; c += kBox)
      store_box(to, make_int4(at.channel + c, at.head, at.token, at.batch), from.from_column(c).address);
  }

  __device__ static void store(void* to, uint32_t from, uint32_t bytes) {
    if (threadIdx.x == 0) store_bytes(to, from, bytes);
  }

  /// A block barrier after this frees what the stores have read.
  __device__ static void finish_stores() {
    if (threadIdx.x == 0) wait_for_stores<0>();
  }

  /// Writes 64 rows.
  template <class To, int Count>
  __device__ static void write(To to, const Piece (&pieces)[Count]) {
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      if constexpr (To::kIsTransposed) {
        write_mirrored_piece(pieces[i], to.address, warp_row(), 16 * i);
      } else {
        write_piece(pieces[i], to.from_column(16 * i).address, warp_row(), 16 * i % kBox);
      }
    }
  }

  /// Starts sums = a b, or sums += a b. `a` is 64 rows of a tile, or pieces in registers.
  template <class T, int Count, class A, class B>
  __device__ static void start_matmul(float (&sums)[Count], const A& a, B b, bool accumulate) {
    begin_products();
#pragma unroll
    for (int slice = 0; slice < B::kRows / 16; ++slice) start_slice<T>(sums, a, b, slice, accumulate || slice > 0);
    commit_products();
  }

  /// Returns when all matmuls but the last `InFlight` are done. `sums` are results that the caller goes on with.
  template <int InFlight = 0, class... Sums>
  __device__ static void finish_matmuls(Sums&... sums) {
    wait_for_products<InFlight>();
    (settle(sums), ...);
  }

 private:
  /// Points at 16 of a tile's columns in memory if the sum runs along those, and otherwise at 16 of its rows.
  template <bool KMajor, class Operand>
  __device__ static uint64_t descriptor(Operand x, int slice) {
    if (KMajor) return operand_descriptor<true>(x.address, 0) + (slice / 4 * Operand::kBoxStride + slice % 4 * 32) / 16;
    return operand_descriptor<false>(x.address, 0, Operand::kBoxStride) + slice * kBox * 2;
  }

  template <class T, int Count, class A, class B>
  __device__ static void start_slice(float (&sums)[Count], const A& a, B b, int slice, bool accumulate) {
    if constexpr (Count > 64) {  // 128 columns at a time.
      static_assert(!B::kIsTransposed);
      start_slice<T>(reinterpret_cast<float (&)[64]>(sums), a, b, slice, accumulate);
      start_slice<T>(reinterpret_cast<float (&)[Count - 64]>(sums[64]), a, b.from_column(128), slice, accumulate);
    } else if constexpr (std::is_array_v<A>) {
      start_narrow_product<T, B::kIsTransposed>(sums, a[slice], descriptor<B::kIsTransposed>(b, slice), accumulate);
    } else {
      start_narrow_product<T, !A::kIsTransposed, B::kIsTransposed>(sums, descriptor<!A::kIsTransposed>(a, slice),
                                                                   descriptor<B::kIsTransposed>(b, slice), accumulate);
    }
  }
};

}  // namespace rhea::kernels::hopper
