// A block takes a tile of 128 x 128 values from a source, and writes them in E4M3 as they lie, transposed, or both.
// A thread holds four rows of eight, so it can transpose bytes into words before shared memory transposes the words.
#include "rhea/kernels/activation/swiglu.cuh"
#include "rhea/kernels/float8/launch.h"
#include "rhea/kernels/float8/quantizer.cuh"
#include "rhea/kernels/multi_tensor/launcher.cuh"

namespace rhea::kernels {
namespace {

using Bf16 = __nv_bfloat16;
using Args = QuantizeArgs;

constexpr int kTile = 128;
constexpr int kThreads = 256;
constexpr int kRows = 4;
constexpr int kThreadsAcross = kTile / kPack;

__device__ Pack<Bf16> read(const void* data, int64_t index) {
  return *reinterpret_cast<const Pack<Bf16>*>(static_cast<const Bf16*>(data) + index);
}

struct Plain {
  static constexpr int kResults = 1;
  Pack<Bf16> x;

  __device__ static Plain at(const Args& a, int64_t row, int64_t column) {
    return {read(a.x, row * a.columns + column)};
  }
  __device__ float value(int /*result*/, int i) const { return x[i]; }
};

/// These are only moved.
struct Codes {
  static constexpr int kResults = 1;
  uint2 bytes;

  __device__ static Codes at(const Args& a, int64_t row, int64_t column) {
    if (a.index != nullptr) row = a.index[row];
    return {row < 0 ? uint2{}
                    : *reinterpret_cast<const uint2*>(static_cast<const uint8_t*>(a.x) + row * a.columns + column)};
  }
};

struct Normed {
  static constexpr int kResults = 1;
  Pack<Bf16> x, weight;
  float inverse_rms;

  __device__ static Normed at(const Args& a, int64_t row, int64_t column) {
    return {read(a.x, row * a.columns + column), read(a.other, column), a.inverse_rms[row]};
  }
  __device__ float value(int /*result*/, int i) const { return x[i] * inverse_rms * weight[i]; }
};

struct Gated {
  static constexpr int kResults = 1;
  Pack<Bf16> gate, up;

  __device__ static Gated at(const Args& a, int64_t row, int64_t column) {
    return {read(a.x, 2 * row * a.columns + column), read(a.x, (2 * row + 1) * a.columns + column)};
  }
  __device__ float value(int /*result*/, int i) const { return Swiglu(gate[i], up[i]).value(); }
};

struct GatedBackward {
  static constexpr int kResults = 3;
  Gated input;
  Pack<Bf16> grad;

  __device__ static GatedBackward at(const Args& a, int64_t row, int64_t column) {
    return {Gated::at(a, row, column), read(a.other, row * a.columns + column)};
  }
  __device__ float value(int result, int i) const {
    const Swiglu unit(input.gate[i], input.up[i]);
    return result == 0 ? unit.grad_gate(grad[i]) : result == 1 ? unit.grad_up(grad[i]) : unit.value();
  }
};

/// A tile's transpose: for each column, its rows in words of four. Runs of four words trade places to spare the banks.
struct alignas(16) Transposed {
  uint32_t words[kTile][kTile / kRows];

  __device__ uint32_t& at(unsigned column, unsigned word) { return words[column][word ^ (column / kPack % 8 * 4)]; }

  /// Takes four rows of four bytes.
  __device__ void put(unsigned column, unsigned word, uint32_t r0, uint32_t r1, uint32_t r2, uint32_t r3) {
    const uint32_t low01 = __byte_perm(r0, r1, 0x5140);
    const uint32_t low23 = __byte_perm(r2, r3, 0x5140);
    const uint32_t high01 = __byte_perm(r0, r1, 0x7362);
    const uint32_t high23 = __byte_perm(r2, r3, 0x7362);
    at(column, word) = __byte_perm(low01, low23, 0x5410);
    at(column + 1, word) = __byte_perm(low01, low23, 0x7632);
    at(column + 2, word) = __byte_perm(high01, high23, 0x5410);
    at(column + 3, word) = __byte_perm(high01, high23, 0x7632);
  }

