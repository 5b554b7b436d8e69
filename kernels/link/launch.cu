#include "rhea/kernels/common/cuda.cuh"
#include "rhea/kernels/link/launch.h"

namespace rhea::kernels {
namespace {

constexpr int kThreads = 512;
constexpr int kSharedBytes = 80 << 10;  // Unused. Like NCCL's, it keeps a product's block off the multiprocessor.

__device__ int64_t clock_nanoseconds() {
  int64_t time = 0;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
}

/// to[i] = from[(i + shift) % count], with enough loads in flight for a few multiprocessors to outrun a link.
template <class Word>
__device__ void copy_shifted(void* to, const void* from, size_t bytes, size_t shift) {
  constexpr int kBatch = 8;
  const size_t count = bytes / sizeof(Word);
  const size_t threads = size_t{gridDim.x} * kThreads;
  shift %= count;
  for (size_t first = global_thread(); first < count; first += kBatch * threads) {
    Word words[kBatch];
#pragma unroll
    for (int j = 0; j < kBatch; ++j) {
      const size_t i = first + j * threads;
      if (i < count) words[j] = static_cast<const Word*>(from)[i + shift - (i + shift < count ? 0 : count)];
    }
#pragma unroll
    for (int j = 0; j < kBatch; ++j) {
      if (first + j * threads < count) static_cast<Word*>(to)[first + j * threads] = words[j];
    }
  }
}

__device__ void carry_out(const LinkCopy& copy) {
  constexpr size_t kShift = 37;
  const size_t piece = min(copy.to_bytes, copy.from_bytes);
  const size_t total = piece == 0 ? 0 : max(copy.to_bytes, copy.from_bytes);
  for (int64_t index = total == 0 ? -1 : ceil_div(total, piece) - 1; index >= 0; --index) {
    const size_t done = index * piece;
    char* to = static_cast<char*>(copy.to) + (piece < copy.to_bytes ? done : 0);
    const char* from = static_cast<const char*>(copy.from) + (piece < copy.from_bytes ? done : 0);
    const size_t bytes = min(piece, total - done);
    if (to == from) continue;  // In place. A gather must still fill the other ranks' pieces.
    if ((reinterpret_cast<size_t>(to) | reinterpret_cast<size_t>(from) | bytes) % sizeof(uint4) == 0) {
      copy_shifted<uint4>(to, from, bytes, copy.varies ? index * kShift : 0);
    } else {
      copy_shifted<char>(to, from, bytes, 0);
    }
  }
}

__global__ void __launch_bounds__(kThreads) link_kernel(const __grid_constant__ LinkArgs a) {
  const int64_t start = clock_nanoseconds();
  const uint64_t noise = static_cast<uint64_t>(start) * 0x9e3779b97f4a7c15 >> 20;
  const int64_t end = start + (a.is_random ? static_cast<int64_t>(noise % a.nanoseconds) : a.nanoseconds);
  for (int i = 0; i < a.count; ++i) carry_out(a.copies[i]);
  while (clock_nanoseconds() < end) __nanosleep(500);
}

__global__ void read_clock_kernel(int64_t* nanoseconds) { *nanoseconds = clock_nanoseconds(); }

}  // namespace

void launch_link(const LinkArgs& args, Stream stream) {
  check_cuda(cudaFuncSetAttribute(link_kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kSharedBytes));
  const bool is_free = args.nanoseconds == 0;
  const unsigned blocks = is_free ? 2 * device_attribute(cudaDevAttrMultiProcessorCount) : args.multiprocessors;
  launch(link_kernel, {blocks, kThreads, is_free ? 0U : kSharedBytes}, stream, args);
}

void launch_read_clock(int64_t* nanoseconds, Stream stream) { launch(read_clock_kernel, {1, 1}, stream, nanoseconds); }

}  // namespace rhea::kernels
