// Batched products with an addend, and with symmetric results of which only the lower tiles are computed. The next
// tile's addend takes the place of each box that leaves the registers.
#include "rhea/kernels/batched_matmul/launch.h"
#include "rhea/kernels/common/product_pipeline.cuh"

namespace rhea::kernels {
namespace {

using namespace hopper;
using Args = BatchedMatmulArgs;

struct Maps {
  CUtensorMap a, b, out, addend;
};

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
  return {number / tiles_per_matrix(a), tile.x * kTile + half_of_tile() * (kTile / 2), tile.y * kTile};
}

__device__ void produce(const Args& a, const Maps& maps, Stage stage) {
  for (int n = 0;; ++n) {
    const int tile = TileQueue{stage.base, a.next_tile}.claim(n);
    if (tile >= a.count * tiles_per_matrix(a)) return;
    const Place at = locate(a, tile);
    const auto corners = [&](bool k_major, int first) {
      return [=](int box, int k) {
        return k_major ? int3{k, first + box * kBox, at.matrix} : int3{first + box * kBox, k, at.matrix};
      };
    };
    feed_tile(stage, a.k, maps.a, corners(a.a_is_k_major, at.row), maps.b, corners(a.b_is_k_major, at.column));
  }
}

struct Outbox : Outboxes {
  __device__ uint32_t box() const { return Outboxes::box(0); }
  __device__ uint32_t mirror() const { return Outboxes::box(1); }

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
    if (leads() && is_wanted(a, at)) store_box(maps.out, int3{at.column, at.row, at.matrix}, box());
    if (leads() && mirrored) store_box(maps.out, int3{at.row, at.column, at.matrix}, mirror());
  }

  __device__ void request_addend(const Args& a, const Maps& maps, const Place& at) const {
    if (leads()) {
      wait_for_stores<0>();
      ready().expect(has_addend(a, at) ? kBoxBytes : 0);
      if (has_addend(a, at)) copy_box(box(), maps.addend, int3{at.column, at.row, at.matrix}, ready());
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

template <class T, bool AIsKMajor, bool BIsKMajor>
__device__ void consume(const Args& a, const Maps& maps, Stage stage, const Outbox& outbox) {
  constexpr int kStepsPerCopy = 4;  // Long enough for a box to leave, or to arrive.
  const Place nowhere{0, a.m, a.n};
  float sums[128] = {};
  Strip strips[kBoxesAcross] = {};
  Place finished = nowhere;
  for (int n = 0;; ++n) {
    const int tile = TileQueue{stage.base, a.next_tile}.await(n);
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
  run_pipeline([&](Stage stage) { produce(a, maps, stage); },
               [&](Stage stage, Outboxes boxes) { consume<T, AIsKMajor, BIsKMajor>(a, maps, stage, {boxes}); });
}

template <class T>
auto kernel_for(const Args& a) {
  if (a.a_is_k_major) return a.b_is_k_major ? matmul_kernel<T, true, true> : matmul_kernel<T, true, false>;
  return a.b_is_k_major ? matmul_kernel<T, false, true> : matmul_kernel<T, false, false>;
}

}  // namespace

void launch_batched_matmul(const Args& a, Stream stream) {
  const auto kernel = a.dtype == Dtype::kFloat16 ? kernel_for<__half>(a) : kernel_for<__nv_bfloat16>(a);
  const auto operand = [&](const void* data, bool k_major, int other) {
    return k_major ? tensor_map(data, a.count, other, a.k) : tensor_map(data, a.count, a.k, other);
  };
  const Maps maps{operand(a.a, a.a_is_k_major, a.m), operand(a.b, a.b_is_k_major, a.n),
                  tensor_map(a.out, a.count, a.m, a.n),
                  tensor_map(a.addend != nullptr ? a.addend : a.out, a.count, a.m, a.n)};
  launch_pipeline(kernel, a.count * tiles_per_matrix(a), stream, maps, a);
}

}  // namespace rhea::kernels
