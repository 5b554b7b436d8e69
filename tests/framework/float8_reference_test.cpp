// Each layer under the FP8 recipe, against FP8's arithmetic in double precision. One value that is rounded at another
// place moves across FP8's steps, so the formulas round to bf16 wherever a kernel stores a tensor.
#include "rhea/framework/nn/matmul/float8.h"
#include "rhea/framework/rhea.h"
#include "support/formulas.h"

namespace rhea::test {
namespace {

using formula::leaf;

constexpr int64_t kTokens = 256, kDim = 128, kHidden = 144;
constexpr Init kFloat8Init{.deviation = 0.1F};

/// Two roundings to bf16. The same layers without FP8 differ by 4% and more.
constexpr double kTolerance = 0x1p-7;

using Rounding = Tensor (*)(const Tensor&);

template <at::ScalarType kFormat>
Tensor to_float8(const Tensor& x) {
  const Tensor unit = (x.abs().max() / 448).log2().ceil().exp2();
  return (x / unit).to(at::kFloat).to(kFormat).to(at::kDouble) * unit;
}
Tensor to_bf16(const Tensor& x) { return x.to(at::kBFloat16).to(at::kDouble); }
Tensor as_it_is(const Tensor& x) { return x; }
constexpr Rounding kE4m3 = to_float8<at::kFloat8_e4m3fn>;

Tensor rounded(const Tensor& x, Rounding value, Rounding gradient) {
  const Tensor y = x + (value(x) - x).detach();
  y.register_hook(gradient);
  return y;
}
Tensor stored(const Tensor& x) { return rounded(x, to_bf16, to_bf16); }

Tensor float8_linear(const Tensor& x, const Tensor& weight, Rounding gradient = kE4m3) {
  return stored(rounded(at::linear(rounded(x, kE4m3, as_it_is), rounded(weight, kE4m3, as_it_is)), as_it_is, gradient));
}

/// A kernel that quantizes the hidden units itself stores neither them nor the gradient of gate_up in bf16.
Tensor gated_mlp(const Tensor& x, const Tensor& first, const Tensor& second, const Tensor& share, bool is_fused) {
  const Rounding between = is_fused ? as_it_is : to_bf16;
  const Tensor product = at::linear(rounded(x, kE4m3, as_it_is), rounded(first, kE4m3, as_it_is));
  const Tensor gate_up = rounded(rounded(product, as_it_is, kE4m3), to_bf16, between);
  return float8_linear(rounded(formula::gated(gate_up) * share, between, to_bf16), second);
}

class Layers final : public Module {
 public:
  using Module::add;
  using Module::Module;
};

class Float8Layers : public DeviceTest {
 protected:
  using Layer = std::function<Tensor(const Tensor& x)>;

  /// Compares the result and all gradients, with scales that are measured in the pass and with delayed ones.
  void check(const Layer& layer, const Layer& formula) {
    context_.recipe->allocate(device());
    for (const Parameter* parameter : layers_.parameters())
      weights_[parameter->name] = leaf(parameter->compute.local());
    const Tensor x = at::randn({kTokens, kDim}).to(at::kBFloat16);
    const Tensor wide_x = leaf(x);
    const Tensor expected = formula(wide_x);
    const Tensor grad = at::randn(expected.sizes()).to(at::kBFloat16);
    expected.backward(grad.to(at::kDouble));
    for (int step = 0; step < 2; ++step) {
      context_.recipe->start_step(Mesh());
      for (Weight* weight : layers_.weights()) weight->forget_gradient();
      const Tensor input = x.to(device()).detach().requires_grad_();
      const Tensor y = layer(input);
      y.backward(grad.to(device()));
      EXPECT_TRUE(is_close(y, expected, kTolerance));
      EXPECT_TRUE(is_close(input.grad(), wide_x.grad(), kTolerance));
      expect_weight_gradients();
      context_.recipe->end_step(Mesh(), at::zeros({1}, device()));
    }
  }

  // Tensor cores sum FP8 with fewer bits, which moves a rare value across one of FP8's steps. That changes single
  // elements of a weight's gradient by much, so only the norm of the error counts.
  void expect_weight_gradients() {
    for (const Parameter* parameter : layers_.parameters()) {
      const Tensor expected = weights_.at(parameter->name).grad();
      const Tensor error = (parameter->grad.local().cpu() - expected).norm() / expected.norm();
      EXPECT_LT(error.item<double>(), kTolerance) << parameter->name;
    }
  }

