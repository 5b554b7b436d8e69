// One warp handles a token. Lane l has experts l, l + 32 and so on, and choice number l.
#include <algorithm>

#include "rhea/kernels/common/cuda.cuh"
#include "rhea/kernels/top_experts/launch.h"

namespace rhea::kernels {
namespace {

using Args = TopExpertsArgs;

/// A positive integer that orders as the value does, with NaN highest and ties going to the lower index.
__device__ uint64_t key_of(float value, int index) {
  const uint32_t bits = __float_as_uint(value);
  const uint32_t ordered = isnan(value) ? ~0U : bits >> 31 == 0 ? bits | 1U << 31 : ~bits;
  return uint64_t{ordered} << 32 | static_cast<uint32_t>(INT32_MAX - index);
}

__device__ int index_of(uint64_t key) { return INT32_MAX - static_cast<int>(key & INT32_MAX); }

__device__ uint64_t highest_in_warp(uint64_t key) {
  const uint32_t high = __reduce_max_sync(~0U, static_cast<uint32_t>(key >> 32));
  return uint64_t{high} << 32 | __reduce_max_sync(~0U, key >> 32 == high ? static_cast<uint32_t>(key) : 0U);
}

__device__ void write_scores(const Args& a, const float* logits, float* scores) {
  if (a.rule.sigmoid) {
    for (int e = lane_of_warp(); e < a.experts; e += kWarp) scores[e] = 1 / (1 + expf(-logits[e]));
    return;
  }
  float largest = -INFINITY;
  for (int e = lane_of_warp(); e < a.experts; e += kWarp) largest = fmaxf(largest, logits[e]);
  largest = reduce_lanes(largest, kWarp, Max{});
  float sum = 0;
  for (int e = lane_of_warp(); e < a.experts; e += kWarp) sum += expf(logits[e] - largest);
  sum = reduce_lanes(sum);
  for (int e = lane_of_warp(); e < a.experts; e += kWarp) scores[e] = expf(logits[e] - largest) / sum;
}

/// A bit for each group that the token may choose from.
__device__ uint32_t best_groups(const Args& a, const float* scores, int group_size) {
  if (a.rule.best_groups == a.rule.groups) return ~0U;
  float best = -INFINITY;
  float second = -INFINITY;
  for (int e = lane_of_warp() * group_size; e < min((lane_of_warp() + 1) * group_size, a.experts); ++e) {
    const float score = scores[e] + a.bias[e];
    second = fmaxf(second, fminf(best, score));
    best = fmaxf(best, score);
  }
  const uint64_t own = key_of(best + second, lane_of_warp());
  int better = 0;
  for (int group = 0; group < a.rule.groups; ++group) better += static_cast<int>(__shfl_sync(~0U, own, group) > own);
  return __ballot_sync(~0U, better < a.rule.best_groups);
}

__global__ void forward_kernel(Args a) {
  const int64_t token = global_thread() / kWarp;
  if (token >= a.tokens) return;
  float* scores = a.scores + token * a.experts;
  write_scores(a, a.logits + token * a.experts, scores);
  __syncwarp();

  const int group_size = a.experts / static_cast<int>(a.rule.groups);
  const uint32_t groups = best_groups(a, scores, group_size);
  uint64_t last = UINT64_MAX;
  int id = 0;
  for (int k = 0; k < a.rule.top_k; ++k) {
    uint64_t next = 0;
    for (int e = lane_of_warp(); e < a.experts; e += kWarp) {
      const uint64_t key = key_of(scores[e] + a.bias[e], e);
      if (key < last && key > next && (groups == ~0U || (groups >> e / group_size & 1) != 0)) next = key;
    }
    last = highest_in_warp(next);
    if (lane_of_warp() == k) id = index_of(last);
  }

  const bool has_choice = lane_of_warp() < a.rule.top_k;
  const float score = has_choice ? scores[id] : 0;
  const float sum = a.rule.normalises ? reduce_lanes(score) + ChoiceRule::kTiny : 1;
  if (!has_choice) return;
  a.ids[token * a.rule.top_k + lane_of_warp()] = id;
  a.weights[token * a.rule.top_k + lane_of_warp()] = score / sum * static_cast<float>(a.rule.scale);
}

__device__ void differentiate(const Args& a, int64_t token, int* counts) {
  const float* scores = a.scores + token * a.experts;
  float* out = a.grad_logits + token * a.experts;
  const bool has_choice = lane_of_warp() < a.rule.top_k;
  const int id = has_choice ? static_cast<int>(a.ids[token * a.rule.top_k + lane_of_warp()]) : 0;
  const float score = has_choice ? scores[id] : 0;
  float grad =
      has_choice ? a.grad_weights[token * a.rule.top_k + lane_of_warp()] * static_cast<float>(a.rule.scale) : 0;
  if (a.rule.normalises) {
    const float sum = reduce_lanes(score) + ChoiceRule::kTiny;
    grad = (grad - reduce_lanes(grad * score) / sum) / sum;
  }

  // `out` first holds the scores' gradient.
  for (int e = lane_of_warp(); e < a.experts; e += kWarp)
    out[e] = a.grad_scores != nullptr ? a.grad_scores[token * a.experts + e] : 0;
  __syncwarp();
  if (has_choice) {
    out[id] += grad;
    atomicAdd(counts + id, 1);
  }
  __syncwarp();
  float mean = 0;
  for (int e = lane_of_warp(); e < a.experts; e += kWarp) mean += out[e] * scores[e];
  mean = reduce_lanes(mean);
  for (int e = lane_of_warp(); e < a.experts; e += kWarp)
    out[e] = scores[e] * (a.rule.sigmoid ? out[e] * (1 - scores[e]) : out[e] - mean);
}

/// A block counts many tokens' choices before it adds to the load. Sums of whole numbers are the same in any order.
__global__ void backward_kernel(Args a) {
  __shared__ int counts[Args::kMostExperts];
  for (unsigned e = threadIdx.x; e < a.experts; e += blockDim.x) counts[e] = 0;
  __syncthreads();
  for (int64_t token = global_thread() / kWarp; token < a.tokens; token += gridDim.x * blockDim.x / kWarp)
    differentiate(a, token, counts);
  __syncthreads();
  for (unsigned e = threadIdx.x; e < a.experts; e += blockDim.x) {
    if (counts[e] > 0) atomicAdd(a.load + e, static_cast<double>(counts[e]));
  }
}

}  // namespace

void launch_top_experts(const Args& args, Stream stream) {
  launch(forward_kernel, flat_grid(args.tokens * kWarp), stream, args);
}

void launch_top_experts_backward(const Args& args, Stream stream) {
  Grid grid = flat_grid(args.tokens * kWarp);
  grid.blocks.x = std::min<unsigned>(grid.blocks.x, 4 * device_attribute(cudaDevAttrMultiProcessorCount));
  launch(backward_kernel, grid, stream, args);
}

}  // namespace rhea::kernels
