#pragma once

#include "rhea/framework/nn/gated_mlp.h"

namespace rhea {

/// w2(f(w1 x)). TP ranks share the hidden units.
class UngatedMlp : public Module {
 public:
  UngatedMlp(const Scope& scope, int64_t dim, GatedMlp::Form form, Init up_init, Init down_init)
      : Module(scope),
        function_(form.activation),
        up_(add<Linear>("w1", dim, form.hidden, up_init, Linear::Split::kColumns, form.bias)),
        down_(add<Linear>("w2", form.hidden, dim, down_init, Linear::Split::kRows, form.bias)) {}

  Tensor operator()(const Activation& x) {
    return run_mlp(x, down_, [&](const Activation& rows, bool wants_values) {
      return down_.product(hidden_units(context(), up_.product(rows), function_, /*gated=*/false), wants_values);
    });
  }

 private:
  Nonlinearity function_;
  Linear &up_, &down_;
};

}  // namespace rhea
