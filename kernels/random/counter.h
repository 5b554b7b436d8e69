// Counter-based random numbers: each is a pure function of a key and an index, so any rank can draw any of them.
#pragma once

#include <cmath>
#include <string_view>

#include "rhea/kernels/common/types.h"

namespace rhea {

/// The finaliser of SplitMix64 (Steele, Lea and Flood 2014): a bijection that spreads every input bit.
RHEA_HOST_DEVICE constexpr uint64_t scramble(uint64_t x) {
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9ULL;
  x = (x ^ (x >> 27)) * 0x94d049bb133111ebULL;
  return x ^ (x >> 31);
}

/// The second round keeps the sequences of two keys from being shifted copies of one another.
RHEA_HOST_DEVICE constexpr uint64_t random_bits(uint64_t key, uint64_t index) {
  return scramble(scramble(key + (index + 1) * 0x9e3779b97f4a7c15ULL) ^ key);
}

constexpr uint64_t random_key(uint64_t seed, std::string_view name) {
  uint64_t key = random_bits(seed, 0);
  for (const char letter : name) key = random_bits(key, static_cast<unsigned char>(letter));
  return key;
}

/// A standard normal number, by the Box-Muller transform.
RHEA_HOST_DEVICE inline float random_normal(uint64_t key, uint64_t index) {
  constexpr float kUnit = 1.0F / (1 << 24);
  constexpr float kTwoPi = 6.2831853F;
  const uint64_t bits = random_bits(key, index);
  const float radius = sqrtf(-2 * logf(static_cast<float>((bits >> 40) + 1) * kUnit));
  return radius * cosf(kTwoPi * static_cast<float>(bits & 0xffffff) * kUnit);
}

/// A uniform number in (-1, 1).
RHEA_HOST_DEVICE inline float random_uniform(uint64_t key, uint64_t index) {
  return (static_cast<float>(random_bits(key, index) >> 41) + 0.5F) / (1 << 22) - 1;
}

}  // namespace rhea
