// The two products of an MLP that meet its gated units U, with the units as their epilogue.
#include "rhea/kernels/activation/unit.cuh"
#include "rhea/kernels/common/tiled_product.cuh"
#include "rhea/kernels/gated_matmul/launch.h"

namespace rhea::kernels {
namespace {

using namespace hopper;
using Args = GatedMatmulArgs;

struct Maps {
  CUtensorMap x, weight, gate, up, out[2], hidden;
  bool remakes_hidden;
};

/// A tile is 128 units' gates and then their ups. It sends out three boxes for every two of its own.
template <class T, class U>
struct Forward : RoundingPass<T> {
  static constexpr int kUnits = kTile / 2, kPhases = 8;
  static constexpr bool kWeightIsKMajor = true;

  __device__ static int3 weight_corner(int unit, int box, int k) { return {k, unit + box % 2 * kBox, box / 2}; }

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
    if (part == 0) send_strip(out, box, maps.gate, at, strips[box]);
    if (part == 1) send_strip(out, box + 1, maps.up, at, strips[2 + box]);
    if (part < 2) return;
#pragma unroll
    for (int p = 2 * part - 4; p < 2 * part - 2; ++p) activate(strips[box][p], strips[2 + box][p]);
    if (part == 3) send_strip(out, box, maps.out[0], at, strips[box]);
  }
};

/// A tile is the gradient of 256 units. For each of its boxes, the gates and ups arrive and their gradients replace
/// them. The units themselves take the place of their gradient in the registers, and leave before the next box arrives.
template <class T, class U>
struct Backward : RoundingPass<T> {
  static constexpr int kPhases = 17;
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

  __device__ static void differentiate(const Outboxes& out, int column, Piece& grads) {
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
      grads[w] = Pack<T, 2>::rounded({first.value(), second.value()}).words[0];
    }
    write_piece(gates, out.box(0), out.row(), column);
    write_piece(ups, out.box(1), out.row(), column);
  }

  __device__ static void run(int phase, const Maps& maps, const Outboxes& out, Strips& strips, int3 tile, int3 next) {
    const int box = phase / 4;
    const int part = phase % 4;
    const int3 at{tile.x + box * kBox, tile.y, 0};
    const bool sends_hidden = maps.remakes_hidden && box > 0;
    if (part == 0 && sends_hidden) send_strip(out, 0, maps.hidden, {at.x - kBox, at.y, 0}, strips[max(box - 1, 0)]);
    if (box == kBoxesAcross) return;
    if (part < 2 && part == (sends_hidden ? 1 : 0))
      request(maps, out, at, box + 1 < kBoxesAcross ? int3{at.x + kBox, at.y, 0} : next);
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

template <class T, class U>
void launch_as(const Args& a, Stream stream) {
  const auto half = [&](void* data, int which) {
    return tensor_map(static_cast<T*>(data) + which * a.width, 1, a.rows, a.width, /*gap=*/a.width);
  };
  Maps maps{.x = tensor_map(a.x, 1, a.rows, a.dim), .gate = half(a.gate_up, 0), .up = half(a.gate_up, 1)};
  const ProductShape shape{a.rows, a.dim, a.width, a.next_tile};
  if (a.backward) {
    maps.remakes_hidden = a.hidden != nullptr;
    if (maps.remakes_hidden) maps.hidden = tensor_map(a.hidden, 1, a.rows, a.width);
    maps.weight = tensor_map(a.weight, 1, a.dim, a.width);
    for (const int which : {0, 1}) maps.out[which] = half(a.out, which);
    launch_tiled_product<T, Backward<T, U>>(maps, shape, stream);
  } else {
    maps.weight = tensor_map(a.weight, 2, a.width, a.dim);
    maps.out[0] = tensor_map(a.out, 1, a.rows, a.width);
    launch_tiled_product<T, Forward<T, U>>(maps, shape, stream);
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
