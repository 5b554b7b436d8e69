// The two products of an MLP that meet its gated units U, with the units as their epilogue. That runs in short phases
// between the next tile's steps, so that its arithmetic and its memory traffic hide behind the tensor cores.
#include "rhea/kernels/activation/unit.cuh"
#include "rhea/kernels/common/product_pipeline.cuh"
#include "rhea/kernels/gated_matmul/launch.h"

namespace rhea::kernels {
namespace {

using namespace hopper;
using Args = GatedMatmulArgs;
using Strips = Strip[kBoxesAcross];

struct Maps {
  CUtensorMap x, weight, gate, up, out[2];
};

/// A tile is 128 units' gates and then their ups. It sends out three boxes for every two of its own.
template <class T, class U>
struct Forward {
  static constexpr int kUnits = kTile / 2, kPhases = 8;
  static constexpr bool kWeightIsKMajor = true;

  __device__ static int3 weight_corner(int unit, int box, int k) { return {k, unit + box % 2 * kBox, box / 2}; }

  __device__ static void send(const Outboxes& out, int turn, const CUtensorMap& map, int3 at, const Strip& strip) {
    if (out.leads()) wait_for_stores<1>();
    sync_warpgroup(out.warpgroup);
#pragma unroll
    for (int p = 0; p < kBox / kPiece; ++p) write_piece(strip[p], out.box(turn % 2), out.row(), p * kPiece);
    publish_to_copies(out.warpgroup);
    if (out.leads()) store_box(map, at, out.box(turn % 2));
  }

  __device__ static void activate(Piece& gates, const Piece& ups) {
#pragma unroll
    for (int w = 0; w < 4; ++w) {
      const Pack<T, 2> gate{gates[w]};
      const Pack<T, 2> up{ups[w]};
      gates[w] = Pack<T, 2>::rounded({U(gate[0], up[0]).value(), U(gate[1], up[1]).value()}).words[0];
    }
  }

  __device__ static void run(int phase, const Maps& maps, const Outboxes& out, Strips& strips, int3 tile,
                             int3 /*next*/) {
    const int box = phase / 4;
    const int part = phase % 4;
    const int3 at{tile.x + box * kBox, tile.y, 0};
    if (part == 0) send(out, box, maps.gate, at, strips[box]);
    if (part == 1) send(out, box + 1, maps.up, at, strips[2 + box]);
    if (part < 2) return;
#pragma unroll
    for (int p = 2 * part - 4; p < 2 * part - 2; ++p) activate(strips[box][p], strips[2 + box][p]);
    if (part == 3) send(out, box, maps.out[0], at, strips[box]);
  }
};

/// A tile is the gradient of 256 units. For each of its boxes, the gates and ups arrive and their gradients replace
/// them.
template <class T, class U>
struct Backward {
  static constexpr int kUnits = kTile, kPhases = 16;
  static constexpr bool kWeightIsKMajor = false;

  __device__ static int3 weight_corner(int unit, int box, int k) { return {unit + box * kBox, k, 0}; }

  __device__ static void request(const Maps& maps, const Outboxes& out, int3 at, int3 after) {
    if (out.leads()) {
      prefetch_box(maps.gate, after);
      prefetch_box(maps.up, after);
      wait_for_stores<0>();
      out.ready().expect(2 * kBoxBytes);
      copy_box(out.box(0), maps.gate, at, out.ready());
      copy_box(out.box(1), maps.up, at, out.ready());
    }
    __syncwarp();
  }

  __device__ static void differentiate(const Outboxes& out, int column, const Piece& grads) {
    Piece gates;
    Piece ups;
    read_piece(gates, out.box(0), out.row(), column);
    read_piece(ups, out.box(1), out.row(), column);
#pragma unroll
    for (int w = 0; w < 4; ++w) {
      const Pack<T, 2> grad{grads[w]};
      const U first(Pack<T, 2>{gates[w]}[0], Pack<T, 2>{ups[w]}[0]);
      const U second(Pack<T, 2>{gates[w]}[1], Pack<T, 2>{ups[w]}[1]);
      gates[w] = Pack<T, 2>::rounded({first.grad_gate(grad[0]), second.grad_gate(grad[1])}).words[0];
      ups[w] = Pack<T, 2>::rounded({first.grad_up(grad[0]), second.grad_up(grad[1])}).words[0];
    }
    write_piece(gates, out.box(0), out.row(), column);
    write_piece(ups, out.box(1), out.row(), column);
  }

