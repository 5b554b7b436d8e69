// Matrices of 16-bit values in shared memory, and the fp32 sums of a matmul in the registers of four warps.
//
// Both are laid out as Hopper's instructions need them. hopper_tiles.cuh copies and multiplies them with those
// instructions, and ampere_tiles.cuh with older ones, so a kernel that is written against either serves all GPUs.
#pragma once

#include "rhea/kernels/common/heads.h"
#include "rhea/kernels/common/hopper.cuh"

namespace rhea::kernels::hopper {

extern __shared__ __align__(1024) uint8_t tile_memory[];  // The swizzle's period.

__device__ inline uint32_t shared_address(uint32_t offset) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(tile_memory)) + offset;
}

template <class T>
__device__ T& shared_at(uint32_t address) {
  return *static_cast<T*>(__cvta_shared_to_generic(address));
}

/// The first of a warp's 16 rows, among its warpgroup's 64.
__device__ inline int warp_row() { return static_cast<int>(threadIdx.x % kWarpgroup / kWarp * 16); }

/// The row of the thread's sums i with i % 4 < 2. The others are 8 rows below.
__device__ inline int upper_row() { return warp_row() + static_cast<int>(threadIdx.x % kWarp / 4); }

/// Sum i is in this column, and then kLaneColumns * (lane % 4) further.
__device__ constexpr int column_of(int i) { return i / 4 * 8 + i % 2; }
constexpr int kLaneColumns = 2;

__device__ inline int row_of_sum(int i) { return upper_row() + i / 2 % 2 * 8; }
__device__ inline int column_of_sum(int i) { return column_of(i) + kLaneColumns * static_cast<int>(threadIdx.x % 4); }

/// Rounds sums to 16 bits. A product's results are then laid out as the next one needs its left operand.
template <class T, int Count>
__device__ void round_to_pieces(Piece (&pieces)[Count / 8], const float (&sums)[Count]) {
#pragma unroll
  for (int i = 0; i < Count; i += 2) pieces[i / 8][i / 2 % 4] = Pack<T, 2>::rounded({{sums[i], sums[i + 1]}}).words[0];
}

/// The value of `pieces` that stands in the place of sum i.
template <class T, int Count>
__device__ float value_at(const Piece (&pieces)[Count], int i) {
  return Pack<T, 2>{pieces[i / 8][i / 2 % 4]}[i % 2];
}

template <int Count>
__device__ void scale_rows(float (&sums)[Count], const float (&factors)[2]) {
#pragma unroll
  for (int i = 0; i < Count; ++i) sums[i] *= factors[i / 2 % 2];
}

/// Rows x Columns 16-bit values in shared memory, as boxes of Rows x 64. Or the transpose of that.
template <int Rows, int Columns, bool Transposed = false>
struct Tile {
  static constexpr int kRows = Transposed ? Columns : Rows;
  static constexpr bool kIsTransposed = Transposed;
  static constexpr uint32_t kBoxStride = Rows * kBox * 2;
  static constexpr uint32_t kBytes = Rows * Columns * 2;

  uint32_t address;

  __device__ Tile<Rows, Columns, !Transposed> t() const { return {address}; }

  /// These count as the tile lies in memory.
  __device__ Tile from_row(int row) const { return {address + row * kBox * 2}; }
  __device__ Tile from_column(int column) const { return {address + column / kBox * kBoxStride}; }
  __device__ uint32_t address_of(int row, int column) const {
    return address_in_box(from_column(column).address, row, column % kBox) + column % kPack * 2;
  }

  /// A warp reads 16 x 16 values.
  __device__ void read(Piece& piece, int row, int column) const {
    if constexpr (Transposed) {
      read_mirrored_piece(piece, from_column(row).address, row % kBox, column);
    } else {
      read_piece(piece, from_column(column).address, row, column % kBox);
    }
  }

  /// A warpgroup reads 64 rows.
  template <int Count>
  __device__ void read(Piece (&pieces)[Count]) const {
#pragma unroll
    for (int i = 0; i < Count; ++i) read(pieces[i], warp_row(), 16 * i);
  }
};

/// Where a tile starts in a HeadsView. Its rows are tokens.
struct HeadsPlace {
  int batch, token, head, channel;
};

constexpr uint32_t kMostSharedBytes = 227 << 10;  // Of a block on Hopper.

template <class Params>
void launch_with_tiles(void (*kernel)(Params), int64_t blocks, unsigned threads, uint32_t shared_bytes, Stream stream,
                       const Params& params) {
  check_cuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, static_cast<int>(shared_bytes)));
  launch(kernel, {static_cast<unsigned>(blocks), threads, shared_bytes}, stream, params);
}

}  // namespace rhea::kernels::hopper
