#pragma once

#include "rhea/framework/nn/matmul/matmul.h"
#include "rhea/framework/nn/module.h"
#include "rhea/framework/nn/sequence_parallel.h"
#include "rhea/framework/runtime/autograd.h"

namespace rhea {

/// One logical matrix of a Linear, named `<name>.weight` beside the Linear itself.
struct Projection {
  std::string name;
  int64_t outputs;
  Init init;
  bool is_precise = false;  ///< Its Linear stays in the compute dtype whatever the recipe, as suits a few gates.
  std::optional<int64_t> padded_axis;  ///< See ParameterSpec. All projections of a Linear have the same.
};

/// x @ W^T + b, for one or several projections of one input. The result has their outputs side by side.
class Linear : public Module {
 public:
  /// How tensor parallelism shares the matmul.
  enum class Split : uint8_t {
    kNone,     ///< Each rank applies the whole matrix to its share of the tokens.
    kColumns,  ///< From a share of the tokens to all tokens and a share of each projection's outputs.
    kRows,     ///< From all tokens and a share of the inputs to a share of the tokens.
  };

  /// One matrix, named `<this module>.weight`.
  Linear(const Scope& scope, int64_t inputs, int64_t outputs, Init init, Split split = Split::kNone, bool bias = false);
  Linear(const Scope& scope, int64_t inputs, const std::vector<Projection>& projections, Split split,
         bool bias = false);

  Tensor operator()(const Activation& x);

  /// A kernel that follows the matmul, and may overwrite y. Its derivative returns the gradient of y, and may pass its
  /// kernel through the quantizer, to write that in the matmul's form at once.
  struct Epilogue {
    std::function<Forward(const Tensor& y)> forward;
    std::function<Tensor(const Tensors& grads, const Tensors& saved, const Quantizer& quantizer)> backward;
  };
  Tensors operator()(const Activation& x, const Epilogue& epilogue);

  /// The same for the kernel before the matmul: calls it, and returns the argument for operator().
  Activation input_from(const Matmul::InputKernel& kernel) const;

  // For a layer that joins several Linears between one gather and one scatter, such as an MLP.

  /// This rank's matmul, with no collective. A Linear that is split by rows leaves its bias to finish().
  Tensor local(const Activation& x);

  /// Takes x through `layers`, which end in this Linear's local(). It does TP's collectives around them, and the bias.
  Tensor finish(const Activation& x, Tokens has, const std::function<Tensor(const Activation&)>& layers) const;

  // For a layer that runs the matmul inside an autograd function of its own.

  Weight& weight() const { return *weight_; }
  Weight* bias() const { return bias_; }  ///< Null without one.
  const Matmul& matmul() const { return matmul_->for_pass(); }

  /// x W^T + bias. If nobody will read it (see Block::ends_with), it is left out, and the result is all NaN.
  Tensor output(const Operand& x, const OptionalTensor& bias = {}) const;

  double flops_per_token(int64_t /*length*/) const override { return flops_; }

 private:
  Tensors multiply(const Activation& x, const Epilogue& epilogue);
  bool is_shared() const { return split_ != Split::kNone && tp().size() > 1; }
  bool is_last() const { return PassState::current().last_layer == this; }
  bool is_unread() const { return is_last() && PassState::current().skips_last_layer; }

  Split split_;
  Weight* weight_ = nullptr;
  Weight* bias_ = nullptr;
  std::unique_ptr<Matmul> matmul_;
  double flops_ = 0;
};

}  // namespace rhea
