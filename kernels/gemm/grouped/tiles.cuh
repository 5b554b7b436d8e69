// Two ways for a block of kTileThreads to compute one tile of a product. Both take any sizes and alignments.
#pragma once

#include <mma.h>

#include "rhea/kernels/common/cuda.cuh"

namespace rhea::kernels {

constexpr int kTileThreads = 256;

/// One side of a tile's product: `size` rows or columns, each running along k. One of the strides is 1.
template <class T>
struct Operand {
  const T* data;
  int64_t size, stride, k_stride;
};

/// In fp32 throughout.
struct ScalarTile {
  static constexpr int kSize = 64, kDepth = 16;
  static constexpr int kSide = 16;  // Threads along each side.
  static constexpr int kEach = kSize / kSide;

  template <class T>
  __device__ static void stage(const Operand<T>& x, float (&tile)[kDepth][kSize + 1], int64_t first_k, int64_t depth) {
    for (int e = static_cast<int>(threadIdx.x); e < kDepth * kSize; e += kTileThreads) {
      const int k = x.k_stride == 1 ? e % kDepth : e / kSize;  // Neighbouring threads read neighbouring elements.
      const int i = x.k_stride == 1 ? e / kDepth : e % kSize;
      tile[k][i] =
          i < x.size && first_k + k < depth ? static_cast<float>(x.data[i * x.stride + (first_k + k) * x.k_stride]) : 0;
    }
  }

  template <class T, class Out>
  __device__ static void multiply(Out* out, int64_t out_stride, Operand<T> a, Operand<T> b, int64_t depth,
                                  bool accumulate) {
    __shared__ float left[kDepth][kSize + 1];
    __shared__ float right[kDepth][kSize + 1];
    const int row = static_cast<int>(threadIdx.x / kSide);
    const int column = static_cast<int>(threadIdx.x % kSide);
    float sums[kEach * kEach] = {};
    for (int64_t first_k = 0; first_k < depth; first_k += kDepth) {
      stage(a, left, first_k, depth);
      stage(b, right, first_k, depth);
      __syncthreads();
      for (int k = 0; k < kDepth; ++k) {
#pragma unroll
        for (int s = 0; s < kEach * kEach; ++s)
          sums[s] += left[k][row + s / kEach * kSide] * right[k][column + s % kEach * kSide];
      }
      __syncthreads();
    }
#pragma unroll
    for (int s = 0; s < kEach * kEach; ++s) {
      const int i = row + s / kEach * kSide;
      const int j = column + s % kEach * kSide;
      if (i < a.size && j < b.size)
        out[i * out_stride + j] =
            static_cast<Out>(sums[s] + (accumulate ? static_cast<float>(out[i * out_stride + j]) : 0));
    }
  }
};

/// For 16-bit operands, on the tensor cores of any GPU. The 2 x 4 warps each sum 64 x 32 values. While they multiply
/// one slab of the operands in shared memory, the next is on its way through their registers.
template <bool AIsKMajor, bool BIsKMajor>
struct TensorCoreTile {
  static constexpr int kSize = 128, kDepth = 32, kPiece = 16;
  static constexpr int kDown = 4, kAcross = 2;  // A warp's pieces.
  using Sums = nvcuda::wmma::fragment<nvcuda::wmma::accumulator, kPiece, kPiece, kPiece, float>;

  /// kSize x kDepth values, lying as in global memory. One pack more in each line spreads the lines over the banks.
  template <class T, bool KMajor>
  struct alignas(32) Slab {
    static constexpr int kLine = KMajor ? kDepth : kSize, kStride = kLine + kPack;
    static constexpr int kLinesAtOnce = kTileThreads * kPack / kLine, kPacks = kSize * kDepth / kPack / kTileThreads;
    using Share = Pack<T>[kPacks];

    Pack<T> packs[kSize * kDepth / kLine * kStride / kPack];

    __device__ static int line(int i) { return static_cast<int>(threadIdx.x * kPack / kLine) + i * kLinesAtOnce; }
    __device__ static int place() { return static_cast<int>(threadIdx.x * kPack % kLine); }

    __device__ static void fetch(Share& share, const Operand<T>& x, int64_t first_k, int64_t depth) {
#pragma unroll
      for (int i = 0; i < kPacks; ++i) {
        const int64_t k = first_k + (KMajor ? place() : line(i));
        share[i] = KMajor ? load(x.data + line(i) * x.stride + k, line(i) < x.size ? depth - k : 0)
                          : load(x.data + k * x.k_stride + place(), k < depth ? x.size - place() : 0);
      }
    }

