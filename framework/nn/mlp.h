#pragma once

#include "rhea/framework/nn/linear.h"

namespace rhea {

/// f(x) or, if `gated`, f(x's first half) * its second half, for x of [tokens, width]. It is one kernel each way.
Tensor hidden_units(const Tensor& x, Nonlinearity f, bool gated);

/// Two Linears with hidden units between them, which TP ranks share. Models use the two classes below.
class Mlp : public Module {
 public:
  struct Form {
    int64_t hidden;
    bool bias = false;  ///< On all its matmuls.
    Nonlinearity activation = Nonlinearity::kSilu;
  };

  Tensor operator()(const Activation& x);

  /// For Block::ends_with().
  const Linear& down() const { return down_; }

 protected:
  /// With two `ups`, the first is the gate.
  Mlp(const Scope& scope, int64_t dim, Form form, const std::vector<Projection>& ups, Init down_init,
      std::string_view down_name = "w2");

  const Linear& up() const { return up_; }

 private:
  Tensor with_fused_units(const Activation& x);

  Form form_;
  bool is_gated_;
  Linear &up_, &down_;
};

/// w2(f(w1 x) * w3 x), by default with SiLU.
class GatedMlp : public Mlp {
 public:
  GatedMlp(const Scope& scope, int64_t dim, Form form, Init gate_init, Init up_and_down_init)
      : Mlp(scope, dim, form, {{"w1", form.hidden, gate_init}, {"w3", form.hidden, up_and_down_init}},
            up_and_down_init) {}
  GatedMlp(const Scope& scope, int64_t dim, int64_t hidden, Init gate_init, Init up_and_down_init)
      : GatedMlp(scope, dim, Form{hidden}, gate_init, up_and_down_init) {}
};

/// w2(f(w1 x)).
class UngatedMlp : public Mlp {
 public:
  UngatedMlp(const Scope& scope, int64_t dim, Form form, Init up_init, Init down_init)
      : Mlp(scope, dim, form, {{"w1", form.hidden, up_init}}, down_init) {}
};

}  // namespace rhea
