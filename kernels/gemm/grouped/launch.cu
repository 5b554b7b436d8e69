// Grouped products for any GPU, dtype and size. Each block finds its group and computes one tile.
#include "rhea/kernels/gemm/grouped/launch.h"
#include "rhea/kernels/gemm/grouped/tiles.cuh"

namespace rhea::kernels {
namespace {

template <class Tile, class T>
__global__ void __launch_bounds__(kTileThreads, 2) rows_kernel(GroupedArgs g) {
  // Neighbouring blocks share their rows, which so come from memory only once.
  const int64_t across = ceil_div(g.out_width, Tile::kSize);
  const int64_t column = blockIdx.x % across * Tile::kSize;
  int64_t tile = blockIdx.x / across;
  for (int64_t group = 0, begin = 0; group < g.groups; begin = g.ends[group++]) {
    const int64_t row = begin + tile * Tile::kSize;
    if (row < g.ends[group]) {
      const Operand<T> a{static_cast<const T*>(g.a) + row * g.a_width, g.ends[group] - row, g.a_width, 1};
      const Operand<T> b{static_cast<const T*>(g.b) + group * g.a_width * g.out_width + column * g.b_n_stride,
                         g.out_width - column, g.b_n_stride, g.b_k_stride};
      return Tile::multiply(static_cast<T*>(g.out) + row * g.out_width + column, g.out_width, a, b, g.a_width, false);
    }
    tile -= ceil_div(g.ends[group] - begin, Tile::kSize);
  }
}

template <class Tile, class T, class Out>
__global__ void __launch_bounds__(kTileThreads, 2) outer_kernel(GroupedArgs g) {
  const int64_t group = blockIdx.z;
  const int64_t begin = group > 0 ? g.ends[group - 1] : 0;
  const int64_t row = int64_t{blockIdx.x} * Tile::kSize;
  const int64_t column = int64_t{blockIdx.y} * Tile::kSize;
  const Operand<T> a{static_cast<const T*>(g.a) + begin * g.a_width + row, g.a_width - row, 1, g.a_width};
  const Operand<T> b{static_cast<const T*>(g.b) + begin * g.out_width + column, g.out_width - column, 1, g.out_width};
  Tile::multiply(static_cast<Out*>(g.out) + (group * g.a_width + row) * g.out_width + column, g.out_width, a, b,
                 g.ends[group] - begin, g.accumulate);
}

template <class Tile, class T>
void launch_rows(const GroupedArgs& g, Stream stream) {
  const dim3 blocks((ceil_div(g.rows, Tile::kSize) + g.groups) * ceil_div(g.out_width, Tile::kSize));
  launch(rows_kernel<Tile, T>, {blocks, kTileThreads}, stream, g);
}

template <class Tile, class T>
void launch_outer(const GroupedArgs& g, Stream stream) {
  const dim3 blocks(ceil_div(g.a_width, Tile::kSize), ceil_div(g.out_width, Tile::kSize), g.groups);
  launch(g.out_is_fp32 ? outer_kernel<Tile, T, float> : outer_kernel<Tile, T, T>, {blocks, kTileThreads}, stream, g);
}

}  // namespace

void launch_grouped(const GroupedArgs& g, Stream stream) {
  dispatch(g.dtype, [&]<class T>() {
    if constexpr (sizeof(T) == 2) {
      if (g.outer) return launch_outer<TensorCoreTile<false, false>, T>(g, stream);
      if (g.b_k_stride == 1) return launch_rows<TensorCoreTile<true, true>, T>(g, stream);
      launch_rows<TensorCoreTile<true, false>, T>(g, stream);
    } else {
      g.outer ? launch_outer<ScalarTile, T>(g, stream) : launch_rows<ScalarTile, T>(g, stream);
    }
  });
}

}  // namespace rhea::kernels
