#include "rhea/framework/nn/gated_mlp.h"

#include "rhea/framework/nn/autograd.h"
#include "rhea/framework/nn/recompute.h"
#include "rhea/kernels/swiglu/swiglu.h"

namespace rhea {

GatedMlp::GatedMlp(const Scope& scope, int64_t dim, int64_t hidden, Init gate_init, Init up_and_down_init)
    : Module(scope),
      gate_up_(add<Linear>("w13", dim,
                           std::vector<Projection>{{"w1", hidden, gate_init}, {"w3", hidden, up_and_down_init}},
                           Linear::Split::kColumns)),
      down_(add<Linear>("w2", hidden, dim, up_and_down_init, Linear::Split::kRows)) {}

Tensor GatedMlp::operator()(const Tensor& x) { return down_(swiglu(gate_up_(x), context())); }

Tensor swiglu(const Tensor& gate_up, const Context& context) {
  const auto forward = [&] {
    const Tensor out = kernels::swiglu(gate_up);
    offer_to_recompute(context, out, [input = gate_up.variable_data()] { return kernels::swiglu(input); });
    return Forward{{out}, {gate_up}};
  };
  return differentiable({gate_up}, forward, [](const Tensors& grads, const Tensors& saved) {
    return Tensors{kernels::swiglu_backward(grads[0], saved[0])};
  })[0];
}

}  // namespace rhea
