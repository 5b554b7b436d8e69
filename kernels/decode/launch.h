#pragma once

#include "rhea/kernels/common/heads.h"

namespace rhea::kernels {

constexpr int kLargestDecodedHead = 256;

struct DecodeArgs {
  HeadsView q, k, v, keys, values, out;
  const int64_t* places;
  float* log_sum_exp;
  int window;
  float scale, softcap;  ///< A softcap of 0 is none.
  Dtype dtype;
  int splits;       ///< Blocks that share a head's keys.
  float* partials;  ///< If they are several: [rows, heads, splits, value size + 1].
};

void launch_decode(const DecodeArgs& args, Stream stream);

}  // namespace rhea::kernels
