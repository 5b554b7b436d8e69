#pragma once

#include <span>

#include "rhea/kernels/common/types.h"

namespace rhea::kernels {

struct Float8Range {
  float unit;    ///< A power of two: a number is its E4M3 code times this.
  float seen;    ///< Kernels raise it to the largest magnitude that they quantize.
  float peak;    ///< The largest magnitude that the unit was chosen for.
  float is_new;  ///< Not zero from a change of the unit until the codes of weights have followed it.
};

/// Where a matrix goes. Either place may be null.
struct Float8Target {
  uint8_t* plain;
  uint8_t* transposed;
  int64_t plain_stride;
  Float8Range* range;
};

/// All inputs are aligned and, but for the E4M3 of kCodes, bf16. `columns` is a multiple of 16, and for a transposed
/// result so is `rows`.
struct QuantizeArgs {
  enum class Source : uint8_t { kPlain, kNormed, kSwiglu, kSwigluBackward, kCodes, kPlainToE5m2 };

  Source source;
  int64_t rows, columns;  ///< Of each result.
  const void* x;          ///< For SwiGLU, gate_up.
  const void* other;      ///< A norm's weight, or the hidden units' gradient.
  const float* inverse_rms;
  Float8Target targets[3];  ///< SwiGLU's backward pass fills all: the gates' gradient, the ups', and the hidden units.
  const int64_t* index;     ///< For kCodes, if set: the row of x for each of the result's, or -1 for zeros.
  const int32_t* end;       ///< If set, a multiple of 128 from which on no row is read or written.
};

/// One weight's bf16 copy and its codes.
struct CodesSlot {
  const void* weights;
  uint8_t* codes;
  Float8Range* range;
  int64_t size;
};

void launch_requantize(std::span<const CodesSlot> slots, bool only_new_units, Stream stream);

void launch_quantize(const QuantizeArgs& args, Stream stream);

}  // namespace rhea::kernels
