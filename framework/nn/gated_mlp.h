#pragma once

#include "rhea/framework/nn/linear.h"
#include "rhea/kernels/activation/nonlinearity.h"

namespace rhea {

/// f(x) or, if `gated`, f(x's first half) * its second half, for x of [tokens, width]. It is one kernel each way.
Tensor hidden_units(const Context& context, const Tensor& x, Nonlinearity f, bool gated);

/// Runs an MLP whose hidden units TP ranks share. `mlp` makes this rank's term of the result for some tokens, and ends
/// in down.product(..., wants_values).
Tensor run_mlp(const Activation& x, Linear& down,
               const std::function<Tensor(const Activation&, bool wants_values)>& mlp);

/// w2(f(w1 x) * w3 x), by default with SiLU. TP ranks share the hidden units.
class GatedMlp : public Module {
 public:
  struct Form {
    int64_t hidden;
    bool bias = false;  ///< On all its products.
    Nonlinearity activation = Nonlinearity::kSilu;
  };

  GatedMlp(const Scope& scope, int64_t dim, Form form, Init gate_init, Init up_and_down_init);
  GatedMlp(const Scope& scope, int64_t dim, int64_t hidden, Init gate_init, Init up_and_down_init)
      : GatedMlp(scope, dim, Form{hidden}, gate_init, up_and_down_init) {}

  Tensor operator()(const Activation& x);

 private:
  // Each is one autograd function, so that the hidden units can join the kernels on either side of them.
  Tensor in_compute_dtype(const Tensor& x, bool wants_values);
  Tensor in_float8(const Activation& x, bool wants_values);

  Form form_;
  Linear &gate_up_, &down_;
};

}  // namespace rhea