  __device__ void write(const Args& a, uint8_t* out, int64_t first_row, int64_t first_column) {
    constexpr int kVectors = kTile / sizeof(uint4);
#pragma unroll
    for (unsigned index = threadIdx.x; index < kTile * kVectors; index += kThreads) {
      const int64_t column = first_column + index / kVectors;
      const int64_t row = first_row + index % kVectors * sizeof(uint4);
      if (column < a.columns && row < a.rows) {
        *reinterpret_cast<uint4*>(out + column * a.rows + row) =
            *reinterpret_cast<uint4*>(&at(index / kVectors, index % kVectors * 4));
      }
    }
  }
};

template <class Source, class Quantize>
__device__ uint2 codes_of(const Source& source, int result, Quantize& quantize) {
  if constexpr (std::is_same_v<Source, Codes>) {
    return source.bytes;
  } else {
    Floats<> values;
#pragma unroll
    for (int i = 0; i < kPack; ++i) values[i] = source.value(result, i);
    return quantize(values);
  }
}

template <class Source, class Quantize>
__device__ void quantize_rows(const Args& a, int64_t row, int64_t column, Quantize* quantizers, Transposed* tiles) {
  Source sources[kRows];
#pragma unroll
  for (int r = 0; r < kRows; ++r) sources[r] = Source::at(a, min(row + r, a.rows - 1), column);
  uint2 codes[Source::kResults][kRows];
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
#pragma unroll
    for (int t = 0; t < Source::kResults; ++t) {
      codes[t][r] = codes_of(sources[r], t, quantizers[t]);
      const Float8Target& target = a.targets[t];
      if (target.plain != nullptr && row + r < a.rows)
        *reinterpret_cast<uint2*>(target.plain + (row + r) * target.plain_stride + column) = codes[t][r];
    }
  }
#pragma unroll
  for (int t = 0; t < Source::kResults; ++t) {
    if (a.targets[t].transposed == nullptr) continue;
    const auto& c = codes[t];
    tiles[t].put(column % kTile, row % kTile / kRows, c[0].x, c[1].x, c[2].x, c[3].x);
    tiles[t].put(column % kTile + 4, row % kTile / kRows, c[0].y, c[1].y, c[2].y, c[3].y);
  }
}

template <class Source, class Quantize = Quantizer<>>
__global__ void __launch_bounds__(kThreads, Source::kResults == 1 ? 4 : 3)
    quantize_kernel(const __grid_constant__ Args a) {
  __shared__ Transposed tiles[Source::kResults];
  const auto across = static_cast<unsigned>(ceil_div(a.columns, kTile));
  const int64_t first_row = int64_t{blockIdx.x / across} * kTile;
  const int64_t first_column = int64_t{blockIdx.x % across} * kTile;
  const int64_t column = first_column + threadIdx.x % kThreadsAcross * kPack;
  if (a.end != nullptr && first_row >= *a.end) return;
  Quantize quantizers[] = {Quantize(a.targets[0].range), Quantize(a.targets[1].range), Quantize(a.targets[2].range)};
#pragma unroll 1
  for (unsigned r = threadIdx.x / kThreadsAcross * kRows; r < kTile; r += kThreads / kThreadsAcross * kRows) {
    if (first_row + r < a.rows && column < a.columns)
      quantize_rows<Source>(a, first_row + r, column, quantizers, tiles);
  }
  __syncthreads();
#pragma unroll
  for (int t = 0; t < Source::kResults; ++t) {
    if (a.targets[t].transposed != nullptr) tiles[t].write(a, a.targets[t].transposed, first_row, first_column);
  }
#pragma unroll
  for (int t = 0; t < Source::kResults; ++t) {
    if constexpr (!std::is_same_v<Source, Codes>) quantizers[t].report();
  }
}

struct Requantize {
  using Slot = CodesSlot;
  bool only_new_units;

  __device__ void operator()(const Slot& slot, const Chunk& chunk) const {
    if (only_new_units && slot.range->is_new == 0) return;
    ChunkPacks<Bf16> weights;
    chunk.load_all(slot.weights, weights);
#pragma unroll
    for (int p = 0; p < kChunkPacks; ++p) {
      if (chunk.pack_index(p) < chunk.end) store_codes(slot.codes + chunk.pack_index(p), weights[p], slot.range);
    }
  }
};

}  // namespace

void launch_requantize(std::span<const CodesSlot> slots, bool only_new_units, Stream stream) {
  launch_multi_tensor(Requantize{only_new_units}, slots, stream);
}

void launch_quantize(const Args& args, Stream stream) {
  const auto kernel = args.source == Args::Source::kPlain         ? quantize_kernel<Plain>
                      : args.source == Args::Source::kPlainToE5m2 ? quantize_kernel<Plain, Quantizer<__NV_E5M2>>
                      : args.source == Args::Source::kCodes       ? quantize_kernel<Codes>
                      : args.source == Args::Source::kNormed      ? quantize_kernel<Normed>
                      : args.source == Args::Source::kSwiglu      ? quantize_kernel<Gated>
                                                                  : quantize_kernel<GatedBackward>;
  const auto blocks = static_cast<unsigned>(ceil_div(args.rows, kTile) * ceil_div(args.columns, kTile));
  launch(kernel, {blocks, kThreads}, stream, args);
}

}  // namespace rhea::kernels
