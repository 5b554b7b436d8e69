#pragma once

#include "rhea/kernels/activation/nonlinearity.h"
#include "rhea/kernels/common/tensor.h"

namespace rhea::kernels {

struct HiddenUnits {
  Nonlinearity function = Nonlinearity::kSilu;
  bool gated = true;       ///< A row of the input then has the gates first, and as many ups after them.
  OptionalTensor weights;  ///< fp32 [rows]: a factor for each row of the result.

  /// Row bias_rows[i] of `biases` is added to row i of the input, if there is such a row.
  OptionalTensor biases;     ///< [any number, the input's width], in its dtype.
  OptionalTensor bias_rows;  ///< int64 [rows].
};

/// Returns [rows, units], computed in fp32 and rounded once. x: contiguous [rows, units or 2 * units].
Tensor activate(const Tensor& x, const HiddenUnits& units);

struct HiddenUnitGradients {
  Tensor x;
  Tensor weights;  ///< Undefined without weights.
};

HiddenUnitGradients activate_backward(const Tensor& grad, const Tensor& x, const HiddenUnits& units);

}  // namespace rhea::kernels