    __device__ void put(const Share& share) {
#pragma unroll
      for (int i = 0; i < kPacks; ++i) packs[(line(i) * kStride + place()) / kPack] = share[i];
    }

    template <class Fragment>
    __device__ void read(Fragment& piece, int i, int k) const {
      nvcuda::wmma::load_matrix_sync(
          piece, reinterpret_cast<const T*>(packs) + (KMajor ? i * kStride + k : k * kStride + i), kStride);
    }
  };

  __device__ static int first_row() { return static_cast<int>(threadIdx.x / kWarp / 4 * kDown * kPiece); }
  __device__ static int first_column() { return static_cast<int>(threadIdx.x / kWarp % 4 * kAcross * kPiece); }

  template <class T>
  __device__ static void add_product(Sums (&sums)[kDown][kAcross], const Slab<T, AIsKMajor>& a,
                                     const Slab<T, BIsKMajor>& b) {
    using namespace nvcuda::wmma;
    fragment<matrix_a, kPiece, kPiece, kPiece, T, std::conditional_t<AIsKMajor, row_major, col_major>> left;
    fragment<matrix_b, kPiece, kPiece, kPiece, T, std::conditional_t<BIsKMajor, col_major, row_major>> right[kAcross];
#pragma unroll
    for (int k = 0; k < kDepth; k += kPiece) {
#pragma unroll
      for (int j = 0; j < kAcross; ++j) b.read(right[j], first_column() + j * kPiece, k);
#pragma unroll
      for (int i = 0; i < kDown; ++i) {
        a.read(left, first_row() + i * kPiece, k);
#pragma unroll
        for (int j = 0; j < kAcross; ++j) mma_sync(sums[i][j], left, right[j], sums[i][j]);
      }
    }
  }

  /// Which lane holds which sum is not specified, so a piece passes through shared memory. A lane then has half a row.
  template <class Out>
  __device__ static void write(const Sums& sums, float* scratch, Out* out, int64_t out_stride, int64_t rows,
                               int64_t columns, bool accumulate) {
    nvcuda::wmma::store_matrix_sync(scratch, sums, kPiece, nvcuda::wmma::mem_row_major);
    __syncwarp();
    const int lane = static_cast<int>(threadIdx.x % kWarp);
    const int column = lane % 2 * kPack;
    Out* to = out + lane / 2 * out_stride + column;
    const int64_t left = lane / 2 < rows ? columns - column : 0;
    const auto before = load(to, accumulate ? left : 0);
    Floats<> values;
#pragma unroll
    for (int i = 0; i < kPack; ++i) values[i] = scratch[lane * kPack + i] + before[i];
    store(to, values, left);
    __syncwarp();
  }

  template <class T, class Out>
  __device__ static void multiply(Out* out, int64_t out_stride, Operand<T> a, Operand<T> b, int64_t depth,
                                  bool accumulate) {
    using Left = Slab<T, AIsKMajor>;
    using Right = Slab<T, BIsKMajor>;
    __shared__ Left left[2];
    __shared__ Right right[2];
    __shared__ __align__(32) float scratch[kTileThreads / kWarp][kPiece * kPiece];
    Sums sums[kDown][kAcross];
#pragma unroll
    for (int s = 0; s < kDown * kAcross; ++s) nvcuda::wmma::fill_fragment(sums[s / kAcross][s % kAcross], 0);
    typename Left::Share next_left;
    typename Right::Share next_right;
    Left::fetch(next_left, a, 0, depth);
    Right::fetch(next_right, b, 0, depth);
    for (int64_t k = 0, turn = 0; k < depth; k += kDepth, turn ^= 1) {
      left[turn].put(next_left);
      right[turn].put(next_right);
      __syncthreads();
      Left::fetch(next_left, a, k + kDepth, depth);
      Right::fetch(next_right, b, k + kDepth, depth);
      add_product<T>(sums, left[turn], right[turn]);
    }
#pragma unroll
    for (int s = 0; s < kDown * kAcross; ++s) {
      const int row = first_row() + s / kAcross * kPiece;
      const int column = first_column() + s % kAcross * kPiece;
      write(sums[s / kAcross][s % kAcross], scratch[threadIdx.x / kWarp], out + row * out_stride + column, out_stride,
            a.size - row, b.size - column, accumulate);
    }
  }
};

}  // namespace rhea::kernels
