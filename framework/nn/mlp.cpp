#include "rhea/framework/nn/mlp.h"

#include "rhea/kernels/activation/activation.h"

namespace rhea {
namespace {

/// Hidden units of zeros change nothing.
std::vector<Projection> with_padding(std::vector<Projection> projections, int64_t axis) {
  for (Projection& projection : projections) projection.padded_axis = axis;
  return projections;
}

}  // namespace

Tensor hidden_units(const Tensor& x, Nonlinearity f, bool gated) {
  const kernels::HiddenUnits units{f, gated};
  const auto forward = [&] {
    const Tensor input = x.variable_data().contiguous();
    const Tensor hidden = kernels::activate(input, units);
    offer_to_recompute(hidden, [input, units] { return kernels::activate(input, units); });
    return Forward{{hidden}, {input}};
  };
  const auto backward = [units](const Tensors& grads, const Tensors& saved) {
    return Tensors{kernels::activate_backward(grads[0], saved[0], units).x};
  };
  return differentiable({x}, forward, backward)[0];
}

Mlp::Mlp(const Scope& scope, int64_t dim, Form form, const std::vector<Projection>& ups, Init down_init,
         std::string_view down_name)
    : Module(scope),
      form_(form),
      is_gated_(ups.size() > 1),
      up_(add<Linear>(is_gated_ ? "w13" : "w1", dim, with_padding(ups, 0), Linear::Split::kColumns, form.bias)),
      down_(add<Linear>(down_name, form.hidden, with_padding({{std::string(down_name), dim, down_init}}, 1),
                        Linear::Split::kRows, form.bias)) {}

// hidden = f(x W1^T) * (x W3^T), or only its first factor    y = hidden W2^T
//   x, y: [tokens, dim]    hidden: [tokens, ffn_dim]
Tensor Mlp::operator()(const Activation& x) {
  const Matmul &up = up_.matmul(), &down = down_.matmul();
  const bool is_fused =
      is_gated_ && !form_.bias && up.fuses(form_.activation, down) && down.fuses(form_.activation, up);
  return down_.finish(x, Tokens::kShare, [&](const Activation& rows) {
    return is_fused ? with_fused_units(rows) : down_.local(hidden_units(up_.local(rows), form_.activation, is_gated_));
  });
}

// The same as one autograd function, in which the hidden units and their derivative are epilogues of the matmuls.
// The derivative's kernel can make the hidden units again, which costs a step about 0.5%. That is worth the memory on a
// mesh, and whenever cheap activations are recomputed.
Tensor Mlp::with_fused_units(const Activation& x) {
  const Matmul &up = up_.matmul(), &down = down_.matmul();
  const bool keeps_hidden =
      context().dims.world.size() == 1 && PassState::current().recomputer == nullptr && down.needs_input();
  const MatmulInput input = up.input(x);
  for (const Linear* linear : {&up_, &down_}) linear->weight().expect_gradient();
  const auto forward = [&] {
    const Matmul::Units units = up.gated(input.plain, form_.activation, down);
    return Forward{{down_.output(units.hidden)},
                   {input.saved, units.gate_up, keeps_hidden ? units.to_keep : Tensor(), units.hidden.projected}};
  };
  const auto backward = [&up, &down, f = form_.activation, transposed = input.transposed](const Tensors& grads,
                                                                                          const Tensors& saved) {
    const Operands grad_y = down.gradient(grads[0]);
    const Operands grad_gate_up = down.gated_backward(grad_y, f, up, saved[1], {saved[2], {}, saved[3]});
    return Tensors{up.backward(grad_gate_up, transposed(saved[0]))};
  };
  return differentiable({x.carrier()}, forward, backward)[0];
}

}  // namespace rhea
