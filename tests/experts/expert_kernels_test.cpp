#include "rhea/kernels/activation/activation.h"
#include "rhea/kernels/gemm/grouped/grouped_matmul.h"
#include "rhea/kernels/routing/routing.h"
#include "support/formulas.h"
#include "support/kernel_check.h"

namespace rhea::test {
namespace {

ON_EACH_DEVICE(ExpertKernels);

TEST_P(ExpertKernels, SortingPadsEveryExpertAndPassesOverForeignIds) {
  const auto rows = kernels::sort_by_expert(at::tensor({2L, 0L, 7L, 2L, -3L, 0L}).view({3, 2}).to(device()), 3);
  EXPECT_TRUE(at::equal(rows.ends.cpu(), at::tensor({8, 16, 24})));
  EXPECT_TRUE(at::equal(rows.row_of_choice.flatten().cpu(), at::tensor({16L, 0L, -1L, 17L, -1L, 1L})));
  EXPECT_TRUE(at::equal(rows.choice_of_row.cpu(), at::full({32}, -1L).index_put_({at::tensor({0L, 1L, 16L, 17L})},
                                                                                 at::tensor({1L, 5L, 0L, 3L}))));
}

TEST_P(ExpertKernels, RangesOfTheSortedChoicesTakeEachOnce) {
  const Tensor ids = at::tensor({2L, 0L, 7L, 2L, -3L, 0L}).view({3, 2}).to(device());  // Sorted, they are 1, 5, 0, 3.
  const std::vector<Shape> expected{{16, 0, -1, -1, -1, 1}, {-1, -1, -1, 16, -1, -1}, Shape(6, -1)};
  for (int64_t round = 0; round < 3; ++round) {
    const auto rows = kernels::sort_by_expert(ids, 3, 3 * round, 3);
    EXPECT_TRUE(at::equal(rows.row_of_choice.flatten().cpu(), at::tensor(expected[round]))) << round;
    EXPECT_TRUE(at::equal(rows.ends.cpu(), at::tensor({8, 16, 24})));
    EXPECT_EQ((rows.choice_of_row >= 0).sum().item<int>(), (Shape{3, 1, 0}[round]));
  }
}

TEST_P(ExpertKernels, ATokenTakesOneSlotPerRankWhileTheyLast) {
  const Tensor ids = at::tensor({0L, 1L, 1L, 2L, 1L, 0L}).view({3, 2}).to(device());
  const auto fixed = kernels::assign_slots(ids, 2, 2, 2, /*packed=*/false);
  EXPECT_TRUE(at::equal(fixed.slot_of_token.flatten().cpu(), at::tensor({0L, -1L, 1L, 2L, -1L, -1L})));
  EXPECT_TRUE(at::equal(fixed.token_of_slot.cpu(), at::tensor({0L, 1L, 1L, -1L})));
  EXPECT_EQ(fixed.dropped.item<int>(), 2);
  const auto packed = kernels::assign_slots(ids.slice(0, 1), 2, 2, 3, /*packed=*/true);
  EXPECT_TRUE(at::equal(packed.token_of_slot.cpu(), at::tensor({0L, 1L, 0L, -1L, -1L, -1L})));
  EXPECT_TRUE(at::equal(packed.counts.cpu(), at::tensor({2L, 1L})));
  const auto padded = kernels::assign_slots(at::cat({at::full_like(ids, -1), ids}), 2, 2, 2, /*packed=*/false);
  EXPECT_TRUE(at::equal(padded.token_of_slot.cpu(), at::tensor({3L, 4L, 4L, -1L})));
  EXPECT_EQ(padded.dropped.item<int>(), 2);
}

TEST_P(ExpertKernels, WeightedSwigluAndSumRows) {
  for (const auto dtype : kDtypes) {
    for (const auto& [rows, width] : {std::pair{5L, 7L}, {70L, 520L}}) {
      const Tensors in{random({rows, 2 * width}, dtype), at::randn({rows}), random({rows, width}, dtype),
                       at::randint(-1, rows, {9, 6}, at::kLong)};
      const Tensor x = formula::leaf(in[0]);
      const Tensor weights = formula::leaf(in[1]);
      const Tensor y = at::silu(x.slice(1, 0, width)) * x.slice(1, width) * weights.unsqueeze(1);
      y.backward(in[2].to(at::kDouble));
      const Tensor sums = (at::embedding(in[2].to(at::kDouble), in[3].clamp_min(0)) * (in[3] >= 0).unsqueeze(2)).sum(1);
      const Op op = [](const Tensors& t) {
        const auto grads = kernels::activate_backward(t[2], t[0], {.weights = t[1]});
        return Tensors{kernels::activate(t[0], {.weights = t[1]}), grads.x, grads.weights,
                       kernels::sum_rows(t[2], t[3])};
      };
      check_op(device(), in, op, {y, x.grad(), weights.grad(), sums}, tolerance(dtype));
    }
  }
}

TEST_P(ExpertKernels, GroupedProducts) {
  const Shape sizes{8, 200, 8, 72};
  for (const auto dtype : kDtypes) {
    for (const auto& [k, n] : {std::pair{13L, 70L}, {136L, 72L}}) {
      const Tensors in{random({296, k}, dtype), random({4, k, n}, dtype), random({296, n}, dtype),
                       at::tensor(sizes).cumsum(0).to(at::kInt)};
      const auto groups = [&](const Tensor& x) { return x.slice(0, 0, 288).to(at::kDouble).split_with_sizes(sizes); };
      Tensors rows;
      Tensors outers;
      for (int g = 0; g < 4; ++g) {
        rows.push_back(groups(in[0])[g].mm(in[1][g].to(at::kDouble)));
        outers.push_back(groups(in[0])[g].t().mm(groups(in[2])[g]));
      }
      const Op op = [](const Tensors& t) {
        const Tensor twice = at::full_like(t[1], NAN, at::kFloat);
        for (const bool accumulate : {false, true}) kernels::grouped_outer_into(twice, t[0], t[2], t[3], accumulate);
        return Tensors{kernels::grouped_matmul(t[0], t[1], t[3]).slice(0, 0, 288),
                       kernels::grouped_matmul(t[0], t[1].mT().contiguous().mT(), t[3]).slice(0, 0, 288), twice};
      };
      check_op(device(), in, op, {at::cat(rows), at::cat(rows), 2 * at::stack(outers)}, tolerance(dtype));
    }
  }
}

}  // namespace
}  // namespace rhea::test
