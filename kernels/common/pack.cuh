// Vector loads and stores that accept any length and alignment, so that each kernel needs one code path.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <type_traits>

#include "rhea/kernels/common/types.h"

namespace rhea::kernels {

constexpr int kPack = 8;  // 16 bytes of a 16-bit type.

template <int N = kPack>
struct Floats {
  float values[N];
  __device__ float& operator[](int i) { return values[i]; }
  __device__ float operator[](int i) const { return values[i]; }
};

/// N elements as they lie in memory. Converting only on use lets several loads be in flight at once.
template <class T, int N = kPack>
struct alignas(N * sizeof(T) < 16 ? N * sizeof(T) : 16) Pack {
  static constexpr int kBits = 8 * sizeof(T), kPerWord = 32 / kBits;
  uint32_t words[N / kPerWord];

  __device__ float operator[](int i) const {
    const uint32_t word = words[i / kPerWord];
    if constexpr (std::is_same_v<T, float>) {
      return __uint_as_float(word);
    } else if constexpr (std::is_same_v<T, __nv_bfloat16>) {
      return __uint_as_float(i % 2 == 0 ? word << 16 : word & 0xffff0000U);
    } else {
      return __half2float(__ushort_as_half(static_cast<uint16_t>(i % 2 == 0 ? word : word >> 16)));
    }
  }

  __device__ static Pack rounded(const Floats<N>& from) {
    Pack pack;
#pragma unroll
    for (int w = 0; w < N / kPerWord; ++w) {
      if constexpr (std::is_same_v<T, float>) {
        pack.words[w] = __float_as_uint(from[w]);
      } else if constexpr (std::is_same_v<T, __nv_bfloat16>) {
        const __nv_bfloat162_raw pair = __floats2bfloat162_rn(from[2 * w], from[2 * w + 1]);
        pack.words[w] = pair.x | (uint32_t{pair.y} << 16);
      } else {
        const __half2_raw pair = __floats2half2_rn(from[2 * w], from[2 * w + 1]);
        pack.words[w] = pair.x | (uint32_t{pair.y} << 16);
      }
    }
    return pack;
  }
};

template <class T>
using BitsOf = std::conditional_t<sizeof(T) == 4, uint32_t, std::conditional_t<sizeof(T) == 2, uint16_t, uint8_t>>;

template <int N, class T>
__device__ bool is_whole_pack(const T* address, int64_t left) {
  return left >= N && reinterpret_cast<uintptr_t>(address) % alignof(Pack<T, N>) == 0;
}

/// In place of the number of elements that are left, where a pack is known to be whole and aligned.
struct Plenty {
  __device__ constexpr operator int64_t() const { return INT64_MAX; }
};

template <int N, class T>
__device__ constexpr bool is_whole_pack(const T* /*address*/, Plenty /*left*/) {
  return true;
}

/// Reads min(N, left) elements; the others are zero. `left` may be negative.
template <int N = kPack, class T>
__device__ Pack<T, N> load(const T* from, auto left) {
  if (is_whole_pack<N>(from, left)) return *reinterpret_cast<const Pack<T, N>*>(from);
  constexpr int kPerWord = Pack<T, N>::kPerWord;
  Pack<T, N> pack{};
#pragma unroll
  for (int i = 0; i < N; ++i) {
    if (i < left)
      pack.words[i / kPerWord] |= uint32_t{reinterpret_cast<const BitsOf<T>*>(from)[i]} << (i % kPerWord * pack.kBits);
  }
  return pack;
}

/// Writes min(N, left) elements.
template <int N, class T>
__device__ void store(T* to, const Pack<T, N>& pack, auto left) {
  if (is_whole_pack<N>(to, left)) {
    *reinterpret_cast<Pack<T, N>*>(to) = pack;
    return;
  }
  constexpr int kPerWord = Pack<T, N>::kPerWord;
#pragma unroll
  for (int i = 0; i < N; ++i) {
    if (i < left) reinterpret_cast<BitsOf<T>*>(to)[i] = pack.words[i / kPerWord] >> (i % kPerWord * pack.kBits);
  }
}

template <int N, class T>
__device__ void store(T* to, const Floats<N>& values, auto left) {
  store(to, Pack<T, N>::rounded(values), left);
}

}  // namespace rhea::kernels
