#include "rhea/framework/nn/rope.h"

#include "support/formulas.h"
#include "support/kernel_check.h"

namespace rhea::test {
namespace {

/// Each pair of the first `rotated` channels is a complex number, and is multiplied by exp(i * angle).
Tensor turned_by_formula(const Tensor& x, const Tensor& positions, int64_t rotated, RopePairs pairs) {
  if (rotated == 0) return x.clone();
  const Tensor angles = formula::rope_angles(50, rotated, {.theta = 100}).index({positions}).unsqueeze(-2);
  const Tensor firsts = at::arange(rotated / 2) * (pairs == RopePairs::kHalves ? 1 : 2);
  const Tensor seconds = firsts + (pairs == RopePairs::kHalves ? rotated / 2 : 1);
  const Tensor z =
      at::complex(x.index_select(3, firsts), x.index_select(3, seconds)) * at::polar(at::ones_like(angles), angles);
  return x.index_copy(3, firsts, at::real(z)).index_copy(3, seconds, at::imag(z));
}

ON_EACH_DEVICE(RopeFunction);

TEST_P(RopeFunction, TakesAnyPositionsPartAndPairs) {
  for (const auto& [size, rotated] :
       {std::pair{128, 128}, {128, 32}, {22, 10}, {256, 254}, {80, 20}, {6, 2}, {16, 0}}) {
    const Tensor table = rope_table({.device = device(), .max_length = 50}, rotated, {.theta = 100});
    for (const RopePairs pairs : {RopePairs::kHalves, RopePairs::kNeighbours}) {
      for (const auto dtype : kDtypes) {
        SCOPED_TRACE(str(dtype, " ", rotated, " of ", size, pairs == RopePairs::kHalves ? " in halves" : ""));
        const Tensor positions =
            dtype == at::kHalf ? at::randint(50, {67}, at::kLong) : at::randint(50, {2, 67}, at::kLong);
        const Tensor x = random({2, 3, 67, size}, dtype).to(device()).transpose(1, 2).requires_grad_();
        const Tensor grad = random(x.sizes(), dtype);
        const Tensor exact = formula::leaf(x);
        const Tensor expected = turned_by_formula(exact, positions, rotated, pairs);
        expected.backward(grad.to(at::kDouble));
        const Tensor actual = rope(x, table, positions.to(device()), pairs);
        actual.backward(grad.to(device()));
        EXPECT_TRUE(is_close(actual, expected, tolerance(dtype)));
        EXPECT_TRUE(is_close(x.grad(), exact.grad(), tolerance(dtype)));
      }
    }
  }
}

TEST(RopeMisuse, IsNamed) {
  const Tensor table = rope_table({.max_length = 4}, 8, {});
  const auto refused = [&](int64_t size, const Tensor& positions, const Strings& words) {
    return throws<std::exception>([&] { rope(at::zeros({1, 2, 1, size}), table, positions); }, words);
  };
  EXPECT_TRUE(refused(8, at::tensor({0, 4}), {"outside the table"}));
  EXPECT_TRUE(refused(8, at::tensor({-1, 0}), {"outside the table"}));
  EXPECT_TRUE(refused(8, at::tensor({0.0, 0.5}), {"integer positions"}));
  EXPECT_TRUE(refused(8, at::tensor({0, 1, 2}), {"[1, 2, 1, 8]", "[3]"}));
  EXPECT_TRUE(refused(6, at::tensor({0, 1}), {"table has shape [4, 8]", "at most 6"}));
}

}  // namespace
}  // namespace rhea::test
