#include "rhea/kernels/compact/compact.h"

#include "support/kernel_check.h"

namespace rhea::test {
namespace {

using kernels::CompactTensor;

ON_EACH_DEVICE(CompactKernels);

/// `runs` is for 8-bit numbers. All of it starts `offset` elements into its memory.
CompactTensor blank(const std::string& format, const Tensor& like, int64_t offset = 0, int64_t runs = 1) {
  const auto zeros = [&](at::IntArrayRef shape, at::ScalarType dtype) {
    return placed(at::zeros(shape, dtype), like.device(), offset);
  };
  if (format == "int8")
    return {zeros(like.sizes(), at::kChar), zeros({runs, ceil_div(like.numel() / runs, 128)}, at::kBFloat16)};
  if (format == "16") return {zeros(like.sizes(), at::kBFloat16)};
  return {zeros(like.sizes(), at::kBFloat16), zeros(like.sizes(), format == "32" ? at::kShort : at::kChar)};
}

/// The distance between neighbouring numbers with this many mantissa bits, at each of `values`.
Tensor spacing(const Tensor& values, int mantissa_bits) {
  return (values.to(at::kDouble).abs().log2().floor() - mantissa_bits).exp2();
}

TEST_P(CompactKernels, SixteenMoreBitsGiveBackEveryFloat) {
  const Tensor special =
      at::tensor({0x3f808000, 0x3f818000, 0x3f807fff, 0x7f7fffff, 1, 0x8000, 0, INT32_MIN, 0x7f800000});
  const Tensor bits = at::cat({special.to(at::kInt), at::randint(INT32_MIN, INT32_MAX, {9001}, at::kInt)});
  const Tensor values = bits.view(at::kFloat).nan_to_num(1, INFINITY).to(device());
  for (const int64_t offset : {0, 1}) {
    const CompactTensor split = blank("32", values, offset);
    split.store(values);
    EXPECT_TRUE(at::equal(split.float32().view(at::kInt), values.view(at::kInt)));
    const auto error = [&](const Tensor& rounded) { return (rounded.to(at::kDouble) - values).abs().nan_to_num(); };
    EXPECT_TRUE(at::equal(error(split.data), error(values.to(at::kBFloat16)))) << "the weight is a nearest bf16 number";
  }
}

TEST_P(CompactKernels, EachFormatRoundsToItsNearestNumberAndThenStays) {
  const Tensor values = (at::randn({3, 4227}).sign() * at::rand({3, 4227}).mul(14).exp2()).to(device());
  for (const auto& [format, bits] : {std::pair("24", 15), {"16", 7}, {"int8", 3}}) {
    for (const int64_t offset : {0, 1}) {
      const CompactTensor compact = blank(format, values, offset, /*runs=*/3);
      compact.store(values);
      const Tensor once = compact.float32();
      const Tensor steps = once / spacing(values, bits);
      EXPECT_TRUE(at::equal(steps, steps.round())) << format;
      EXPECT_TRUE(((once - values).abs() <= spacing(values, bits) / 2).all().item<bool>()) << format;
      compact.store(compact.decoded(), at::full({}, 5, values.options()));
      EXPECT_TRUE(at::equal(compact.float32(), once)) << format;
    }
  }
}

TEST_P(CompactKernels, StochasticRoundingHasNoBiasAndEqualsItsTwin) {
  constexpr int kSteps = 400;
  const Tensor values = (at::randn({4099}).sign() * at::rand({4099}).mul(10).exp2()).to(device());
  for (const auto& [format, bits] : {std::pair("24", 15), {"16", 7}, {"int8", 3}}) {
    const CompactTensor compact = blank(format, values), twin = blank(format, values.cpu());
    const Tensor sum = at::zeros_like(values, at::kDouble);
    for (int step = 1; step <= kSteps; ++step) {
      compact.store(values, at::full({}, step, values.options()));
      sum.add_(compact.float32());
    }
    const Tensor error = (sum / kSteps - values) / spacing(values, bits);
    EXPECT_LT(error.square().mean().sqrt().item<double>(), 0.025) << format;  // 0.02 is expected, and 0.29 to nearest.
    twin.store(values.cpu(), at::full({}, kSteps, at::kFloat));
    EXPECT_TRUE(at::equal(compact.float32().cpu(), twin.float32())) << format;
  }
}

TEST_P(CompactKernels, ASmallMeanBecomesZeroAndASmallMeanSquareDoesNot) {
  const auto stored = [&](const std::vector<float>& block) {
    const Tensor values = at::tensor(block).to(device());
    const CompactTensor compact = blank("int8", values);
    compact.store(values);
    return compact.float32().cpu();
  };
  EXPECT_TRUE(at::equal(stored({-1, 0x1.2p-15F, 0x1p-16F, 0}), at::tensor({-1.0F, 0x1.2p-15F, 0.0F, 0.0F})));
  EXPECT_TRUE(at::equal(stored({1, 0x1.4p-31F, 0x1p-60F, 0}), at::tensor({1.0F, 0x1.4p-31F, 0x1.2p-31F, 0.0F})));
  EXPECT_TRUE(at::equal(stored({0x1p-120F, -0x1p-126F}), at::tensor({0x1p-120F, -0x1p-126F})));
}

TEST_P(CompactKernels, WhatIsNotFiniteStaysSo) {
  const Tensor values = at::tensor({0x7fffffff, -1, 0x7f800000, 0x7fc00000}).to(at::kInt).view(at::kFloat).to(device());
  for (const char* format : {"32", "24", "16", "int8"}) {
    const CompactTensor compact = blank(format, values);
    compact.store(values, at::ones({}, values.options()));
    EXPECT_TRUE(at::allclose(compact.float32(), values, 0, 0, /*equal_nan=*/true)) << format;
    EXPECT_FALSE(
        (format == std::string("int8") ? compact.extra.value_or(values) : compact.data).isfinite().any().item<bool>())
        << format;
  }
}

TEST_P(CompactKernels, ABf16SumKeepsTermsThatRoundingToNearestWouldLose) {
  const Tensor start = (at::rand({5001}) + 4).to(device(), at::kBFloat16);
  const Tensor term = (at::rand({5001}) / 100).to(device());  // Below half the spacing, which is 1 / 32.
  const Tensor sum = start.clone();
  for (int seed = 1; seed <= 200; ++seed) kernels::add_stochastically(sum, term, seed);
  EXPECT_NEAR((sum.to(at::kFloat) - start).mean().item<double>() / (200 * term.mean().item<double>()), 1, 0.02);
}

}  // namespace
}  // namespace rhea::test
