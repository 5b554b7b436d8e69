#include "rhea/kernels/cross_entropy/caps.cuh"
#include "rhea/kernels/gemm/gemm.cuh"
#include "rhea/kernels/gemm/head/launch.h"

namespace rhea::kernels {
namespace {

using namespace hopper;
using Bf16 = __nv_bfloat16;
using Pair = Pack<Bf16, 2>;
using Args = HeadMatmulArgs;

static_assert(kHeadTile == kTile);

// c is a guess at a row's largest logit plus the first of these, and that logit may exceed c by the second. A row's
// factor then lies between e^-50 / vocabulary and e^30, which leaves fp32 room for the loss scale and for x.
constexpr float kHeadroom = 30, kMostExcess = 50;

constexpr int kRowsInBlock = 8;  // Of the small kernels, in which a warp takes a row.

__device__ int row_of_warp() { return static_cast<int>(blockIdx.x * kRowsInBlock + threadIdx.x / kWarp); }

__device__ void scale_row(Bf16* to, const Bf16* from, int dim, float factor) {
#pragma unroll 4
  for (int column = lane_of_warp() * kPack; column < dim; column += kWarp * kPack) {
    const auto x = load(from + column, dim - column);
    Floats<> scaled;
#pragma unroll
    for (int i = 0; i < kPack; ++i) scaled[i] = x[i] * factor;
    store(to + column, scaled, dim - column);
  }
}

__global__ void __launch_bounds__(kRowsInBlock* kWarp) scale_kernel(Bf16* x, const float* factors, int rows, int dim) {
  if (const int64_t row = row_of_warp(); row < rows) scale_row(x + row * dim, x + row * dim, dim, factors[row]);
}

/// A row without a label gets an infinite c, and so zeros.
template <class Cap>
__global__ void __launch_bounds__(kRowsInBlock* kWarp) guess_kernel(const __grid_constant__ Args a) {
  if (global_thread() < 3) a.counters[threadIdx.x] = 0;
  const int64_t row = row_of_warp();
  if (row >= a.rows) return;
  const int64_t label = a.labels[row];
  const bool has_label = label >= 0 && label < a.columns;
  float logit = 0;
#pragma unroll 4
  for (int column = lane_of_warp() * kPack; column < (has_label ? a.dim : 0); column += kWarp * kPack) {
    const auto x = load(static_cast<const Bf16*>(a.x) + row * a.dim + column, Plenty{});
    const auto w = load(static_cast<const Bf16*>(a.table) + label * a.dim + column, Plenty{});
#pragma unroll
    for (int i = 0; i < kPack; ++i) logit += x[i] * w[i];
  }
  logit = Pair::rounded({reduce_lanes(logit), 0})[0];
  if (lane_of_warp() == 0) a.shifts[row] = has_label ? Cap(a.cap)(logit).value + kHeadroom : INFINITY;
}

struct HeadMaps {
  CUtensorMap x, weight, out;
  Args args;
};

/// Writes slope * exp(z - c), where the slope is the cap's derivative. Each phase takes half a box.
template <class Cap>
struct Exponentials : Rounding<Bf16> {
  static constexpr int kPhases = 2 * kBoxesAcross;
  static constexpr bool kWeightIsKMajor = true;

  // For each of the lane's two rows.
  float shifts[2] = {}, sums[2];
  int labels[2] = {-1, -1};
  __nv_bfloat162 largest[2];

  __device__ static int3 weight_corner(int column, int box, int k) { return {k, column + box * kBox, 0}; }

  __device__ void keep(const HeadMaps& maps, const Outboxes& out, const float (&products)[128], Strips& strips,
                       int3 tile) {
    Rounding::keep(maps, out, products, strips, tile);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = row_of_lane(tile) + 8 * half;
      shifts[half] = row < maps.args.rows ? maps.args.shifts[row] : 0;
      labels[half] = row < maps.args.rows ? static_cast<int>(maps.args.labels[row]) : -1;
    }
  }

  /// `IsPlain` says that no column is a label, or lies past the vocabulary. Those are left out of the sums.
  template <bool IsPlain>
  __device__ void exponentiate(Piece& piece, const Args& a, int3 at) {
    const Cap cap(a.cap);
#pragma unroll
    for (int w = 0; w < 4; ++w) {
      const int half = w % 2, first = at.x + w / 2 * 8 + static_cast<int>(threadIdx.x % 4 * 2);
      Floats<2> logits{Pair{piece[w]}[0], Pair{piece[w]}[1]}, results;
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const auto [z, slope] = cap(logits[i]);
        float term = fast_exp2(z * kLog2E - shifts[half] * kLog2E);
        if (!IsPlain && (first + i == labels[half] || first + i >= a.columns)) {
          if (first + i < a.columns) a.label_logits[row_of_lane(at) + 8 * half] = logits[i];
          if (first + i >= a.columns) logits[i] = -INFINITY;
          term = 0;
        }
        sums[half] += term;
        results[i] = slope * term;
      }
      const uint32_t pair = IsPlain ? piece[w] : Pair::rounded(logits).words[0];
      largest[half] = __hmax2(largest[half], reinterpret_cast<const __nv_bfloat162&>(pair));
      piece[w] = Pair::rounded(results).words[0];
    }
  }

