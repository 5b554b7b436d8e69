#pragma once

#include "rhea/framework/nn/linear.h"

namespace rhea {

/// w2(silu(w1 x) * w3 x). TP ranks share the hidden units.
class GatedMlp : public Module {
 public:
  GatedMlp(const Scope& scope, int64_t dim, int64_t hidden, Init gate_init, Init up_and_down_init);

  Tensor operator()(const Tensor& x);

 private:
  Linear &gate_up_, &down_;
};

/// silu(gate) * up, for gate_up = [gate | up].
Tensor swiglu(const Tensor& gate_up, const Context& context);

}  // namespace rhea
