// The epilogues of products in FP8. Those of the gated units quantize what they make, for the products that follow.
#pragma once

#include "rhea/kernels/activation/swiglu.cuh"
#include "rhea/kernels/float8/quantizer.cuh"
#include "rhea/kernels/gemm/gated/epilogues.cuh"

namespace rhea::kernels::hopper {

template <class Maps>
struct WithUnits : Maps {
  const Float8Range *x_range, *weight_range;
};

/// An epilogue for 16-bit operands, put behind a product of codes. It sees the sums times the two operands' units.
template <class Base>
struct OfCodes : Base {
  using Operand = E4m3;
  static constexpr bool kXIsKMajor = true, kWeightIsKMajor = true;

  float unit = 1;

  __device__ static int3 weight_corner(int column, int box, int k) {
    const int3 corner = Base::weight_corner(column, box, k);
    return Base::kWeightIsKMajor ? corner : mirrored(corner);
  }

  __device__ void begin(const auto& maps) { unit = maps.x_range->unit * maps.weight_range->unit; }

  __device__ void keep(const auto& maps, const Outboxes& out, const float (&sums)[128], Strips& strips,
                       int3 tile) const {
    float values[128];
#pragma unroll
    for (int i = 0; i < 128; ++i) values[i] = sums[i] * unit;
    Base::keep(maps, out, values, strips, tile);
  }
};

/// A box of 64 x 64 codes takes half an outbox. Like all FP8, its tensor map counts pairs.
constexpr uint32_t kCodeBoxBytes = kBoxBytes / 2;

inline CUtensorMap map_of_codes(const uint8_t* codes, uint64_t outer, uint64_t inner, uint64_t stride) {
  return tensor_map<3>(codes, {{{inner / 2, 1, kBox / 2}, {outer, stride / 2, kBox}, {1, stride / 2 * outer, 1}}});
}

template <bool Transposes = false>
__device__ int3 corner_in_codes(int3 at) {
  return Transposes ? int3{at.y / 2, at.x, 0} : int3{at.x / 2, at.y, 0};
}

__device__ inline uint32_t address_in_codes(uint32_t box, uint32_t row, uint32_t column) {
  return box + row * kBox + ((column / 16) ^ (row / 2 % 4)) * 16 + column % 16;
}

/// Two pairs of codes in a word. As plain shifts, the compiler would undo this and spend a register on each.
__device__ inline uint32_t join_pairs(uint32_t low, uint32_t high) {
  uint32_t word = 0;
  asm volatile("mov.b32 %0, {%1, %2};"
               : "=r"(word)
               : "h"(static_cast<uint16_t>(low)), "h"(static_cast<uint16_t>(high)));
  return word;
}

/// Writes a warp's 16 rows of a box. The low half of pair_at(p, w) has the codes of word w of piece p.
template <bool Transposes = false, class PairAt>
__device__ void write_codes(uint32_t box, const PairAt& pair_at) {
  const uint32_t row = Outboxes::row() + lane_of_warp() / 4;
  const uint32_t column = lane_of_warp() % 4 * 2;
  uint32_t first = Transposes ? address_in_codes(box, column, row) : address_in_codes(box, row, column);
  asm volatile("" : "+r"(first));  // Otherwise all addresses are computed once, and take more registers than there are.
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    const uint32_t pair = pair_at(i / 4, i % 4);
    if constexpr (Transposes) {
      const uint32_t to = first + i / 2 * 8 * kBox + i % 2 * 8;
      asm volatile("st.shared.b8 [%0], %1;\n st.shared.b8 [%0 + 64], %2;" ::"r"(to), "r"(pair), "r"(pair >> 8)
                   : "memory");
    } else {
      const uint32_t to = (first ^ i / 4 * 16) + i % 2 * 8 * kBox + i / 2 % 2 * 8;
      asm volatile("st.shared.b16 [%0], %1;" ::"r"(to), "r"(pair) : "memory");
    }
  }
}

/// `out` and `hidden` are maps of codes here, and in the backward pass `hidden` is transposed.
struct QuantizingMaps : WithUnits<GatedMaps> {
  CUtensorMap transposed[2];
  Float8Range *out_range, *hidden_range;
};

/// gate_up leaves in bf16, and the hidden units as codes.
template <bool Weighted>
struct QuantizingForward : OfCodes<GatedForward<__nv_bfloat16, Swiglu, Weighted>> {
  using Pair = Pack<__nv_bfloat16, 2>;

  Quantizer<> quantize;

  __device__ void begin(const QuantizingMaps& maps) {
    QuantizingForward::OfCodes::begin(maps);
    quantize = Quantizer(maps.out_range);
  }
  __device__ void end() const { quantize.report(); }

