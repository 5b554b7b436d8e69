#include <fstream>
#include <random>

#include "rhea/framework/compile/fuser/kernel_cache.h"
#include "rhea/framework/optim/orthogonalizer.h"
#include "rhea/kernels/activation/activation.h"
#include "rhea/kernels/matrix_step/matrix_step.h"
#include "support/kernel_check.h"
#include "support/process.h"
#include "support/training.h"

namespace rhea::test {
namespace {

using Function = std::function<Tensors(const Tensors&)>;

/// Runs with the back end `fuse`, and looks at what it dumps.
class Fuser : public DeviceTest {
 protected:
  Tensor normal(at::IntArrayRef shape, at::ScalarType dtype = at::kFloat) const {
    return random(shape, dtype).to(device());
  }

  Strings dumped(const std::string& extension) const {
    Strings texts;
    for (const auto& entry : fs::directory_iterator(dump.path())) {
      if (entry.path().extension() == extension) texts.push_back(read_file(entry.path()));
    }
    return texts;
  }

  /// Results, the inputs afterwards, and the gradients of a fixed random weighting of the results.
  static Tensors outcome(const Function& function, Tensors inputs, bool differentiates, bool exactly) {
    for (Tensor& x : inputs) {
      x = exactly ? x.to(at::kCPU, x.is_floating_point() ? at::kDouble : x.scalar_type(), false, true) : x.clone();
      x.requires_grad_(differentiates && x.is_floating_point());
    }
    Tensors all = function(inputs);
    Tensor loss;
    for (const Tensor& y : all) {
      const Tensor term = (y * at::arange(y.numel()).sin().to(at::kBFloat16).view(y.sizes()).to(y.options())).sum();
      if (y.requires_grad()) loss = loss.defined() ? loss + term : term;
    }
    if (loss.defined()) loss.backward();
    for (const Tensor& x : inputs)
      all.push_back(x.grad().defined() ? x.grad() : differentiates ? at::zeros_like(x) : x);
    return all;
  }

  /// Against the same function run eagerly in double precision.
  static void expect_a_match(const Function& function, const Tensors& inputs, double limit,
                             bool differentiates = true) {
    const Tensors expected = outcome(function, inputs, differentiates, true);
    const Tensors eager = function(outcome([](const Tensors&) { return Tensors{}; }, inputs, false, false));
    const Tensors actual = outcome(compile(function), inputs, differentiates, false);
    ASSERT_EQ(actual.size(), expected.size());
    for (size_t i = 0; i < actual.size(); ++i) {
      // A gradient that cancels to nothing has no relative error.
      const Tensor one = at::ones({1}, at::kDouble) * 1e-2;
      const auto anchored = [&](const Tensor& x) {
        return at::cat({x.detach().to(at::kCPU, at::kDouble).flatten(), one});
      };
      EXPECT_EQ(actual[i].sizes(), expected[i].sizes()) << "tensor " << i;
      EXPECT_TRUE(is_close(anchored(actual[i]), anchored(expected[i]), limit)) << "tensor " << i;
      EXPECT_TRUE(i >= eager.size() || actual[i].dtype() == eager[i].dtype()) << "tensor " << i;
    }
  }

