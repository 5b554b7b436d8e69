// One block per row. The first pass keeps as much of the row as fits in shared memory, so that the logits are read
// from device memory once and written once.
#include <algorithm>
#include <cfloat>

#include "rhea/kernels/cross_entropy/caps.cuh"
#include "rhea/kernels/cross_entropy/launch.h"

namespace rhea::kernels {
namespace {

constexpr int kMaxThreads = 1024;
constexpr int kLoadsInFlight = 4;

template <class T, class Cap>
__device__ float row_log_sum_exp(const T* row, int columns, const Cap& cap, Pack<T>* cache, int cached_packs) {
  const int threads = static_cast<int>(blockDim.x);
  float largest = -FLT_MAX;
  float sum = 0;  // Of exp(logit - largest).
  for (int first = static_cast<int>(threadIdx.x); first * kPack < columns; first += kLoadsInFlight * threads) {
    Pack<T> packs[kLoadsInFlight];
#pragma unroll
    for (int j = 0; j < kLoadsInFlight; ++j) {
      const int column = (first + j * threads) * kPack;
      packs[j] = load(row + column, columns - column);
    }
#pragma unroll
    for (int j = 0; j < kLoadsInFlight; ++j) {
      const int index = first + j * threads;
      const int left = columns - index * kPack;
      if (left <= 0) break;
      if (index < cached_packs) cache[index] = packs[j];
      const float before = largest;
      Floats<> logits;
#pragma unroll
      for (int i = 0; i < kPack; ++i) {
        logits[i] = i < left ? cap(packs[j][i]).value : -INFINITY;
        largest = fmaxf(largest, logits[i]);
      }
      sum *= __expf(before - largest);
#pragma unroll
      for (int i = 0; i < kPack; ++i) sum += __expf(logits[i] - largest);
    }
  }
  const float overall = reduce_row(largest, Max{});
  return overall + logf(reduce_row(sum * __expf(largest - overall)));
}

template <class T, class Cap>
__global__ void __launch_bounds__(kMaxThreads) cross_entropy_kernel(CrossEntropyArgs a, int cached_packs) {
  extern __shared__ uint4 shared[];
  auto* cache = reinterpret_cast<Pack<T>*>(shared);  // Each thread reads back only what it wrote.
  T* row = static_cast<T*>(a.logits) + blockIdx.x * a.row_stride;
  const Cap cap(a.cap);
  const float log_sum_exp =
      a.log_sum_exp != nullptr ? a.log_sum_exp[blockIdx.x] : row_log_sum_exp(row, a.columns, cap, cache, cached_packs);
  if (a.labels == nullptr) {
    if (threadIdx.x == 0) a.out[blockIdx.x] = log_sum_exp;
    return;
  }

  const int64_t label = a.labels[blockIdx.x];
  const bool here = label >= a.first_id && label < a.first_id + a.columns;
  const int target = here ? static_cast<int>(label - a.first_id) : -1;
  // The thread that will overwrite the target's logit is the one to read it.
  if (threadIdx.x == (here ? target / kPack % blockDim.x : 0)) {
    a.out[blockIdx.x] = here ? log_sum_exp - cap(static_cast<float>(row[target])).value : 0;
    if (a.z_losses != nullptr) a.z_losses[blockIdx.x] = here ? log_sum_exp * log_sum_exp : 0;
  }
  if (a.grad_scale == nullptr) return;

  // With p = softmax(capped logits), the gradient is scale * slope * (p * (1 + 2 z_loss log_sum_exp) - one_hot(label)).
  const float scale = label < 0 ? 0 : *a.grad_scale;
  const float of_p = 1 + 2 * a.z_loss * log_sum_exp;
  for (int index = static_cast<int>(threadIdx.x); index * kPack < a.columns; index += static_cast<int>(blockDim.x)) {
    const int column = index * kPack;
    const Pack<T> logits = index < cached_packs ? cache[index] : load(row + column, a.columns - column);
    Floats<> grad;
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      const auto [z, slope] = cap(logits[i]);
      grad[i] = scale * slope * (of_p * __expf(z - log_sum_exp) - (column + i == target ? 1.0F : 0.0F));
    }
    store(row + column, grad, a.columns - column);
  }
}

}  // namespace

void launch_cross_entropy(const CrossEntropyArgs& args, Stream stream) {
  dispatch(args.dtype, [&]<class T>() {
    constexpr int kStaticShared = 1024;
    void (*kernel)(CrossEntropyArgs, int) = nullptr;
    dispatch_cap<T>(args.cap, args.curve, [&]<class Cap>() { kernel = cross_entropy_kernel<T, Cap>; });
    const int limit = device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin) - kStaticShared;
    check_cuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, limit));
    const int64_t packs = ceil_div(args.columns, kPack);
    const bool two_passes = args.grad_scale != nullptr && args.log_sum_exp == nullptr;
    const int64_t cached = two_passes ? std::min<int64_t>(packs, limit / sizeof(Pack<T>)) : 0;
    const size_t bytes = cached * sizeof(Pack<T>);
    const bool fills_multiprocessor = 2 * bytes > static_cast<size_t>(limit);
    const unsigned threads = std::clamp<int64_t>(round_up(packs / kLoadsInFlight, kWarp), kWarp,
                                                 fills_multiprocessor ? kMaxThreads : kMaxThreads / 2);
    launch(kernel, {static_cast<unsigned>(args.rows), threads, bytes}, stream, args, static_cast<int>(cached));
  });
}

}  // namespace rhea::kernels
