#include "rhea/framework/nn/gated_mlp.h"

#include "rhea/framework/nn/autograd.h"
#include "rhea/framework/nn/last_layer.h"
#include "rhea/framework/nn/recompute.h"
#include "rhea/framework/nn/token_chunks.h"
#include "rhea/kernels/activation/activation.h"
#include "rhea/kernels/float8_matmul/float8_matmul.h"
#include "rhea/kernels/gated_matmul/gated_matmul.h"
#include "rhea/kernels/matmul/matmul.h"

namespace rhea {

Tensor hidden_units(const Context& context, const Tensor& x, Nonlinearity f, bool gated) {
  const kernels::HiddenUnits units{f, gated};
  const auto forward = [&] {
    const Tensor input = x.variable_data().contiguous();
    const Tensor hidden = kernels::activate(input, units);
    offer_to_recompute(context, hidden, [input, units] { return kernels::activate(input, units); });
    return Forward{{hidden}, {input}};
  };
  const auto backward = [units](const Tensors& grads, const Tensors& saved) {
    return Tensors{kernels::activate_backward(grads[0], saved[0], units).x};
  };
  return differentiable({x}, forward, backward)[0];
}

Tensor run_mlp(const Activation& x, Linear& down, const std::function<Tensor(const Activation&, bool)>& mlp) {
  return LastLayer::run(down.context(), [&](bool wants_values) {
    if (x.float8) return down.with_bias(mlp(x, wants_values));
    const auto on_rows = [&](const Tensor& rows) { return mlp(rows, wants_values); };
    return down.with_bias(
        over_all_tokens(down.context(), x.value, Tokens::kShare, Tokens::kShare, on_rows, wants_values));
  });
}

GatedMlp::GatedMlp(const Scope& scope, int64_t dim, Form form, Init gate_init, Init up_and_down_init)
    : Module(scope),
      form_(form),
      gate_up_(add<Linear>(
          "w13", dim, std::vector<Projection>{{"w1", form.hidden, gate_init}, {"w3", form.hidden, up_and_down_init}},
          Linear::Split::kColumns, form.bias)),
      down_(add<Linear>("w2", form.hidden, dim, up_and_down_init, Linear::Split::kRows, form.bias)) {}

Tensor GatedMlp::operator()(const Activation& x) {
  return run_mlp(x, down_, [&](const Activation& rows, bool wants_values) {
    // The kernels that join the hidden units to a product add no bias, and those for FP8 know only SiLU.
    if (form_.bias || (down_.float8() != nullptr && form_.activation != Nonlinearity::kSilu))
      return down_.product(hidden_units(context(), gate_up_.product(rows), form_.activation, /*gated=*/true),
                           wants_values);
    return down_.float8() != nullptr ? in_float8(rows, wants_values) : in_compute_dtype(rows.value, wants_values);
  });
}

// gate_up = x [W1; W3]^T: [tokens, 2 * hidden]    hidden = f(gate) * up: [tokens, hidden]    y = hidden W2^T
// The kernel of the hidden units' derivative can make them again, which costs a step about 0.5%. That is worth the
// memory on a mesh, and whenever cheap activations are recomputed.
Tensor GatedMlp::in_compute_dtype(const Tensor& x, bool wants_values) {
  const bool keeps_hidden = context().dims.world.size() == 1 && context().recomputer == nullptr;
  const auto forward = [&] {
    const auto [gate_up, hidden] = kernels::gated_matmul(x.contiguous(), gate_up_.weight().value(), form_.activation);
    const Tensor y = wants_values ? kernels::matmul(hidden, down_.weight().value().t()) : x.new_empty(x.sizes());
    return Forward{{y}, {x, gate_up, keeps_hidden ? hidden : Tensor()}};
  };
  const auto backward = [this](const Tensors& grads, const Tensors& saved) {
    Tensor hidden = saved[2].defined() ? saved[2] : saved[1].new_empty({saved[1].size(0), saved[1].size(1) / 2});
    const Tensor grad = kernels::gated_matmul_backward(grads[0], down_.weight().value(), saved[1], form_.activation,
                                                       saved[2].defined() ? OptionalTensor() : hidden);
    down_.add_weight_gradient(grads[0], std::exchange(hidden, {}));
    gate_up_.add_weight_gradient(grad, saved[0]);
    return Tensors{kernels::matmul(grad, gate_up_.weight().value())};
  };
  return differentiable({x}, forward, backward)[0];
}

Tensor GatedMlp::in_float8(const Activation& x, bool wants_values) {
  const Float8Product& first = *gate_up_.float8();
  const Float8Product& second = *down_.float8();
  const Float8Input input = first.input(x);
  const auto forward = [&] {
    const kernels::Float8 weight = first.matrix(kernels::Layouts::kPlain);
    const auto [gate_up, hidden] = second.with_input_range(
        [&](const Tensor& range) { return kernels::float8_units(input.plain, weight, range, context().dtype); });
    return Forward{{wants_values ? second.forward(hidden) : gate_up.new_empty(x.value.sizes())}, {gate_up}};
  };
  const auto backward = [&first, &second, transposed = input.transposed](const Tensors& grads, const Tensors& saved) {
    const kernels::Quantized outer = second.gradient(grads[0]);
    const auto inner = first.with_gradient_range([&](const Tensor& range) {
      const kernels::Float8 down = second.matrix(kernels::Layouts::kTransposed);
      return kernels::float8_units_backward(outer.plain, down, saved[0], range, second.input_range()).codes;
    });
    second.add_weight_gradient(outer, inner.transposed_hidden);
    first.add_weight_gradient(inner.gate_up, transposed());
    return Tensors{first.input_gradient(inner.gate_up)};
  };
  return differentiable({x.value}, forward, backward)[0];
}

}  // namespace rhea