  __device__ void run(int phase, const HeadMaps& maps, const Outboxes& out, Strips& strips, int3 tile, int3 /*next*/) {
    const Args& a = maps.args;
    if (phase == 0) {
      sums[0] = sums[1] = 0;
      largest[0] = largest[1] = __float2bfloat162_rn(-INFINITY);
    }
    const int first = tile.x + phase * 2 * kPiece;
    const auto is_here = [&](int label) { return static_cast<unsigned>(label - first) < 2 * kPiece; };
    const bool is_plain = !__any_sync(~0U, is_here(labels[0]) || is_here(labels[1]) || first + 2 * kPiece > a.columns);
    Strip& strip = strips[phase / 2];
    if (is_plain) {
#pragma unroll
      for (int p = 0; p < 2; ++p) exponentiate<true>(strip[phase % 2 * 2 + p], a, {first + p * kPiece, tile.y, 0});
    } else {
#pragma unroll
      for (int p = 0; p < 2; ++p) exponentiate<false>(strip[phase % 2 * 2 + p], a, {first + p * kPiece, tile.y, 0});
    }
    if (phase % 2 == 1) send_strip(out, phase / 2, maps.out, {tile.x + phase / 2 * kBox, tile.y, 0}, strip);
    if (phase + 1 < kPhases) return;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float2 partial{reduce_lanes(sums[half], 4),
                           reduce_lanes(fmaxf(__low2float(largest[half]), __high2float(largest[half])), 4, Max{})};
      if (const int64_t row = row_of_lane(tile) + 8 * half; row < a.rows && threadIdx.x % 4 == 0)
        reinterpret_cast<float2*>(a.partials)[row * tiles_along(a.columns) + tile.x / kTile] = partial;
    }
  }
};

/// A matmul that has no tiles while `is_wanted` points at 0.
struct IfWanted : Whole {
  const int* is_wanted;  // May be null.

  template <class Epilogue>
  RHEA_HOST_DEVICE int most_tiles() const {
#ifdef __CUDA_ARCH__
    if (is_wanted != nullptr && __ldg(is_wanted) == 0) return 0;
#endif
    return Whole::most_tiles<Epilogue>();
  }
};

/// With p = softmax(z), the gradient is scale * slope * (p * (1 + 2 z_loss log_sum_exp) - one_hot(label)).
template <class Cap>
__global__ void __launch_bounds__(kRowsInBlock* kWarp) finish_kernel(const __grid_constant__ Args a, bool is_again) {
  const int64_t row = row_of_warp();
  if (row >= a.rows || (is_again && a.counters[0] == 0)) return;
  const int tiles = tiles_along(a.columns);
  float others = 0, largest = -INFINITY;
#pragma unroll 8
  for (int tile = lane_of_warp(); tile < tiles; tile += kWarp) {
    const float2 partial = reinterpret_cast<const float2*>(a.partials)[row * tiles + tile];
    others += partial.x;
    largest = fmaxf(largest, partial.y);
  }
  const Cap cap(a.cap);
  const float shift = a.shifts[row];
  others = reduce_lanes(others);
  largest = cap(reduce_lanes(largest, kWarp, Max{})).value;
  float factor = 0;
  if (lane_of_warp() == 0) {
    float loss = 0, log_sum_exp = 0;
    if (const int64_t label = a.labels[row]; label >= 0 && label < a.columns) {
      const auto [z, slope] = cap(a.label_logits[row]);
      const float own = expf(z - shift), total = others + own;
      loss = own > others ? log1pf(others / own) : logf(total) + (shift - z);
      log_sum_exp = z + loss;
      const float of_z = 2 * a.z_loss * log_sum_exp, of_p = copysignf(fmaxf(fabsf(1 + of_z), 1e-6F), 1 + of_z);
      factor = *a.grad_scale * of_p / total;
      static_cast<Bf16*>(a.out)[row * a.out_stride + label] = slope * (of_z * own - others) / of_p;
      if (!is_again && (largest > shift + kMostExcess || largest < shift - kHeadroom - 1)) {
        a.shifts[row] = largest;
        a.counters[0] = 1;
      }
    }
    a.losses[row] = loss;
    a.row_factors[row] = factor;
    if (a.z_losses != nullptr) a.z_losses[row] = log_sum_exp * log_sum_exp;
  }
  scale_row(static_cast<Bf16*>(a.scaled_x) + row * a.dim, static_cast<const Bf16*>(a.x) + row * a.dim, a.dim,
            __shfl_sync(~0U, factor, 0));
}

Grid grid_of_rows(int rows) { return {static_cast<unsigned>(ceil_div(rows, kRowsInBlock)), kRowsInBlock * kWarp}; }

}  // namespace

void launch_head_matmul(const Args& a, Stream stream) {
  const HeadMaps maps{tensor_map(a.x, 1, a.rows, a.dim), tensor_map(a.table, 1, a.columns, a.dim),
                      tensor_map(a.out, 1, a.rows, a.columns, a.out_stride - a.columns), a};
  dispatch_cap<Bf16>(a.cap, a.curve, [&]<class Cap>() {
    launch(guess_kernel<Cap>, grid_of_rows(a.rows), stream, a);
    for (const int run : {0, 1}) {
      const Numbered<IfWanted> tiles{{{a.rows, a.dim, a.columns}, run > 0 ? a.counters : nullptr},
                                     a.deals_tiles ? a.counters + 1 + run : nullptr};
      launch_gemm<Exponentials<Cap>>(maps, tiles, stream);
      launch(finish_kernel<Cap>, grid_of_rows(a.rows), stream, a, run > 0);
    }
  });
}

void launch_scale_rows(void* x, const float* factors, int rows, int dim, Stream stream) {
  launch(scale_kernel, grid_of_rows(rows), stream, static_cast<Bf16*>(x), factors, rows, dim);
}

}  // namespace rhea::kernels
