// A thread walks along a run of tokens, and keeps the last few of its channels in registers.
#include "rhea/kernels/activation/swiglu.cuh"
#include "rhea/kernels/common/cuda.cuh"
#include "rhea/kernels/short_conv/launch.h"

namespace rhea::kernels {
namespace {

constexpr int kThreads = 128, kReach = kFusedTaps - 1;
constexpr int kInFlight = 8;  // Tokens that are loaded before the first is used.

using Channels = Floats<kConvChannels>;

template <class T>
struct Walker {
  const ShortConvArgs& a;
  int channel, batch, first, end;
  Channels weights[kFusedTaps];      // By their distance from the token.
  Channels window[kFusedTaps] = {};  // x at those distances, or 0 before the document.

  __device__ explicit Walker(const ShortConvArgs& args) : a(args) {
    const auto across = static_cast<unsigned>(ceil_div(a.x.size, kThreads * kConvChannels));
    const auto run = static_cast<int>(blockIdx.x / across);
    channel = static_cast<int>(blockIdx.x % across * kThreads + threadIdx.x) * kConvChannels;
    batch = run / a.runs;
    first = run % a.runs * a.run;
    end = min(first + a.run, a.x.length);
#pragma unroll
    for (int j = 0; j < kFusedTaps; ++j) {
#pragma unroll
      for (int c = 0; c < kConvChannels; ++c) {
        const T* taps = static_cast<const T*>(a.weight) + int64_t{channel + c} * a.taps;
        weights[j][c] = j < a.taps && c < left() ? static_cast<float>(taps[a.taps - 1 - j]) : 0;
      }
    }
  }

  __device__ int left() const { return a.x.size - channel; }

  /// `Whole` says that each token's channels are one aligned pack, so that no load needs a branch.
  template <bool Whole>
  __device__ auto count() const {
    if constexpr (Whole) return Plenty{};
    if constexpr (!Whole) return left();
  }

  /// A token outside the sequence reads as the nearest one in it.
  __device__ int nearest(int token) const { return min(max(token, 0), a.x.length - 1); }
  __device__ T* place(const HeadsView& x, int token) const { return x.at<T>(batch, token, 0) + channel; }

  /// Starts a later batch of tokens on its way to the L2 cache. Eight neighbouring lanes share a line, and take a token
  /// each.
  __device__ void prefetch(const HeadsView& x, int start) const {
    const int token = min(start + kInFlight + static_cast<int>(threadIdx.x % kInFlight), end - 1);
    prefetch_to_l2(place(x, token));
  }

  __device__ int position(int token) const {
    return token - (a.starts != nullptr ? a.starts[int64_t{batch} * a.x.length + nearest(token)] : 0);
  }

  /// Moves on by one token, and returns its sums.
  __device__ Channels advance(const Pack<T, kConvChannels>& x, int position) {
    Channels sums{};
#pragma unroll
    for (int j = kReach; j >= 0; --j) {
#pragma unroll
      for (int c = 0; c < kConvChannels; ++c) {
        window[j][c] = j == 0 ? x[c] : position > 0 ? window[j - 1][c] : 0;
        sums[c] += weights[j][c] * window[j][c];
      }
    }
    return sums;
  }
};

template <class T, bool Whole>
__global__ void __launch_bounds__(kThreads, 8) conv_kernel(const __grid_constant__ ShortConvArgs a) {
  Walker<T> w(a);
  if (w.left() <= 0) return;
  for (int start = w.first - kReach; start < w.end; start += kInFlight) {
    Pack<T, kConvChannels> x[kInFlight];
    int positions[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      x[i] = load<kConvChannels>(w.place(a.x, w.nearest(start + i)), w.template count<Whole>());
      positions[i] = w.position(start + i);
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      Channels y = w.advance(x[i], positions[i]);
#pragma unroll
      for (float& sum : y.values) sum *= squash(sum);
      if (start + i >= w.first && start + i < w.end) store(w.place(a.out, start + i), y, w.template count<Whole>());
    }
  }
}

/// A token's gradient is complete once the kReach tokens after it have added theirs.
template <class T, bool Whole>
__global__ void __launch_bounds__(kThreads, 4)
    conv_backward_kernel(const __grid_constant__ ShortConvArgs a, const __grid_constant__ HeadsView grad,
                         float* partials) {
  Walker<T> w(a);
  if (w.left() <= 0) return;
  Channels grad_weights[kFusedTaps] = {}, pending[kFusedTaps] = {};
  for (int start = w.first - kReach; start < w.end + kReach; start += kInFlight) {
    Pack<T, kConvChannels> x[kInFlight], grad_y[kInFlight];
    int positions[kInFlight];
    w.prefetch(a.x, start);
    w.prefetch(grad, start);
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      x[i] = load<kConvChannels>(w.place(a.x, w.nearest(start + i)), w.template count<Whole>());
      grad_y[i] = load<kConvChannels>(w.place(grad, w.nearest(start + i)), w.template count<Whole>());
      positions[i] = start + i < a.x.length ? w.position(start + i) : -1;
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int token = start + i;
      const Channels sums = w.advance(x[i], positions[i]);
#pragma unroll
      for (int c = 0; c < kConvChannels; ++c) {
        const float grad_sum = Swiglu(sums[c], 1).grad_gate(grad_y[i][c]);
#pragma unroll
        for (int j = kReach; j >= 0; --j) {
          pending[j][c] = j > 0 ? pending[j - 1][c] : 0;
          if (positions[i] >= j) pending[j][c] += w.weights[j][c] * grad_sum;
          if (token >= w.first && token < w.end) grad_weights[j][c] += w.window[j][c] * grad_sum;
        }
      }
      if (token - kReach >= w.first && token - kReach < w.end)
        store(w.place(a.out, token - kReach), pending[kReach], w.template count<Whole>());
    }
  }
  partials += (int64_t{w.batch} * a.runs + w.first / a.run) * a.taps * a.x.size + w.channel;
#pragma unroll
  for (int j = 0; j < kFusedTaps; ++j) {
    if (j < a.taps) store(partials + int64_t{a.taps - 1 - j} * a.x.size, grad_weights[j], w.left());
  }
}

Grid grid_of(const ShortConvArgs& a) {
  return {static_cast<unsigned>(ceil_div(a.x.size, kThreads * kConvChannels) * a.x.batch * a.runs), kThreads};
}

template <class T>
bool has_whole_packs(const HeadsView& x) {
  return (x.size | x.token_stride | x.batch_stride) % kConvChannels == 0 &&
         reinterpret_cast<uintptr_t>(x.data) % sizeof(Pack<T, kConvChannels>) == 0;
}

}  // namespace

void launch_short_conv(const ShortConvArgs& args, Stream stream) {
  dispatch(args.dtype, [&]<class T>() {
    const bool is_whole = has_whole_packs<T>(args.x) && has_whole_packs<T>(args.out);
    launch(is_whole ? conv_kernel<T, true> : conv_kernel<T, false>, grid_of(args), stream, args);
  });
}

void launch_short_conv_backward(const ShortConvArgs& args, const HeadsView& grad, float* weight_partials,
                                Stream stream) {
  dispatch(args.dtype, [&]<class T>() {
    const bool is_whole = has_whole_packs<T>(args.x) && has_whole_packs<T>(args.out) && has_whole_packs<T>(grad);
    launch(is_whole ? conv_backward_kernel<T, true> : conv_backward_kernel<T, false>, grid_of(args), stream, args, grad,
           weight_partials);
  });
}

}  // namespace rhea::kernels
