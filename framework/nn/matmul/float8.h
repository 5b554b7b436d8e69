// The FP8 recipe (training.float8). Both operands of each matmul are E4M3, with one scale for each tensor, and the sums
// and results stay in higher precision. Only the logits' gradient is E5M2.
//
// Hopper's FP8 matmuls read only operands that run along the sum. x, W and dy each serve two matmuls that sum over
// different axes, so each is also needed transposed.
#pragma once

#include "rhea/framework/nn/matmul/expert_matmuls.h"
#include "rhea/framework/nn/matmul/float8_scales.h"
#include "rhea/kernels/gemm/float8/float8_matmul.h"

namespace rhea {

std::shared_ptr<Recipe> float8_recipe(bool with_head);

class Float8Matmul : public Matmul {
 public:
  /// Throws InputError if the weight's sides do not suit FP8.
  Float8Matmul(Float8Scales& scales, const std::string& name, Weight& weight, Float8Scales::Part part);

  const Matmul& for_pass() const override { return Context::is_training ? *this : unquantized_; }

  Operands gradient(const Tensor& grad) const override;
  Operand weight(bool transposed) const override;  ///< With all its axes but the last taken as one.
  Operand transpose(const Operand& x) const override;

  const Float8Scales::Scale& input_quantizer() const override { return input_; }
  const Float8Scales::Scale& gradient_quantizer() const override { return gradient_; }
  Activation input_from(const InputKernel& kernel) const override;

  void multiply_into(const Tensor& out, const Operand& a, const Operand& b, const Sum& sum) const override;
  Tensor aligned_output(int64_t tokens) const override;

  bool fuses(Nonlinearity f, const Matmul& other) const override;
  Units gated(const Operand& x, Nonlinearity f, const Matmul& next) const override;
  Operands gated_backward(const Operands& grad, Nonlinearity f, const Matmul& first, const Tensor& gate_up,
                          const Operand& kept) const override;

 protected:
  MatmulInput prepare(const Activation& x) const override;
  bool add_stochastically(const Tensor& sum, const Operand& a, const Operand& b, int64_t seed) const override;

 private:
  MatmulInput input_of(const Tensor& x, const Tensor& quantized) const;

  Matmul unquantized_;
  const Float8Scales::Scale &input_, &matrix_, &gradient_;
};

/// All experts of a layer share each scale. Where the GPU or the widths rule FP8 out, the result multiplies in the
/// compute dtype, and reports that as a slow path.
std::unique_ptr<ExpertMatmuls> float8_experts(Float8Scales& scales, Weight& gate_up, Weight& down);

}  // namespace rhea