  __device__ void run(int phase, const QuantizingMaps& maps, const Outboxes& out, Strips& strips, int3 tile,
                      int3 next) {
    const int box = phase / 4;
    const int part = phase % 4;
    if (part < 2) return QuantizingForward::OfCodes::run(phase, maps, out, strips, tile, next);
    const Floats<2> weights = weights_of_lane<Weighted>(maps, tile);
#pragma unroll
    for (int i = 8 * (part - 2); i < 8 * (part - 1); ++i) {
      const Pair gate{strips[box][i / 4][i % 4]};
      const Pair up{strips[2 + box][i / 4][i % 4]};
      const float p = weights[i % 2];
      strips[box][i / 4][i % 4] = quantize(p * Swiglu(gate[0], up[0]).value(), p * Swiglu(gate[1], up[1]).value());
    }
    if (part == 2) return;
    send_box(out, box, maps.out[0], corner_in_codes({tile.x + box * kBox, tile.y, 0}),
             [&](uint32_t to) { write_codes(to, [&](int p, int w) { return strips[box][p][w]; }); });
  }
};

/// The phases are those of GatedBackward. In the registers, the codes of a gate's and an up's gradient together take
/// the place of their unit's. They leave both ways, and then the units' own codes leave transposed.
template <bool Weighted>
struct QuantizingBackward : OfCodes<GatedBackward<__nv_bfloat16, Swiglu, Weighted>> {
  using Pair = Pack<__nv_bfloat16, 2>;

  Quantizer<> quantize_grads, quantize_units;
  uint32_t units[kBox / kPiece][2] = {};  ///< Of one box, two pairs to a word.

  __device__ void begin(const QuantizingMaps& maps) {
    QuantizingBackward::OfCodes::begin(maps);
    quantize_grads = Quantizer(maps.out_range);
    quantize_units = Quantizer(maps.hidden_range);
  }
  __device__ void end() const {
    quantize_grads.report();
    quantize_units.report();
  }

  __device__ void differentiate(const Outboxes& out, int piece, Piece& grads, const Floats<2>& weights,
                                Floats<2>& sums) {
    Piece gates;
    Piece ups;
    read_piece(gates, out.box(0), out.row(), piece * kPiece);
    read_piece(ups, out.box(1), out.row(), piece * kPiece);
#pragma unroll
    for (int w = 0; w < 4; ++w) {
      const Pair grad{grads[w]};
      const Swiglu first(Pair{gates[w]}[0], Pair{ups[w]}[0]);
      const Swiglu second(Pair{gates[w]}[1], Pair{ups[w]}[1]);
      const float p = weights[w % 2];
      if constexpr (Weighted) sums[w % 2] += grad[0] * first.value() + grad[1] * second.value();
      grads[w] = join_pairs(quantize_grads(first.grad_gate(p * grad[0]), second.grad_gate(p * grad[1])),
                            quantize_grads(first.grad_up(p * grad[0]), second.grad_up(p * grad[1])));
      const uint32_t pair = quantize_units(p * first.value(), p * second.value());
      units[piece][w / 2] = w % 2 == 0 ? pair : join_pairs(units[piece][w / 2], pair);
    }
  }

  __device__ static void send_grads(const QuantizingMaps& maps, const Outboxes& out, int3 at, const Strip& strip) {
    sync_warpgroup(out.warpgroup);  // All have read their gates and ups.
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto pair_at = [&](int p, int w) { return strip[p][w] >> 16 * half; };
      write_codes(out.box(half), pair_at);
      write_codes<true>(out.box(half) + kCodeBoxBytes, pair_at);
    }
    publish_to_copies(out.warpgroup);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (out.leads()) store_box(maps.out[half], corner_in_codes(at), out.box(half));
      if (out.leads()) store_box(maps.transposed[half], corner_in_codes<true>(at), out.box(half) + kCodeBoxBytes);
    }
  }

  __device__ void run(int phase, const QuantizingMaps& maps, const Outboxes& out, Strips& strips, int3 tile,
                      int3 next) {
    const int box = phase / 4;
    const int part = phase % 4;
    const int3 at{tile.x + box * kBox, tile.y, 0};
    if (part == 0 && box > 0) {
      send_box(out, 0, maps.hidden, corner_in_codes<true>({at.x - kBox, at.y, 0}), [&](uint32_t to) {
        write_codes<true>(to, [&](int p, int w) { return units[p][w / 2] >> w % 2 * 16; });
      });
    }
    if (box == kBoxesAcross) return;
    if (part == min(box, 1)) this->request(maps, out, at, box + 1 < kBoxesAcross ? int3{at.x + kBox, at.y, 0} : next);
    if (part == 2) out.ready().wait(box % 2);
    if (part < 2) return;
    const Floats<2> weights = weights_of_lane<Weighted>(maps, tile);
    Floats<2> sums{};
#pragma unroll
    for (int p = 2 * part - 4; p < 2 * part - 2; ++p) differentiate(out, p, strips[box][p], weights, sums);
    if constexpr (Weighted) this->write_share(maps, at, part - 2, sums);
    if (part == 3) send_grads(maps, out, at, strips[box]);
  }
};

}  // namespace rhea::kernels::hopper
