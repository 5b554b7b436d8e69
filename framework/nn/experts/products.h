#pragma once

#include "rhea/framework/nn/float8_scales.h"
#include "rhea/kernels/expert_matmul/expert_matmul.h"
#include "rhea/kernels/float8_matmul/float8_matmul.h"

namespace rhea {

/// The products of Experts in one precision, outside autograd. A row is one token's choice of one expert.
class ExpertProducts {
 public:
  static std::unique_ptr<ExpertProducts> in_compute_dtype(Weight& gate_up, Weight& down);

  /// All experts of a layer share each range.
  static std::unique_ptr<ExpertProducts> in_float8(Float8Scales& scales, Weight& gate_up, Weight& down);

  virtual ~ExpertProducts() = default;

  /// The layer's input and its output's gradient, a row for each token, in the form that the functions below take.
  virtual Tensor input(const Tensor& x) const = 0;
  virtual Tensor gradient(const Tensor& grad_y) const = 0;

  /// What each expert's rows must be a multiple of.
  virtual int64_t row_alignment(const Tensor& x) const = 0;
  virtual kernels::SortedRows sorted(const Tensor& x, const Tensor& token_of_row) const = 0;

  virtual kernels::GatedProduct units(const kernels::SortedRows& x, const kernels::Routing& routing) const = 0;

  /// The output of each row. It takes away from `units` what the backward pass does not need.
  virtual Tensor output(kernels::GatedProduct& units, const Tensor& ends) const = 0;

  struct Gradients {
    Tensor inputs;                       ///< Of each row.
    kernels::HiddenUnitGradients units;  ///< Without biases, that of gate_up may be missing.
  };

  /// It also adds to the two weights' gradients.
  virtual Gradients backward(const Tensor& grad_y, const kernels::SortedRows& x, const kernels::GatedProduct& units,
                             const kernels::Routing& routing) const = 0;
};

}  // namespace rhea