  const Tensor& weight(const std::string& name) const { return weights_.at(name + ".weight"); }

  const Context context_{.device = device(), .dtype = at::kBFloat16, .recipe = float8_recipe(/*with_head=*/true)};
  Layers layers_{{&context_, ""}};
  Named weights_;
};
INSTANTIATE_TEST_SUITE_P(, Float8Layers, testing::Values(at::kCPU, at::kCUDA), device_label);

TEST_P(Float8Layers, ALinear) {
  auto& linear = layers_.add<Linear>("w", kDim, kHidden, kFloat8Init);
  check([&](const Tensor& x) { return linear(x); }, [&](const Tensor& x) { return float8_linear(x, weight("w")); });
}

// The norm writes only FP8, which a Linear that is too narrow for it cannot read.
TEST_P(Float8Layers, ANormBeforeAWideAndANarrowLinear) {
  auto& norm = layers_.add<RmsNorm>("norm", kDim, 1e-5);
  auto& wide = layers_.add<Linear>("wide", kDim, kHidden, kFloat8Init);
  auto& narrow = layers_.add<Linear>("narrow", kDim, 1, kFloat8Init);
  check(
      [&](const Tensor& x) {
        Residual stream(x);
        const Activation normed = norm.for_linear(stream);
        return at::cat({wide(normed), narrow(normed)}, 1);
      },
      [&](const Tensor& x) {
        const Tensor normed = formula::rms_norm(x, weight("norm"), 1e-5);
        return at::cat({float8_linear(normed, weight("wide")), at::linear(stored(normed), weight("narrow"))}, 1);
      });
}

TEST_P(Float8Layers, AGatedMlp) {
  auto& mlp = layers_.add<GatedMlp>("mlp", kDim, kHidden, kFloat8Init, kFloat8Init);
  check([&](const Tensor& x) { return mlp(x); },
        [&](const Tensor& x) {
          return gated_mlp(x, at::cat({weight("mlp.w1"), weight("mlp.w3")}), weight("mlp.w2"), at::ones({1}),
                           /*is_fused=*/true);
        });
}

TEST_P(Float8Layers, Experts) {
  constexpr int64_t kExperts = 2;
  auto& experts = layers_.add<rhea::Experts>("experts", kExperts, kDim, kDim, kFloat8Init, kFloat8Init);
  const Tensor shares = at::rand({kTokens, kExperts});
  check(
      [&](const Tensor& x) {
        return experts(x, {at::arange(kExperts, device()).repeat({kTokens, 1}), shares.to(device())});
      },
      [&](const Tensor& x) {
        Tensor sum = at::zeros_like(x);
        for (int64_t e = 0; e < kExperts; ++e) {
          sum = sum + gated_mlp(x, weights_.at("experts.w13").narrow(0, 2 * e, 2).flatten(0, 1),
                                weights_.at("experts.w2")[e], shares.narrow(1, e, 1), /*is_fused=*/on_gpu());
        }
        return sum;
      });
}

TEST_P(Float8Layers, TheHead) {
  auto& head = layers_.add<Head>("output", kHidden, kDim, kFloat8Init);
  context_.recipe->allocate(device());
  context_.recipe->start_step(Mesh());
  const Tensor x = at::randn({kTokens, kDim}).to(at::kBFloat16);
  const Tensor labels = at::randint(kHidden, {1, kTokens}, at::kLong);
  const Head::Loss loss =
      head.loss(x.to(device()), {.labels = labels.to(device()), .grad_scale = at::ones({1}, device())});

  const Tensor wide_x = leaf(x);
  weights_["output.weight"] = leaf(head.weight().value());
  const Tensor logits = float8_linear(wide_x, weight("output"), to_float8<at::kFloat8_e5m2>);
  const Tensor expected = at::cross_entropy_loss(logits, labels[0], {}, at::Reduction::Sum);
  expected.backward();
  EXPECT_TRUE(is_close(loss.sum, expected, 1e-4));
  EXPECT_TRUE(is_close(loss.grad_hidden, wide_x.grad(), kTolerance));
  expect_weight_gradients();
}

}  // namespace
}  // namespace rhea::test
