// LoRA (Hu et al. 2021). A frozen matrix W acts as W + s B A, and only the two thin matrices are trained:
//
//   y = x W^T + u (s B)^T    u = x A^T        A: [rank, inputs]    B: [outputs, rank]    s = alpha / rank
//   dx = dy W + du A         du = dy (s B)    dA = du^T x          dB = s dy^T u
//
// The sum is never formed for a matmul, because in 16 or 8 bits most of a small B A would be rounded away.
#pragma once

#include "rhea/framework/nn/matmul/expert_matmuls.h"
#include "rhea/framework/nn/matmul/matmul.h"

namespace rhea {

/// The names of the two matrices that adapt the parameter `name`, which follow peft's.
std::pair<std::string, std::string> adapter_names(std::string_view name);

/// The adapters of one Weight. Each parameter in its stack may have a pair, and so may each matrix of the experts.
/// TP cuts A where it cuts the inputs, and B where it cuts the outputs, so adapters need no collective of their own.
class Adapter {
 public:
  /// Null if lora.pattern chooses none of `specs`, from which `base` was made.
  static std::unique_ptr<Adapter> of(const Context& context, Weight& base, const std::vector<ParameterSpec>& specs);

  /// All pairs' A stacked, and all pairs' B.
  Weights weights() { return {&a_, &b_}; }

  /// s B A in the shape of the base, for code that takes the whole matrix. Its gradient flows into the adapters.
  Tensor delta();

  /// A and s B such that two matmuls serve all n pairs: A is [groups, n * rank, inputs], and s B is [groups, outputs,
  /// n * rank], with each pair's in a block of its own. `groups` is the number of experts, or else 1.
  Tensor a(int64_t groups) const;
  Tensor scaled_b(int64_t groups) const;

  // For a Linear's base.

  /// Adds dB, and returns du.
  Tensor backward_of_b(const Tensor& grad_y, const Tensor& u);

  /// Adds dA, which may run later in the step.
  void backward_of_a(const Tensor& grad_u, const Tensor& x);

  /// Both for experts, whose rows `ends` cuts. Returns du.
  Tensor backward_of_experts(const Tensor& grad_y, const Tensor& x, const Tensor& ends);

  /// Whether a Linear multiplies by the base, which peft needs.
  bool is_in_linear = false;

 private:
  /// A pair's rows, as this TP rank sees them, among the base's outputs.
  struct Rows {
    int64_t first, count;
  };

  Adapter(const Context& context, Weight& base, const std::vector<ParameterSpec>& a,
          const std::vector<ParameterSpec>& b, std::vector<Rows> rows);

  /// Pairs each block of `diagonal`, which is shaped like scaled_b(), with its place in `b`, which is shaped like B.
  std::vector<std::pair<Tensor, Tensor>> blocks(const Tensor& diagonal, const Tensor& b) const;

  Weight& base_;
  Weight a_, b_;
  std::vector<Rows> rows_;  // Empty for experts.
  int64_t rank_;
  double scale_;
};

/// The recipe's matmuls for these weights, with their adapters around them if they have any.
std::unique_ptr<Matmul> matmul_of(Recipe& recipe, Weight& weight);
std::unique_ptr<ExpertMatmuls> matmuls_of(const Context& context, Weight& gate_up, Weight& down);

}  // namespace rhea