  __device__ static void run(int phase, const Maps& maps, const Outboxes& out, Strips& strips, int3 tile, int3 next) {
    const int box = phase / 4;
    const int part = phase % 4;
    const int3 at{tile.x + box * kBox, tile.y, 0};
    if (part == 0) request(maps, out, at, box + 1 < kBoxesAcross ? int3{at.x + kBox, at.y, 0} : next);
    if (part == 2) out.ready().wait(box % 2);
    if (part < 2) return;
#pragma unroll
    for (int p = 2 * part - 4; p < 2 * part - 2; ++p) differentiate(out, p * kPiece, strips[box][p]);
    if (part == 2) return;
    publish_to_copies(out.warpgroup);
    if (out.leads()) {
      store_box(maps.out[0], at, out.box(0));
      store_box(maps.out[1], at, out.box(1));
    }
  }
};

template <class Pass>
RHEA_HOST_DEVICE int tile_count(const Args& a) {
  return tiles_along(a.rows) * tiles_along(a.width, Pass::kUnits);
}

/// The first unit and row of this block's half of a tile. The tiles in flight form a square, which the L2 cache holds.
template <class Pass>
__device__ int3 locate(const Args& a, int number) {
  constexpr int kBand = 8;
  const int in_band = kBand * tiles_along(a.width, Pass::kUnits);
  const int first = number / in_band * kBand;
  const int height = min(kBand, tiles_along(a.rows) - first);
  return {number % in_band / height * Pass::kUnits,
          (first + number % in_band % height) * kTile + half_of_tile() * (kTile / 2), 0};
}

template <class Pass>
__device__ void produce(const Args& a, const Maps& maps, Stage stage) {
  for (int tile = blockIdx.x / 2; tile < tile_count<Pass>(a); tile += gridDim.x / 2) {
    const int3 at = locate<Pass>(a, tile);
    feed_tile(
        stage, a.dim, maps.x, [&](int box, int k) { return int3{k, at.y + box * kBox, 0}; }, maps.weight,
        [&](int box, int k) { return Pass::weight_corner(at.x, box, k); });
  }
}

template <class T, class Pass>
__device__ void consume(const Args& a, const Maps& maps, Stage stage, const Outboxes& out) {
  const int3 nowhere{0, a.rows, 0};  // Copies that stick out read zeros and write nothing.
  float sums[128] = {};
  Strips strips = {};
  int3 finished = nowhere;
  for (int tile = blockIdx.x / 2;; tile += gridDim.x / 2) {
    const bool only_sending = tile >= tile_count<Pass>(a);
    const int steps = only_sending ? 0 : tiles_along(a.dim, kBox);
    int3 current = only_sending ? nowhere : locate<Pass>(a, tile);
    current.y += out.warpgroup * kBox;
    const auto advance = [&](int first, int last) {
      multiply<T, kTile, true, Pass::kWeightIsKMajor>(sums, stage, out.warpgroup, first, min(last, steps));
    };
    const auto start_of = [&](int phase) { return 1 + (steps - 1) * phase / Pass::kPhases; };
    advance(0, 1);
#pragma unroll
    for (int phase = 0; phase < Pass::kPhases; ++phase) {
      Pass::run(phase, maps, out, strips, finished, current);
      advance(start_of(phase), start_of(phase + 1));
    }
    wait_for_products<0>();
    settle(sums);
    if (only_sending) return;

    stage.release_previous();
#pragma unroll
    for (int w = 0; w < 64; ++w)
      strips[w / 16][w / 4 % 4][w % 4] = Pack<T, 2>::rounded({sums[2 * w], sums[2 * w + 1]}).words[0];
    finished = current;
  }
}

template <class T, class Pass>
__global__ void __cluster_dims__(2, 1, 1) __launch_bounds__(kThreads, 1)
    gated_matmul_kernel(const __grid_constant__ Maps maps, const __grid_constant__ Args a) {
  run_pipeline([&](Stage stage) { produce<Pass>(a, maps, stage); },
               [&](Stage stage, Outboxes out) { consume<T, Pass>(a, maps, stage, out); });
}

template <class T, class U>
void launch_as(const Args& a, Stream stream) {
  const auto half = [&](void* data, int which) {
    return tensor_map(static_cast<T*>(data) + which * a.width, 1, a.rows, a.width, /*gap=*/a.width);
  };
  Maps maps{.x = tensor_map(a.x, 1, a.rows, a.dim), .gate = half(a.gate_up, 0), .up = half(a.gate_up, 1)};
  if (a.backward) {
    maps.weight = tensor_map(a.weight, 1, a.dim, a.width);
    for (const int which : {0, 1}) maps.out[which] = half(a.out, which);
    launch_pipeline(gated_matmul_kernel<T, Backward<T, U>>, tile_count<Backward<T, U>>(a), stream, maps, a);
  } else {
    maps.weight = tensor_map(a.weight, 2, a.width, a.dim);
    maps.out[0] = tensor_map(a.out, 1, a.rows, a.width);
    launch_pipeline(gated_matmul_kernel<T, Forward<T, U>>, tile_count<Forward<T, U>>(a), stream, maps, a);
  }
}

template <class U>
void launch_with(const Args& a, Stream stream) {
  a.dtype == Dtype::kFloat16 ? launch_as<__half, U>(a, stream) : launch_as<__nv_bfloat16, U>(a, stream);
}

}  // namespace

void launch_gated_matmul(const Args& a, Stream stream) {
  a.function == Nonlinearity::kSilu ? launch_with<Swiglu>(a, stream)
                                    : launch_with<Unit<Nonlinearity::kGeluTanh>>(a, stream);
}

}  // namespace rhea::kernels
