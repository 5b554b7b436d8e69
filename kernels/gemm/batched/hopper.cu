// Batched products with an addend, and with symmetric results of which only the lower tiles are computed.
#include "rhea/kernels/gemm/batched/launch.h"
#include "rhea/kernels/gemm/dense/epilogues.cuh"

namespace rhea::kernels {
namespace {

using namespace hopper;
using Args = BatchedMatmulArgs;

struct Batch {
  int count, rows, depth, width;
  bool symmetric;

  RHEA_HOST_DEVICE int tiles_per_matrix() const {
    return symmetric ? tiles_along(rows) * (tiles_along(rows) + 1) / 2 : tiles_along(rows) * tiles_along(width);
  }

  template <class Epilogue>
  RHEA_HOST_DEVICE int most_tiles() const {
    return count * tiles_per_matrix();
  }

  /// Tiles run along the short side first, so that the large operand is read only once.
  template <class Epilogue>
  __device__ int3 place(int number) const {
    const int index = number % tiles_per_matrix();
    const int side = tiles_along(min(rows, width));
    int2 tile = rows <= width ? int2{index / side, index % side} : int2{index % side, index / side};
    if (symmetric) {
      tile.y = static_cast<int>((__fsqrt_rn(static_cast<float>(8 * index + 1)) - 1) / 2);
      tile.x = index - tile.y * (tile.y + 1) / 2;
    }
    return {tile.x * kTile, tile.y * kTile + half_of_tile() * (kTile / 2), number / tiles_per_matrix()};
  }

  __device__ int3 nowhere() const { return {width, rows, 0}; }

  /// On the diagonal, narrower products save no time but they save power, which is what limits a long run.
  __device__ int columns_of(int3 at) const { return symmetric ? at.y + kBox - at.x : kTile; }
};

struct AddendMaps {
  CUtensorMap x, weight, out, addend;
  Args args;

  __device__ bool is_wanted(int3 at) const {
    return at.y < args.m && at.x < args.n && (!args.symmetric || at.x <= at.y);
  }
  __device__ bool has_addend(int3 at) const { return args.addend != nullptr && is_wanted(at); }
};

/// alpha * the product + beta * the addend. The next tile's addend takes the place of each box that leaves the
/// registers. A box below the diagonal of a symmetric result also leaves as its mirror image, from the second outbox.
template <class T, bool XIsKMajor, bool WeightIsKMajor>
struct Adding : Rounded<T, XIsKMajor, WeightIsKMajor> {
  static constexpr int kPhases = 2 * kBoxesAcross + 1;
  static constexpr int kStepsPerPhase = 4;  // Long enough for a box to leave, or to arrive.

  __device__ static void send(const AddendMaps& maps, const Outboxes& out, int3 at, const Strip& strip) {
    const bool has_image = maps.is_wanted(at) && maps.args.symmetric && at.x < at.y;
    write_strip(strip, out.box(0));
    if (has_image) write_strip<true>(strip, out.box(1));
    publish_to_copies(out.warpgroup);
    if (out.leads() && maps.is_wanted(at)) store_box(maps.out, at, out.box(0));
    if (out.leads() && has_image) store_box(maps.out, mirrored(at), out.box(1));
  }

  __device__ static void request(const AddendMaps& maps, const Outboxes& out, int3 at) {
    if (out.leads()) {
      wait_for_stores<0>();
      out.ready().expect(maps.has_addend(at) ? kBoxBytes : 0);
      if (maps.has_addend(at)) copy_box(out.box(0), maps.addend, at, out.ready());
    }
    __syncwarp();
  }

  /// After this, both outboxes are free again.
  __device__ static void receive(const AddendMaps& maps, const Outboxes& out, int3 at, int parity, Strip& strip) {
    out.ready().wait(parity);
#pragma unroll
    for (int p = 0; p < kBox / kPiece; ++p) {
      strip[p][0] = strip[p][1] = strip[p][2] = strip[p][3] = 0;
      if (maps.has_addend(at)) read_piece(strip[p], out.box(0), out.row(), p * kPiece);
    }
  }

  __device__ static void run(int phase, const AddendMaps& maps, const Outboxes& out, Strips& strips, int3 tile,
                             int3 next) {
    const auto box_of = [](int3 at, int box) { return int3{at.x + box * kBox, at.y, at.z}; };
    const int box = phase / 2;
    if (phase % 2 == 1) return request(maps, out, box_of(next, box));
    if (box > 0) receive(maps, out, box_of(next, box - 1), (box - 1) % 2, strips[box - 1]);
    if (box < kBoxesAcross) send(maps, out, box_of(tile, box), strips[box]);
  }

  template <class Out>
  __device__ static void add(const Args& a, const float (&sums)[128], Strips& strips) {
#pragma unroll
    for (int w = 0; w < 64; ++w) {
      uint32_t& word = strips[w / 16][w / 4 % 4][w % 4];
      const Pack<T, 2> addend{word};
      word = Pack<Out, 2>::rounded(
                 {a.alpha * sums[2 * w] + a.beta * addend[0], a.alpha * sums[2 * w + 1] + a.beta * addend[1]})
                 .words[0];
    }
  }

  __device__ static void keep(const AddendMaps& maps, const Outboxes& /*out*/, const float (&sums)[128], Strips& strips,
                              int3 /*tile*/) {
    const Args& a = maps.args;
    a.out_dtype == Dtype::kBFloat16 ? add<__nv_bfloat16>(a, sums, strips) : add<__half>(a, sums, strips);
  }
};

template <class T>
void launch_as(const AddendMaps& maps, Stream stream) {
  const Args& a = maps.args;
  const Numbered<Batch> scheduler{{a.count, a.m, a.k, a.n, a.symmetric}, a.next_tile};
  if (a.a_is_k_major && a.b_is_k_major) return launch_gemm<Adding<T, true, true>>(maps, scheduler, stream);
  if (a.a_is_k_major) return launch_gemm<Adding<T, true, false>>(maps, scheduler, stream);
  if (a.b_is_k_major) return launch_gemm<Adding<T, false, true>>(maps, scheduler, stream);
  launch_gemm<Adding<T, false, false>>(maps, scheduler, stream);
}

}  // namespace

void launch_batched_matmul(const Args& a, Stream stream) {
  const auto operand = [&](const void* data, bool k_major, int other) {
    return k_major ? tensor_map(data, a.count, other, a.k) : tensor_map(data, a.count, a.k, other);
  };
  const AddendMaps maps{operand(a.a, a.a_is_k_major, a.m), operand(a.b, a.b_is_k_major, a.n),
                        tensor_map(a.out, a.count, a.m, a.n),
                        tensor_map(a.addend != nullptr ? a.addend : a.out, a.count, a.m, a.n), a};
  a.dtype == Dtype::kFloat16 ? launch_as<__half>(maps, stream) : launch_as<__nv_bfloat16>(maps, stream);
}

}  // namespace rhea::kernels