  TempDir dump;
  std::shared_ptr<Messages> log = std::make_shared<Messages>();
  CompileScope scope{make_backend({.backend = "fuse", .dump_dir = dump.path(), .logger = log})};
};
INSTANTIATE_TEST_SUITE_P(, Fuser, testing::Values(at::kCPU, at::kCUDA), device_label);

using T = const Tensor&;
using Step = Tensor (*)(T, T);

// Each is well conditioned, so that a chain of them is too.
const std::vector<Step> kSteps{
    [](T a, T b) { return at::add(a, b, 0.5); },
    [](T a, T b) { return a - 2 * b; },
    [](T a, T b) { return a * b.tanh(); },
    [](T a, T b) { return a / (1 + b.square()); },
    [](T a, T b) { return at::maximum(a, b + 0.1) - at::minimum(a, b - 0.1) / 2; },
    [](T a, T b) { return at::where((a > 0.3) & ~(b >= 1), a, b); },
    [](T a, T b) { return at::lerp(a, b.to(a.dtype()), 0.25).addcmul(a.sin(), b.cos(), 0.3); },
    [](T a, T b) { return a.addcdiv(b, 2 + a.abs(), -0.7); },
    [](T a, T b) { return (1 + a.abs()).pow(b.sigmoid()); },
    [](T a, T b) { return a.masked_fill(at::logical_or(a < -1, a == 7), 0.5) + b.detach(); },
    [](T a, T /*b*/) { return at::silu(a) + at::relu(a - 0.2); },
    [](T a, T /*b*/) { return at::gelu(a) - at::gelu(a, "tanh") / 2; },
    [](T a, T /*b*/) { return at::softplus(a, 2) + at::elu(a) - at::leaky_relu(a, 0.1) * at::mish(a).tanh(); },
    [](T a, T /*b*/) { return a.clamp(-1, 0.7).exp() + a.clamp_max(1).expm1().erf(); },
    [](T a, T /*b*/) {
      return (2 + a * a).log() + a.square().log1p() * (1 + a.pow(2)).rsqrt() - (3 + a.abs()).sqrt().reciprocal();
    },
    [](T a, T /*b*/) { return (1 - a).to(at::kDouble).neg().to(a.dtype()) + (a > 0).to(at::kLong) * 0.25; },
    [](T a, T b) { return a - b.mean(-1, true); },
    [](T a, T b) { return a * (b.square().sum(-1, true) + 1).rsqrt(); },
    [](T a, T b) { return a + (b.amax(-1, true) - b.amin(-1, true)).tanh(); },
    [](T a, T b) { return a / (1 + b.var(at::IntArrayRef{-1}, false, true) + b.norm(2, -1, true)); },
    [](T a, T b) { return a.softmax(-1) + b.log_softmax(-1).tanh(); },
    [](T a, T b) { return a + b.logsumexp(-1).unsqueeze(-1).tanh(); },
    [](T a, T /*b*/) { return at::layer_norm(a, {a.size(-1)}, {}, {}, 0.5) + at::rms_norm(a, {a.size(-1)}, {}, 0.5); },
    [](T a, T /*b*/) { return a.unsqueeze(0).transpose(0, -1).tanh().transpose(-1, 0).reshape(a.sizes()); },
    [](T a, T /*b*/) { return at::cat({-a.slice(-1, 1), a.slice(-1, 0, 1)}, -1); },
    [](T a, T b) { return (a + b).mul_(0.5).tanh_(); }};

TEST_P(Fuser, RandomGraphsMatchEagerInValuesAndGradients) {
  const std::vector<Shape> domains{{3, 5, 64}, {2, 3, 7}, {4, 1, 1000}, {40, 9, 8}, {2, 2, 8200}};
  for (uint32_t seed = 0; seed < (on_gpu() ? 30 : 200); ++seed) {  // On a GPU, each takes several compilations.
    SCOPED_TRACE(str("seed ", seed));
    at::manual_seed(seed);
    const Shape& s = domains[seed % domains.size()];
    const auto dtype = seed % 3 == 0 || s[2] > 1000 ? at::kDouble : at::kFloat;  // Long sums cancel too much for fp32.
    const Tensors inputs{normal(s, dtype),
                         normal({s[1], s[0], s[2]}, dtype).transpose(0, 1),
                         normal({s[2]}, dtype),
                         normal({s[0], s[1], 1}, dtype),
                         normal({s[1], s[2]}, dtype),
                         normal({1}, dtype)};
    const Function graph = [seed](Tensors values) {
      std::mt19937 dice(seed);
      for (uint32_t i = 0; i < 6; ++i) {
        const Tensor a = dice() % 3 > 0 && i > 0 ? values.back() : values[dice() % values.size()];
        const Tensor b = values[dice() % values.size()];
        values.push_back(kSteps[i == 0 ? seed % kSteps.size() : dice() % kSteps.size()](a, b));
      }
      return Tensors{values.back(), values[values.size() - 3]};
    };
    expect_a_match(graph, inputs, dtype == at::kDouble ? 1e-9 : 1e-4);
  }
  EXPECT_EQ(log->text, "");
}

TEST_P(Fuser, ANormAndItsActivationAreOneKernelEachWayAndRoundOnce) {
  const Function function = [](const Tensors& t) {
    const Tensor x = t[0].view({-1, t[1].size(0)});
    return Tensors{at::silu(x * (x.square().mean(-1, true) + 1e-5).rsqrt() * t[1] + t[2])};
  };
  size_t kernels = 0;
  for (const auto dtype : {at::kBFloat16, at::kHalf}) {
    for (const Shape& s : {Shape{700, 4096}, {3000, 64}, {5, 50}, {3, 9000}}) {
      const double one_rounding = 0.3 * tolerance(dtype);  // Half a spacing at most, and much less in the mean.
      expect_a_match(function, {normal(s, dtype), normal({s[1]}, dtype), normal({s[1]}, dtype)}, one_rounding);
    }
    EXPECT_EQ(dumped(".cu").size(), kernels += 2);
  }
  EXPECT_TRUE(mentions(join(dumped(".trace")), {"aten::silu: fused"}));
  EXPECT_TRUE(mentions(join(dumped(".group")), {"= rsqrt(v", "sum the rows of"}));
  EXPECT_EQ(dumped(".log").size(), on_gpu() ? kernels : 0);
}

TEST_P(Fuser, RotaryVariantsNeedNoWarning) {
  const Function rotations = [](const Tensors& t) {
    const Tensors halves = t[0].to(at::kFloat).to(t[0].dtype()).chunk(2, -1);
    const Tensors pairs = (2 * t[0]).unflatten(-1, {-1, 2}).unbind(-1);
    const auto turned = [&](const Tensors& x) {
      return Tensors{x[0] * t[1].cos() - x[1] * t[1].sin(), x[1] * t[1].cos() + x[0] * t[1].sin()};
    };
    return Tensors{at::cat(turned(halves), -1), at::stack(turned(pairs), -1).flatten(-2)};
  };
  expect_a_match(rotations, {normal({2, 5, 3, 32}), normal({5, 1, 16})}, 1e-5);
  EXPECT_EQ(log->text, "");
}

TEST_P(Fuser, AnOptimizersUpdatesInPlaceAreOneKernel) {
  const Function adam = [](const Tensors& t) {
    t[2].lerp_(t[1], 0.1);
    t[3].mul_(0.95).addcmul_(t[1], t[1], 0.05);
    t[0].mul_(0.99).addcdiv_(t[2], t[3].sqrt() + 1e-3, -0.1);
    return Tensors{};
  };
  expect_a_match(adam, {normal({33, 40}), normal({33, 40}), normal({33, 40}), normal({33, 40}).abs()}, 1e-5, false);
  EXPECT_EQ(dumped(".cu").size(), 1);
}

TEST_P(Fuser, AMatrixRuleMayCallItsKernelsInside) {
  const Tensor control = at::zeros({sizeof(kernels::UpdateControl) / sizeof(float)}, device());
  control[offsetof(kernels::UpdateControl, grad_factor) / sizeof(float)] = 1;
  const Function rule = [&](const Tensors& t) {
    const Tensor before = t[1].mul_(0.5) + 1;
    const Tensor x = kernels::accumulate_momentum({t[0].tanh()}, {t[1]}, {0.9F}, control, at::kFloat).x;
    return Tensors{Orthogonalizer()(Matrices::whole(x * 2)) + before};
  };
  const Tensors inputs{normal({8, 16}), normal({1, 8, 16})};
  const Tensors expected = outcome(rule, inputs, false, false);
  const Tensors actual = outcome(compile(rule), inputs, false, false);
  for (size_t i = 0; i < actual.size(); ++i) EXPECT_TRUE(is_close(actual[i], expected[i], 1e-4)) << i;
  EXPECT_EQ(log->text, "");
}

TEST_P(Fuser, ChangesInPlaceAreSeenAsEagerSeesThem) {
  const std::vector<Function> functions{[](const Tensors& t) {
                                          const Tensor before = t[0] * 2;
                                          t[0].add_(t[1]);
                                          return Tensors{before, t[0] + 1, t[0].t() * 3, t[0].mm(t[1])};
                                        },
                                        [](const Tensors& t) {
                                          t[0].copy_(t[0].t() + t[0].sum(-1, true));
                                          t[1].slice(0, 1).copy_(t[1].slice(0, 0, -1) * 2);
                                          return Tensors{t[1].clone()};
                                        },
                                        [](const Tensors& t) {
                                          const Tensor state = t[1].slice(1, 0, 1);
                                          state.lerp_(t[0].square().mean(-1, true), 0.5).abs_();
                                          return Tensors{t[0].div_(state.sqrt() + 1).cumsum_(0)};
                                        },
                                        [](const Tensors& t) {
                                          const Tensor whole = t[1] * 2;
                                          const Tensor row = whole[0];
                                          whole.add_(t[0].add_(1));
                                          return Tensors{whole, row};
                                        },
                                        [](const Tensors& t) {
                                          const Tensor before = t[1][0] * 2;
                                          at::batch_norm(t[0], {}, {}, t[1][0], t[1][1], true, 0.5, 1e-5, false);
                                          return Tensors{before};
                                        },
                                        [](const Tensors& t) {
                                          const Tensor whole = t[0] * t[1];
                                          const Tensor part = whole.slice(0, 2);
                                          const Tensor copy = part + 0;
                                          part.mul_(2);
                                          whole.add_(1);
                                          return Tensors{whole, part, copy};
                                        }};
  for (const Function& function : functions) expect_a_match(function, {normal({8, 8}), normal({8, 8})}, 1e-5, false);
  expect_a_match(functions.back(), {normal({8, 8}), normal({8, 8})}, 1e-5);
  const Function overwritten = [](const Tensors& t) {
    const Tensor product = t[0].mm(t[1]);
    const Tensor used = (product + 1).sin().mm(t[1]);
    return Tensors{product.relu_() + used};
  };
  expect_a_match(overwritten, {normal({8, 8}), normal({8, 8})}, 1e-4);

  const Tensor x = normal({4}).requires_grad_();
  const Tensor factor = normal({4});
  const Tensor y = compile([](T a, T b) { return a * b; })(x, factor);
  factor.add_(1);
  EXPECT_TRUE(throws<Error>([&] { y.sum().backward(); }, {"changed in place"}));
}

TEST_P(Fuser, AGuardThatForcesAValueDoesNotCostItsGradient) {
  const Function function = [](const Tensors& t) {
    const Tensor y = t[0].sin();
    {
      const at::AutoDispatchBelowADInplaceOrView as_in_a_kernel;
      y.mm(y);
    }
    return Tensors{y};
  };
  expect_a_match(function, {normal({8, 8})}, 1e-5);
}

TEST_P(Fuser, WhatIsExactInEagerStaysExact) {
  const Tensor x = normal({256, 64}).abs();
  const Tensor steps = at::arange(256, x.options()).unsqueeze(1) + 1;
  const auto compiled = compile([](T a, T step) {
    return Tensors{(a / a.amax(-1, true)).amax(-1), ((a * 8).round() * step / step).floor(), at::lerp(a + 1e6, a, 1.0),
                   (0 * a + 1e9).log_softmax(-1)};
  });
  const Tensors y = compiled(x, steps);
  EXPECT_TRUE(y[0].eq(1).all().item<bool>());
  EXPECT_TRUE(at::equal(y[1], (x * 8).round()));
  EXPECT_TRUE(at::equal(y[2], x));
  EXPECT_TRUE(is_close(y[3], at::full_like(x, -std::log(64)), 1e-6));
}

TEST_P(Fuser, LibraryCallsSplitTheRegionAndOtherOpsDrawOneWarning) {
  const Function attends = [](const Tensors& t) {
    const Tensor q = at::linear(t[0].tanh(), t[1]) / 16;
    return Tensors{at::scaled_dot_product_attention(q, t[0] * 0.5, t[0], {}, 0, true).sigmoid()};
  };
  const auto dtype = on_gpu() ? at::kHalf : at::kFloat;
  expect_a_match(attends, {normal({1, 2, 24, 256}, dtype), normal({256, 256}, dtype)}, 10 * tolerance(dtype));
  const Tensor x = normal({4, 16});
  EXPECT_TRUE(is_close(compile([](T a) { return kernels::activate(a * 2, {}) + 1; })(x),
                       kernels::activate(x * 2, {}) + 1, 1e-6));
  EXPECT_TRUE(
      mentions(join(dumped(".trace")), {"linear: library call", "attention: library call", "activate: library call"}));
  EXPECT_EQ(log->text, "");

  const Function scans = [](const Tensors& t) { return Tensors{(t[0] * 2).cumsum(1).tanh()}; };
  for (int call = 0; call < 2; ++call) expect_a_match(scans, {x}, 1e-5);
  EXPECT_EQ(log->text,
            "the compiled function \"function\" calls aten::cumsum, which cannot be fused and runs eagerly\n");
  const CompileScope strict(make_backend({.backend = "fuse", .strict = true}));
  EXPECT_TRUE(throws([&] { compile(scans, "scan")({x}); }, {"\"scan\"", "aten::cumsum", "compile.strict"}));
}

TEST_P(Fuser, ScalesByAShapeFactorForEveryMixOfScalars) {
  const auto on_device = compile([](T x, T rows, T columns) { return x * (rows / columns).sqrt(); });
  const auto on_host =
      compile([](T x, int64_t rows, double columns) { return x * std::sqrt(static_cast<double>(rows) / columns); });
  for (const Shape& s : {Shape{3, 8}, {24, 16}}) {
    const Tensor x = normal(s);
    const Tensor expected = x * std::sqrt(static_cast<double>(s[0]) / static_cast<double>(s[1]));
    EXPECT_TRUE(is_close(on_host(x, s[0], static_cast<double>(s[1])), expected, 1e-6));
    for (const auto top : {at::kFloat, at::kDouble, at::kLong}) {
      for (const auto bottom : {at::kFloat, at::kDouble, at::kInt}) {
        for (const at::Device place : {device(), at::Device(at::kCPU)}) {
          const Tensor y = on_device(x, at::full({}, s[0], top).to(place), at::full({}, s[1], bottom).to(place));
          EXPECT_TRUE(is_close(y, expected, 1e-6)) << top << " " << bottom;
          EXPECT_EQ(y.scalar_type(), at::kFloat);
        }
      }
    }
  }
}

TEST_P(Fuser, OneKernelServesAShardAndTheGatheredMatrixInAnyOrder) {
  const auto normalise = [](T x) { return x / x.norm(2, -1, true) * std::sqrt(x.size(0)); };
  const auto compiled = compile(normalise);
  const std::vector<Shape> others{{64, 96}, {64, 192}, {1, 96}, {7, 9001}};
  for (int call = 0; call < 1000; ++call) {
    const Tensor x = normal(call % 37 == 5 ? others[call % others.size()] : Shape{16, 96});
    ASSERT_TRUE(is_close(compiled(x), normalise(x), 1e-5)) << call;
  }
  EXPECT_EQ(compiled(normal({0, 96})).sizes(), (Shape{0, 96}));
  EXPECT_EQ(dumped(".cu").size(), 1);
}

TEST_P(Fuser, MisuseIsNamed) {
  Tensor escaped;
  compile([&](T x) { escaped = x + 1; })(normal({2}));
  EXPECT_TRUE(throws<Error>([&] { escaped.sum(); }, {"used after the call"}));
  const auto layered = compile([](T x) { return scale_gradient(x + 1, x); });
  EXPECT_TRUE(throws<Error>([&] { layered(normal({1})); }, {"cannot call a layer"}));
  EXPECT_TRUE(at::equal(compile([](T x) { return x + 1; })(at::zeros({2})), at::ones({2})));
}

TEST(FuserCache, SourcesCompileWithoutAGpuAndDamagedEntriesAreReplaced) {
  if (RHEA_WITH_CUDA == 0) GTEST_SKIP() << "needs NVRTC";
  const TempDir dump;
  const CompileScope scope(make_backend({.backend = "fuse", .dump_dir = dump.path()}));
  const Tensor x = at::randn({2, 8}, at::kBFloat16).requires_grad_();
  const Tensor weight = at::randn({8}, at::kDouble).requires_grad_();
  compile([](Tensor a, T b) {
    for (const Step step : kSteps) a = step(a, b).to(at::kHalf);
    return a.floor().ceil().round().sign() + a * (a > 0).to(at::kInt).abs().amax(-1, true);
  })(x, weight)
      .sum()
      .backward();

  const TempDir cache;
  setenv("RHEA_CACHE_DIR", cache.path().c_str(), 1);
  std::string source;
  for (const auto& entry : fs::directory_iterator(dump.path())) {
    if (entry.path().extension() != ".cu") continue;
    EXPECT_TRUE(fuser::machine_code(read_file(entry.path()), 90, "").starts_with("\177ELF"));
    if (source.empty() || entry.file_size() < source.size()) source = read_file(entry.path());
  }
  fs::remove_all(cache.path() / "kernels");
  auto rival = std::async(std::launch::async, fuser::machine_code, source, 80, "");
  const std::string code = fuser::machine_code(source, 80, "");
  EXPECT_EQ(rival.get(), code);
  const std::vector<fs::path> files(fs::directory_iterator(cache.path() / "kernels"), {});
  ASSERT_EQ(files.size(), 1);
  const auto written = fs::last_write_time(files[0]);
  EXPECT_EQ(fuser::machine_code(source, 80, ""), code);
  EXPECT_EQ(fs::last_write_time(files[0]), written);
  fs::resize_file(files[0], fs::file_size(files[0]) - 1);
  EXPECT_EQ(fuser::machine_code(source, 80, ""), code);
  unsetenv("RHEA_CACHE_DIR");
}

ON_EACH_DEVICE(FuserMesh);

TEST_P(FuserMesh, TrainsInTheGraphAsEagerDoesAlone) {
  on_ranks(4, [&](const WorldPtr& world) {
    const auto norm = compile([](T x, T gain) { return at::gelu(at::layer_norm(x, {x.size(-1)}, gain)); });
    const ProbeHook hook([&](T hidden, Weight& spare) { return norm(hidden, spare.tensor()); });
    TestRun alone(probe_config(device_name(), {"compile.backend=eager", "training.local_batch_size=8"}));
    TestRun run(probe_config(device_name(),
                             Degrees{1, 2, 2}.overrides(8, 2) + Strings{"compile.backend=fuse", "compile.strict=true"}),
                {.world = world});
    EXPECT_TRUE(all_close(run.steps(4).gradients(), alone.steps(4).gradients(), 1e-4));
    EXPECT_EQ(run.trainer->is_captured(), on_gpu());
  });
}

}  // namespace
}  // namespace rhea::test
