// The options of the layers' kernels, against formulas in double precision.
#include <numbers>

#include "rhea/kernels/activation/activation.h"
#include "rhea/kernels/cross_entropy/cross_entropy.h"
#include "rhea/kernels/random/random.h"
#include "rhea/kernels/rms_norm/rms_norm.h"
#include "rhea/kernels/rope/rope.h"
#include "support/formulas.h"
#include "support/kernel_check.h"

namespace rhea::test {
namespace {

Tensor unit_formula(Nonlinearity f, const Tensor& gate, const Tensor& up) {
  switch (f) {
    case Nonlinearity::kSilu:
      return gate * gate.sigmoid() * up;
    case Nonlinearity::kGelu:
      return gate * (1 + (gate / std::numbers::sqrt2).erf()) / 2 * up;
    case Nonlinearity::kGeluTanh:
      return gate * (1 + (std::sqrt(2 / M_PI) * (gate + 0.044715 * gate.pow(3))).tanh()) / 2 * up;
    case Nonlinearity::kRelu:
      return gate.relu() * up;
    case Nonlinearity::kReluSquared:
      return gate.relu().square() * up;
    default:
      return gate.clamp_max(7) * (1.702 * gate.clamp_max(7)).sigmoid() * (up.clamp(-7, 7) + 1);
  }
}

ON_EACH_DEVICE(KernelOptions);

TEST_P(KernelOptions, EveryNonlinearityGatedOrNotWithWeightsAndBiases) {
  using enum Nonlinearity;
  for (const Nonlinearity f : {kSilu, kGelu, kGeluTanh, kRelu, kReluSquared, kClampedSilu}) {
    for (const auto dtype : kDtypes) {
      for (const auto& [units, gated, extras] :
           {std::tuple{264L, true, true}, {7L, true, false}, {1029L, false, true}, {8L, false, false}}) {
        if (f == kClampedSilu && !gated) continue;
        SCOPED_TRACE(str(static_cast<int>(f), " ", dtype, " ", units));
        const int64_t width = gated ? 2 * units : units;
        const Tensors in{random({9, width}, dtype) * 4, random({9, units}, dtype), at::rand({9}),
                         random({3, width}, dtype), at::arange(9) % 5 - 1};
        const Tensor x = formula::leaf(in[0]);
        const Tensor weights = formula::leaf(in[2]);
        const Tensor none = at::zeros({1, width}, at::kDouble);
        const Tensor z = extras ? x + at::cat({none, in[3].to(at::kDouble), none}).index({in[4] + 1}) : x;
        Tensor y = unit_formula(f, z.slice(1, 0, units), gated ? z.slice(1, units) : at::ones({}, at::kDouble));
        if (extras) y = y * weights.unsqueeze(1);
        y.backward(in[1].to(at::kDouble));
        const Op op = [f, is_gated = gated, has_extras = extras](const Tensors& t) {
          const auto options =
              has_extras ? kernels::HiddenUnits{f, is_gated, t[2], t[3], t[4]} : kernels::HiddenUnits{f, is_gated};
          const auto grads = kernels::activate_backward(t[1], t[0], options);
          return Tensors{kernels::activate(t[0], options), grads.x, has_extras ? grads.weights : t[2]};
        };
        check_op(device(), in, op, {y, x.grad(), extras ? weights.grad() : in[2]}, tolerance(dtype));
      }
    }
  }
}

TEST_P(KernelOptions, CappedCrossEntropyWithAZLossWholeAndInParts) {
  for (const LogitCap cap : {LogitCap{}, {15}, {6, LogitCap::Curve::kAlgebraic}}) {
    for (const auto dtype : kDtypes) {
      for (const int64_t vocab : {67, 262'208}) {
        SCOPED_TRACE(str(cap.limit, " ", dtype, " ", vocab));
        const Tensors in{random({5, vocab}, dtype) * 5, at::tensor({0L, vocab - 1, -100L, vocab / 2, 1L}),
                         at::full({1}, 64.0F)};
        const Tensor x = formula::leaf(in[0]);
        const Tensor z = cap.limit == 0 ? x : cap.limit == 15 ? 15 * (x / 15).tanh() : 6 * x / (x.square() + 36).sqrt();
        const Tensor losses = at::cross_entropy_loss(z, in[1], {}, at::Reduction::None);
        const Tensor squares = z.logsumexp(1).square() * (in[1] >= 0);
        ((losses + 0.03 * squares).sum() * 64).backward();
        const Op op = [&](const Tensors& t) {
          const Tensor whole = t[0].clone();
          const Tensor split = t[0].clone();
          const Tensors parts = split.tensor_split(2, 1);
          const Tensor z_losses = t[2].new_empty({3, 5});
          const Tensor lse =
              at::logaddexp(kernels::row_log_sum_exp(parts[0], cap), kernels::row_log_sum_exp(parts[1], cap));
          const Tensor all = kernels::cross_entropy_(whole, t[1], t[2], 0, {}, {cap, 0.03, z_losses[0]});
          const Tensor first = kernels::cross_entropy_(parts[0], t[1], t[2], 0, lse, {cap, 0.03, z_losses[1]});
          const Tensor second =
              kernels::cross_entropy_(parts[1], t[1], t[2], parts[0].size(1), lse, {cap, 0.03, z_losses[2]});
          return Tensors{all, whole, z_losses[0], first + second, split, z_losses[1] + z_losses[2]};
        };
        check_op(device(), in, op, {losses, x.grad(), squares, losses, x.grad(), squares}, tolerance(dtype));
      }
    }
  }
}

TEST_P(KernelOptions, NormsWithAGainOfOnePlusTheWeight) {
  for (const auto dtype : kDtypes) {
    const Tensors in{random({1, 5, 2, 40}, dtype), random({2, 40}, dtype), random({1, 5, 2, 40}, dtype)};
    const Tensor x = formula::leaf(in[0]);
    const Tensor w = formula::leaf(in[1]);
    const Tensor y = x / (x.square().mean(3, true) + 1e-5).sqrt() * (1 + w[0]);
    y.backward(in[2].to(at::kDouble));
    const Op op = [](const Tensors& t) {
      const auto norm = kernels::add_rms_norm(t[0].view({10, 40}), {}, t[1][0], 1e-5, {}, 1);
      const auto grads =
          kernels::add_rms_norm_backward(t[2].view({10, 40}), {}, norm.sum, norm.inverse_rms, t[1][0], 1);
      const Tensor table = t[0].new_empty({5, 0}, at::kFloat);
      const Tensor heads = at::empty_like(t[0]);
      const Tensor no_heads = t[2].narrow(2, 0, 0);
      kernels::rope_into(heads, t[0], 2, table, t[1], 1e-5, {}, RopePairs::kHalves, 1);
      const auto head_grads =
          kernels::rope_backward(t[2], no_heads, no_heads, table, t[0], t[1], 1e-5, {}, RopePairs::kHalves, 1);
      return Tensors{norm.normed.view_as(t[0]), grads.input.view_as(t[0]), grads.weight, heads, head_grads.qkv,
                     head_grads.norm_weight[0]};
    };
    check_op(device(), in, op, {y, x.grad(), w.grad()[0], y, x.grad(), w.grad()[0]}, tolerance(dtype));
  }
}

TEST_P(KernelOptions, UniformAndTruncatedNumbersHaveTheirDistributionsInAnySplit) {
  for (const bool uniform : {false, true}) {
    const auto draw = [&](int64_t first_column, int64_t columns) {
      const Tensor part = at::empty({400, columns}, device());
      kernels::fill_normal(part, {0, first_column}, {400, 500}, 7, 1, 2, uniform ? 0 : 1.5F, uniform);
      return part.cpu();
    };
    const Tensor whole = draw(0, 500);
    EXPECT_TRUE(at::equal(at::cat({draw(0, 123), draw(123, 377)}, 1), whole));

    // Kolmogorov and Smirnov's test. Of 200,000 right numbers, one sample in 1,000 is further away than this.
    const Tensor x = (std::get<0>(whole.flatten().to(at::kDouble).sort()) - 1) / 2;
    const Tensor below =
        uniform ? x / std::numbers::sqrt3 : (x / std::numbers::sqrt2).erf() / std::erf(1.5 / std::numbers::sqrt2);
    EXPECT_LT(((below + 1) / 2 - at::linspace(0, 1, x.numel())).abs().max().item<double>(), 4.4e-3);
    EXPECT_LE(x.abs().max().item<double>(), (uniform ? std::numbers::sqrt3 : 1.5) + 1e-6);
  }
}

}  // namespace
}  // namespace rhea::test
