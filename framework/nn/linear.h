#pragma once

#include "rhea/framework/nn/float8_product.h"
#include "rhea/framework/nn/module.h"

namespace rhea {

/// One logical matrix of a Linear, named `<name>.weight` beside the Linear itself.
struct Projection {
  std::string name;
  int64_t outputs;
  Init init;
};

/// x @ W^T + b, for one or several projections of one input. The result has their outputs side by side.
class Linear : public Module {
 public:
  /// How tensor parallelism shares the product.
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

  /// For a layer that joins several Linears between one gather and one scatter: this rank's product, with no
  /// collective. A Linear that is split by rows leaves its bias to with_bias(), which takes the sum over the ranks.
  /// Without `wants_values`, it only prepares the backward pass.
  Tensor product(const Activation& x, bool wants_values = true);
  Tensor with_bias(const Tensor& sum) const;

  /// For layers that run the product inside an autograd function of their own. add_weight_gradient() adds grad^T x,
  /// perhaps only later in the step, so neither tensor may be changed afterwards.
  Weight& weight() const { return *weight_; }
  Weight* bias() const { return bias_; }  ///< Null without one.
  void add_weight_gradient(const Tensor& grad, const Tensor& x) const;

  /// Null unless products are in FP8 now.
  const Float8Product* float8() const { return context().float8 != nullptr && float8_ ? &*float8_ : nullptr; }

  double flops_per_token(int64_t /*length*/) const override { return flops_; }

 private:
  Split split_;
  Weight* weight_ = nullptr;
  Weight* bias_ = nullptr;
  std::optional<Float8Product> float8_;
  double flops_ = 0;
};

}  // namespace rhea
