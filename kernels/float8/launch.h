#pragma once

#include "rhea/kernels/common/types.h"

namespace rhea::kernels {

struct Float8Range {
  float unit;  ///< A power of two: a number is its E4M3 code times this.
  float seen;  ///< Kernels raise it to the largest magnitude that they quantize.
  float spare[2];
};

/// Where a matrix goes. Either place may be null.
struct Float8Target {
  uint8_t* plain;
  uint8_t* transposed;
  int64_t plain_stride;
  Float8Range* range;
};

/// All inputs are aligned and, but for the E4M3 of kCodes, bf16; and `rows` and `columns` are multiples of 16.
struct QuantizeArgs {
  enum class Source : uint8_t { kPlain, kNormed, kSwiglu, kSwigluBackward, kCodes };

  Source source;
  int64_t rows, columns;  ///< Of each result.
  const void* x;          ///< For SwiGLU, gate_up.
  const void* other;      ///< A norm's weight, or the hidden units' gradient.
  const float* inverse_rms;
  Float8Target targets[3];  ///< SwiGLU's backward pass fills all: the gates' gradient, the ups', and the hidden units.
};

void launch_quantize(const QuantizeArgs& args, Stream stream);

}  // namespace rhea::kernels
