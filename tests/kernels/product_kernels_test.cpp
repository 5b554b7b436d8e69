// Products with gated units as their epilogue, and products through cuBLASLt.
#include "rhea/kernels/activation/activation.h"
#include "rhea/kernels/common/beside_collectives.h"
#include "rhea/kernels/compact/compact.h"
#include "rhea/kernels/cross_entropy/cross_entropy.h"
#include "rhea/kernels/gemm/batched/batched_matmul.h"
#include "rhea/kernels/gemm/dense/matmul.h"
#include "rhea/kernels/gemm/dense/own_product.h"
#include "rhea/kernels/gemm/float8/float8_matmul.h"
#include "rhea/kernels/gemm/head/head_matmul.h"
#include "rhea/kernels/gemm/low_rank/low_rank.h"
#include "support/formulas.h"
#include "support/kernel_check.h"

namespace rhea::test {
namespace {

using formula::gated;
using formula::leaf;

ON_EACH_DEVICE(ProductKernels);

TEST_P(ProductKernels, GatedMatmulAndItsDerivative) {
  // The last has more tiles than a GPU has clusters, in a band that is not full.
  std::vector<Shape> shapes{{5, 7, 9}, {128, 128, 128}, {300, 136, 200}, {131, 1096, 392}};
  if (on_gpu()) shapes.push_back({2600, 192, 2056});
  using enum Nonlinearity;
  for (const auto& [dtype, f] :
       {std::pair{at::kHalf, kSilu}, {at::kBFloat16, kSilu}, {at::kHalf, kGeluTanh}, {at::kBFloat16, kGeluTanh}}) {
    for (const Shape& s : shapes) {
      SCOPED_TRACE(str(dtype, f == kSilu ? " SiLU " : " GELU ", at::IntArrayRef(s)));
      const auto weight = [&](int64_t rows, int64_t columns) {
        return random({rows, columns}, dtype) / std::sqrt(s[1]);
      };
      const Tensors in{random({s[0], s[1]}, dtype), weight(2 * s[2], s[1]), weight(s[1], s[2]),
                       random({s[0], 2 * s[2]}, dtype)};
      const Tensor product = leaf(in[0]).mm(leaf(in[1]).t());
      const Tensor saved = leaf(in[3]);
      gated(saved, f).backward(leaf(in[0]).mm(leaf(in[2])).detach());
      const auto on_device = [&](int i) { return in[i].to(device()); };
      const auto [gate_up, hidden] = kernels::gated_matmul(on_device(0), on_device(1), f);
      EXPECT_TRUE(is_close(gate_up, product, tolerance(dtype)));
      EXPECT_TRUE(is_close(hidden, gated(product, f), tolerance(dtype)));
      EXPECT_TRUE(at::equal(hidden, kernels::activate(gate_up, {.function = f}))) << "recomputation relies on this";
      const Tensor grad = kernels::gated_matmul_backward(on_device(0), on_device(2), on_device(3), f);
      EXPECT_TRUE(is_close(grad, saved.grad(), tolerance(dtype)));

      const kernels::BesideCollectives dealing_tiles_out(true);
      EXPECT_TRUE(at::equal(kernels::gated_matmul(on_device(0), on_device(1), f).hidden, hidden));
      const Tensor remade = at::full_like(hidden, NAN);
      EXPECT_TRUE(at::equal(kernels::gated_matmul_backward(on_device(0), on_device(2), on_device(3), f, remade), grad));
      EXPECT_TRUE(is_close(remade, gated(saved, f), tolerance(dtype)));
    }
  }
}

// The operands are small whole numbers times a power of two, so every order of summing gives the same logits.
TEST(ProductKernelsGpu, TheHeadsMatmulGivesTheLossAndItsGradient) {
  REQUIRE_GPU();
  struct Case {
    int64_t rows, dim, vocabulary;
    double unit;  // Logits reach about 130 of these.
    LogitCap cap;
    double z_loss = 0;
  };
  at::manual_seed(0);
  for (const Case& c : std::vector<Case>{{256, 128, 512, 0x1p-4},
                                         {300, 136, 5003, 0x1p-2, {}, 0.01},
                                         {130, 128, 2049, 1},
                                         {2100, 256, 4100, 2, {}, 1e-4},
                                         {256, 128, 777, 1, {30, LogitCap::Curve::kTanh}, 1e-3},
                                         {256, 128, 777, 0.5, {15, LogitCap::Curve::kAlgebraic}}}) {
    SCOPED_TRACE(str(c.vocabulary, " ids, unit ", c.unit));
    const auto whole = [&](int64_t rows) {
      return at::randint(-2, 3, {rows, c.dim}, at::device(at::kCUDA).dtype(at::kBFloat16));
    };
    const Tensor x = whole(c.rows) * c.unit, table = whole(c.vocabulary);
    if (!kernels::suits_head_matmul(x, table)) GTEST_SKIP() << "this GPU or build lacks the kernels for Hopper";
    const Tensor logits =
        x.to(at::kDouble).matmul(table.to(at::kDouble).t()).to(at::kBFloat16).to(at::kDouble).requires_grad_();
    const Tensor labels = at::randint(c.vocabulary, {c.rows}, x.options().dtype(at::kLong));
    labels.slice(0, 0, 50).copy_(logits.argmax(1).slice(0, 0, 50));
    labels.slice(0, 50, 60).fill_(-100);
    labels[60].fill_(c.vocabulary - 1);
    const Tensor capped = kernels::capped_logits(logits, c.cap).to(at::kDouble);
    const Tensor losses = at::cross_entropy_loss(capped, labels, {}, at::Reduction::None);
    const Tensor squares = capped.logsumexp(1).square() * (labels >= 0);
    ((losses + c.z_loss * squares).sum() * 0x1p-20).backward();

    for (const bool is_beside_collectives : {false, true}) {
      const kernels::BesideCollectives beside(is_beside_collectives);
      const Tensor out = x.new_empty({c.rows, round_up(c.vocabulary, 8)}).slice(1, 0, c.vocabulary);
      const auto found =
          kernels::head_matmul(out, x, table, labels, x.new_full({}, 0x1p-20, at::kFloat), c.cap, c.z_loss);
      const double of_losses = c.cap.limit > 0 ? tolerance(at::kHalf) : tolerance(at::kFloat);
      EXPECT_TRUE(is_close(found.losses, losses, of_losses));
      if (c.z_loss != 0) {
        EXPECT_TRUE(is_close(found.z_losses, squares, of_losses));
      }
      const Tensor grad_x = kernels::matmul(out, table), grad_table = at::empty_like(table, at::kFloat);
      kernels::scale_rows_(grad_x, found.row_factors);
      kernels::matmul_into(grad_table, out.t(), found.scaled_x);
      EXPECT_TRUE(is_close(grad_x, logits.grad().matmul(table.to(at::kDouble)), tolerance(at::kBFloat16)));
      EXPECT_TRUE(is_close(grad_table, logits.grad().t().matmul(x.to(at::kDouble)), tolerance(at::kBFloat16)));
    }
  }
}

TEST_P(ProductKernels, LongSidesThatAreNoMultipleOfEight) {
  const auto padded = [&](int64_t rows, int64_t columns) {
    return random({rows, round_up(columns, 8)}, at::kBFloat16).to(device()).slice(1, 0, columns);
  };
  for (const int layout : {0, 1, 2, 3}) {
    const Tensor a = layout % 2 == 0 ? padded(515, 521) : padded(521, 515).t();
    const Tensor b = layout / 2 == 0 ? padded(521, 519) : padded(519, 521).t();
    const Tensor out = padded(515, 519), bias = padded(1, 519)[0],
                 product = a.to(at::kDouble).matmul(b.to(at::kDouble));
    kernels::matmul_into(out, a, b, /*accumulate=*/false, bias);
    EXPECT_TRUE(is_close(out, product + bias, tolerance(at::kBFloat16))) << layout;
    const Tensor sum = at::ones({515, 520}, a.options().dtype(at::kFloat)).slice(1, 0, 519);
    kernels::matmul_into(sum, a, b, /*accumulate=*/true);
    EXPECT_TRUE(is_close(sum, product + 1, tolerance(at::kFloat))) << layout;
  }
}

TEST_P(ProductKernels, MatmulsWithALowRankTerm) {
  using enum Nonlinearity;
  // rows, dim, width and rank. The ranks need padding, one step, and two.
  for (const Shape& s : std::vector<Shape>{{128, 128, 128, 3}, {304, 144, 208, 32}, {2608, 1104, 2064, 80}}) {
    for (const auto& [is_quantized, f] : {std::pair{false, kSilu}, {false, kGeluTanh}, {true, kSilu}}) {
      SCOPED_TRACE(str(is_quantized ? "FP8 " : "bf16 ", f == kSilu ? "SiLU " : "GELU ", at::IntArrayRef(s)));
      const auto matrix = [&](int64_t rows, int64_t columns, double size) {
        return at::randn({rows, columns}, at::device(device()).dtype(at::kBFloat16)) * size;
      };
      const auto operand = [&, quantizes = is_quantized](const Tensor& x, float unit) {
        if (!quantizes) return Operand{x};
        return Operand{(x / unit).to(at::kFloat8_e4m3fn).contiguous(), at::tensor({unit, 0.F, 0.F, 0.F}).to(device())};
      };
      const Operand x = operand(matrix(s[0], s[1], 1), 0x1p-4);
      const auto product = [&](const Operand& weight, const kernels::LowRank& term) {
        const auto wide = [](const Operand& a) {
          return a.values.to(at::kDouble) * (a.range.defined() ? a.range[0].item<double>() : 1);
        };
        return (wide(x).mm(wide(weight).t()) + wide({term.left}).mm(wide({term.right}).t())).cpu();
      };
      const double small = 1 / std::sqrt(s[1]), thin = 1 / std::sqrt(s[3]);
      const Operand weight = operand(matrix(2 * s[2], s[1], small), 0x1p-9);
      const kernels::LowRank term{matrix(s[0], s[3], 1), matrix(2 * s[2], s[3], thin)};
      const auto units = kernels::gated_matmul_plus(x, weight, term, f);
      if (!units) GTEST_SKIP() << "needs a Hopper GPU";
      const auto [gate_up, hidden] = *units;
      EXPECT_TRUE(is_close(gate_up, product(weight, term), tolerance(at::kBFloat16)));
      EXPECT_TRUE(at::equal(hidden, kernels::activate(gate_up, {.function = f})));

      const Operand down = operand(matrix(s[1], s[2], small).t(), 0x1p-9);
      const kernels::LowRank of_down{term.left, matrix(s[3], s[2], thin).t()};
      const Tensor saved = leaf(gate_up.cpu());
      gated(saved, f).backward(product(down, of_down));
      const Tensor remade = at::full_like(hidden, NAN);
      const Tensor grad = kernels::gated_matmul_backward_plus(x, down, of_down, gate_up, f, remade).value();
      EXPECT_TRUE(is_close(grad, saved.grad(), tolerance(at::kBFloat16)));
      EXPECT_TRUE(is_close(remade, hidden, tolerance(at::kBFloat16)));
      const kernels::BesideCollectives dealing_tiles_out(true);
      EXPECT_TRUE(at::equal(kernels::gated_matmul_backward_plus(x, down, of_down, gate_up, f, {}).value(), grad));

      if (s[0] * s[2] < kernels::kFewestOwnResults) continue;
      EXPECT_TRUE(at::equal(kernels::matmul_plus(x, weight, term).value(), gate_up));
      EXPECT_TRUE(
          is_close(kernels::matmul_plus(x, down, of_down).value(), product(down, of_down), tolerance(at::kBFloat16)));
    }
  }
}

TEST_P(ProductKernels, BothGradientsOfALowRankTerm) {
  // rows, columns and rank. The last two ranks have no kernel of their own.
  for (const Shape& s : std::vector<Shape>{
           {1, 8, 8}, {131, 1096, 16}, {300, 520, 32}, {on_gpu() ? 4101 : 9, 9000, 16}, {40, 24, 3}, {40, 24, 64}}) {
    SCOPED_TRACE(str(at::IntArrayRef(s)));
    const auto columns = [&](int64_t count) {
      return random({s[0], count + 16}, at::kBFloat16).to(device()).narrow(1, 8, count);
    };
    const Tensor grad = columns(s[1]);
    const kernels::LowRank term{columns(s[2]), random({s[1], s[2]}, at::kBFloat16).to(device())};
    const kernels::LowRank found{columns(s[2]), at::full_like(term.right, NAN, at::kFloat)};
    kernels::low_rank_gradients_into(found, grad, term, 0.5);
    const Tensor half = grad.to(at::kDouble) / 2;
    EXPECT_TRUE(is_close(found.left, half.mm(term.right.to(at::kDouble)), tolerance(at::kBFloat16)));
    EXPECT_TRUE(is_close(found.right, half.t().mm(term.left.to(at::kDouble)), tolerance(at::kFloat)));
  }
}

TEST_P(ProductKernels, AWeightsGradientIsAddedStochasticallyAsByTwoKernels) {
  for (const Shape& s : std::vector<Shape>{{1552, 144, 2064}, {5008, 1104, 3408}}) {
    const auto matrix = [&](int64_t rows, int64_t columns) {
      return at::randn({rows, columns}, at::device(device()).dtype(at::kBFloat16));
    };
    const Tensor a = matrix(s[1], s[0]).t(), b = matrix(s[1], s[2]);
    const Tensor sum = matrix(s[0], s[2]) * 300, expected = sum.clone(), term = at::empty_like(sum);
    if (!kernels::add_matmul_stochastically(sum, a, b, 7)) GTEST_SKIP() << "needs a Hopper GPU";
    kernels::run_own_product({term, a, b});
    kernels::add_stochastically(expected, term, 7);
    EXPECT_TRUE(at::equal(sum, expected)) << at::IntArrayRef(s);

    // Sums of small integers are exact in FP8 too.
    const Tensor left = a.sign().contiguous(), right = b.t().sign().contiguous();
    const Tensor range = at::tensor({0.5F, 0.F, 0.F, 0.F}).to(device());
    const auto codes = [&](const Tensor& x) { return Operand{(2 * x).to(at::kFloat8_e4m3fn), range}; };
    ASSERT_TRUE(kernels::add_float8_matmul_stochastically(sum, codes(left), codes(right), 8));
    kernels::add_stochastically(expected, left.to(at::kFloat).mm(right.to(at::kFloat).t()), 8);
    EXPECT_TRUE(at::equal(sum, expected)) << at::IntArrayRef(s);
  }
}

TEST_P(ProductKernels, TheOwnProductInALinearsThreeForms) {
  const kernels::BesideCollectives dealing_tiles_out(true);
  // The last two have many tiles for each cluster, of few steps and of many. Rows are wider than they are used.
  for (const Shape& s :
       std::vector<Shape>{{8, 8, 8}, {300, 136, 200}, {131, 1096, 392}, {9000, 40, 5000}, {3000, 520, 3400}}) {
    SCOPED_TRACE(str(at::IntArrayRef(s)));
    const auto matrix = [&](int64_t rows, int64_t columns, at::ScalarType dtype) {
      return at::randn({rows, round_up(columns, 8) + 8}, at::device(device()).dtype(dtype)).slice(1, 0, columns);
    };
    const Tensor a = matrix(s[0], s[1], at::kBFloat16);
    const Tensor b = matrix(s[1], s[2], at::kBFloat16);
    if (!kernels::suits_own_product({matrix(s[0], s[2], at::kBFloat16), a, b})) GTEST_SKIP() << "needs a Hopper GPU";
    const Tensor expected = a.to(at::kDouble).mm(b.to(at::kDouble));
    const auto column_major = [&](const Tensor& x) { return matrix(x.size(1), x.size(0), at::kBFloat16).t().copy_(x); };
    for (const auto& [left, right] : {std::pair{a, b}, {a, column_major(b)}, {column_major(a), b}}) {
      const Tensor out = matrix(s[0], s[2], at::kBFloat16);
      kernels::run_own_product({out, left, right});
      EXPECT_TRUE(is_close(out, expected, tolerance(at::kBFloat16)));
    }
    const Tensor twice = matrix(s[0], s[2], at::kFloat);
    for (const bool accumulate : {false, true}) kernels::run_own_product({twice, column_major(a), b, {}, accumulate});
    EXPECT_TRUE(is_close(twice, 2 * expected, tolerance(at::kFloat)));
  }
}

TEST_P(ProductKernels, BesideCollectivesAnyChoiceGivesTheProduct) {
  const Tensor a = random({on_gpu() ? 1104 : 24, 1112}, at::kBFloat16).to(device());
  const Tensor expected = a.to(at::kDouble).mm(a.to(at::kDouble).t());
  const Tensor stack = a.expand({8, -1, -1}).contiguous();
  const Tensor squares = kernels::batched_matmul(stack, stack.mT(), {.symmetric = true});
  const kernels::BesideCollectives beside(true);
  EXPECT_TRUE(at::equal(kernels::batched_matmul(stack, stack.mT(), {.symmetric = true}), squares));
  for (int place = -1; place < 10; ++place) {  // The first is timed, and the last is no candidate's.
    kernels::ProductChoices choices = kernels::product_choices();
    for (auto& choice : choices) choice.second = place;
    kernels::adopt_product_choices(choices);
    EXPECT_TRUE(is_close(kernels::matmul(a, a.t()), expected, tolerance(at::kBFloat16))) << place;
  }
}

TEST_P(ProductKernels, EveryLayoutWithBiasAndAccumulation) {
  for (const int64_t size : {24L, on_gpu() ? 1104L : 40L}) {  // The larger is timed on a GPU.
    const Tensor a = random({size, size + 8}, at::kBFloat16).to(device());
    const Tensor b = random({size + 8, size + 16}, at::kBFloat16).to(device());
    const Tensor bias = 10 * random({size + 16}, at::kBFloat16).to(device());
    const Tensor expected = a.to(at::kDouble).mm(b.to(at::kDouble));
    for (const Tensor& left : {a, a.t().contiguous().t()}) {
      for (const Tensor& right : {b, b.t().contiguous().t()}) {
        EXPECT_TRUE(is_close(kernels::matmul(left, right, bias), expected + bias, tolerance(at::kBFloat16)));
        const Tensor twice = at::full_like(expected, NAN, at::kFloat);
        for (const bool accumulate : {false, true}) kernels::matmul_into(twice, left, right, accumulate);
        EXPECT_TRUE(is_close(twice, 2 * expected, tolerance(at::kFloat)));
      }
    }
  }
}

}  // namespace
}  // namespace rhea::test
