// A block takes one query head. blockDim.x neighbouring lanes take a key at a time, and keep a running softmax of
// theirs.
#include <algorithm>
#include <bit>
#include <cfloat>

#include "rhea/kernels/common/cuda.cuh"
#include "rhea/kernels/decode/launch.h"

namespace rhea::kernels {
namespace {

constexpr int kThreads = 512, kInFlight = 4;
constexpr int kFewestLanes = 8, kMostGroups = kThreads / kFewestLanes;

/// Joins `count` softmaxes, of which part(i) gives the log-sum-exp and a channel of the result.
template <class Part>
__device__ float2 join(int count, const Part& part) {
  float largest = -FLT_MAX, sum = 0, value = 0;
  for (int i = 0; i < count; ++i) largest = fmaxf(largest, part(i).x);
  for (int i = 0; i < count; ++i) {
    const float weight = __expf(part(i).x - largest);
    sum += weight;
    value += weight * part(i).y;
  }
  return {largest + logf(sum), sum > 0 ? value / sum : 0};
}

template <class T>
__device__ void write_result(const DecodeArgs& a, int channel, float2 result) {
  a.out.at<T>(blockIdx.x / a.q.heads, 0, blockIdx.x % a.q.heads)[channel] = result.y;
  if (channel == 0) a.log_sum_exp[blockIdx.x] = result.x;
}

template <class T>
__global__ void __launch_bounds__(kThreads) decode_kernel(const __grid_constant__ DecodeArgs a) {
  const auto row = static_cast<int>(blockIdx.x / a.q.heads), head = static_cast<int>(blockIdx.x % a.q.heads);
  const int group = a.q.heads / a.k.heads, kv_head = head / group;
  const auto channel = static_cast<int>(threadIdx.x * kPack), place = static_cast<int>(a.places[row]);
  const auto q = load(a.q.at<T>(row, 0, head) + channel, a.q.size - channel);
  const auto read = [&](const HeadsView& own, const HeadsView& cache, int token) {
    return load((token < place ? cache.at<T>(row, token, kv_head) : own.at<T>(row, 0, kv_head)) + channel,
                own.size - channel);
  };
  if (head % group == 0 && blockIdx.y == 0 && threadIdx.y == 0) {
    store(a.keys.at<T>(row, place, kv_head) + channel, read(a.k, a.keys, place), a.k.size - channel);
    store(a.values.at<T>(row, place, kv_head) + channel, read(a.v, a.values, place), a.v.size - channel);
  }

  float largest = -FLT_MAX, sum = 0;
  Floats<> out{};
  const auto stride = static_cast<int>(blockDim.y * gridDim.y);
  for (int first = max(place + 1 - a.window, 0); first <= place; first += kInFlight * stride) {
    const int own = first + static_cast<int>(blockIdx.y * blockDim.y + threadIdx.y);
    Pack<T> k[kInFlight], v[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i)
      k[i] = read(a.k, a.keys, own + i * stride), v[i] = read(a.v, a.values, own + i * stride);
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      float score = 0;
#pragma unroll
      for (int c = 0; c < kPack; ++c) score += q[c] * k[i][c];
      score = reduce_lanes(score, static_cast<int>(blockDim.x)) * a.scale;
      if (a.softcap > 0) score = a.softcap * tanhf(score / a.softcap);
      if (own + i * stride > place) continue;
      const float before = largest;
      largest = fmaxf(largest, score);
      const float decay = __expf(before - largest), weight = __expf(score - largest);
      sum = sum * decay + weight;
#pragma unroll
      for (int c = 0; c < kPack; ++c) out[c] = out[c] * decay + weight * v[i][c];
    }
  }

  __shared__ float results[kThreads * kPack], log_sums[kMostGroups];
  const unsigned thread = threadIdx.y * blockDim.x + threadIdx.x;
#pragma unroll
  for (int c = 0; c < kPack; ++c) results[thread * kPack + c] = sum > 0 ? out[c] / sum : 0;
  if (threadIdx.x == 0) log_sums[threadIdx.y] = largest + logf(sum);
  __syncthreads();
  if (thread >= static_cast<unsigned>(a.v.size)) return;
  const float2 joined = join(static_cast<int>(blockDim.y),
                             [&](int i) { return float2{log_sums[i], results[i * blockDim.x * kPack + thread]}; });
  if (a.splits == 1) return write_result<T>(a, static_cast<int>(thread), joined);
  float* partial = a.partials + (int64_t{blockIdx.x} * a.splits + blockIdx.y) * (a.v.size + 1);
  partial[thread] = joined.y;
  if (thread == 0) partial[a.v.size] = joined.x;
}

template <class T>
__global__ void join_kernel(const __grid_constant__ DecodeArgs a) {
  write_result<T>(a, static_cast<int>(threadIdx.x), join(a.splits, [&](int i) {
                    const float* partial = a.partials + (int64_t{blockIdx.x} * a.splits + i) * (a.v.size + 1);
                    return float2{partial[a.v.size], partial[threadIdx.x]};
                  }));
}

}  // namespace

void launch_decode(const DecodeArgs& a, Stream stream) {
  const auto lanes =
      std::bit_ceil(static_cast<unsigned>(ceil_div(std::max({a.k.size, a.v.size, kFewestLanes * kPack}), kPack)));
  const auto heads = static_cast<unsigned>(a.q.batch * a.q.heads);
  dispatch(a.dtype, [&]<class T>() {
    launch(decode_kernel<T>, {dim3(heads, a.splits), dim3(lanes, kThreads / lanes)}, stream, a);
    if (a.splits > 1) launch(join_kernel<T>, {heads, static_cast<unsigned>(a.v.size)}, stream, a);
  });
}

}  // namespace rhea::kernels
