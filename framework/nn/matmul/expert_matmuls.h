#pragma once

#include "rhea/framework/nn/weight.h"
#include "rhea/kernels/gemm/experts/expert_matmul.h"

namespace rhea {

/// What Matmul is to a Linear, for the two grouped matmuls of Experts. A row is one token's choice of one expert. This
/// class multiplies in the compute dtype.
class ExpertMatmuls {
 public:
  ExpertMatmuls(Weight& gate_up, Weight& down) : gate_up_(gate_up), down_(down) {}
  virtual ~ExpertMatmuls() = default;

  virtual const ExpertMatmuls& for_pass() const { return *this; }

  /// The layer's input and its output's gradient, a row for each token, in the form that the functions below take.
  virtual Tensor input(const Tensor& x) const { return x; }
  virtual Tensor gradient(const Tensor& grad_y) const { return grad_y; }

  /// What each expert's rows must be a multiple of.
  virtual int64_t row_alignment(const Tensor& x) const;
  virtual kernels::SortedRows sorted(const Tensor& x, const Tensor& token_of_row) const;

  virtual kernels::GatedProduct units(const kernels::SortedRows& x, const kernels::Routing& routing) const;

  /// The output of each row. It takes away from `units` what the backward pass does not need.
  virtual Tensor output(kernels::GatedProduct& units, const Tensor& ends) const;

  struct Gradients {
    Tensor inputs;                       ///< Of each row.
    kernels::HiddenUnitGradients units;  ///< Without biases, that of gate_up may be missing.
  };

  /// It also adds to the two weights' gradients.
  virtual Gradients backward(const Tensor& grad_y, const kernels::SortedRows& x, const kernels::GatedProduct& units,
                             const kernels::Routing& routing) const;

 protected:
  Weight& gate_up() const { return gate_up_; }
  Weight& down() const { return down_; }

 private:
  Tensor first_matrices() const;

  Weight &gate_up_, &down_;
};

}  // namespace rhea
