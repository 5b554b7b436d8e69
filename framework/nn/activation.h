#pragma once

#include <functional>

#include "rhea/kernels/float8/float8.h"

namespace rhea {

/// A product's input in FP8. The transpose is made when the backward pass asks, from what is kept anyway.
struct Float8Input {
  kernels::Float8 plain;
  std::function<kernels::Float8()> transposed;
};

/// The input of a Linear: any tensor, or one that the kernel before has already quantized.
struct Activation {
  Activation(Tensor tensor) : value(std::move(tensor)) {}

  Tensor value;  ///< With `float8`, it holds no numbers and only carries the gradient.
  std::optional<Float8Input> float8;
};

}  // namespace rhea
