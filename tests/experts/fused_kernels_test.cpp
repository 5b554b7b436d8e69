// The fused kernels for routing and for the experts' products, against plain loops and fp64.
#include "rhea/kernels/common/beside_collectives.h"
#include "rhea/kernels/gemm/experts/expert_matmul.h"
#include "rhea/kernels/routing/routing.h"
#include "rhea/kernels/top_experts/top_experts.h"
#include "support/formulas.h"
#include "support/kernel_check.h"

namespace rhea::test {
namespace {

/// Distinct for each token.
Tensor random_ids(int64_t tokens, int64_t top_k, int64_t experts) {
  return at::rand({tokens, experts}).argsort(1L, false).slice(1, 0, top_k).contiguous();
}

Shape values_of(const Tensor& tensor) {
  const Tensor host = tensor.cpu().to(at::kLong).contiguous();
  return {host.const_data_ptr<int64_t>(), host.const_data_ptr<int64_t>() + host.numel()};
}

/// 1 where x is among the `count` highest of its last axis.
Tensor is_among_highest(const Tensor& x, int64_t count) {
  return (x.argsort(-1L, true).argsort(-1L, false) < count).to(at::kDouble);
}

ON_EACH_DEVICE(FusedExpertKernels);

TEST_P(FusedExpertKernels, TheChoiceAndItsDerivative) {
  const std::vector<std::pair<int64_t, kernels::ChoiceRule>> cases{{5, {5, false, false, 1}},
                                                                   {128, {8, false, true, 1}},
                                                                   {70, {3, true, false, 0.5}},
                                                                   {256, {8, true, true, 2.5, 8, 4}}};
  for (const auto& [experts, rule] : cases) {
    SCOPED_TRACE(experts);
    const Tensor logits = formula::leaf(at::randn({37, experts}));
    const Tensor bias = 0.01 * at::randn({experts});
    const Tensor grad_gains = at::randn({37, experts});
    const Tensor grad_scores = at::randn({37, experts});
    const Tensor scores = rule.sigmoid ? logits.sigmoid() : logits.softmax(1);
    const Tensor groups = (scores.detach() + bias).view({37, rule.groups, -1});
    const Tensor allowed = is_among_highest((groups * is_among_highest(groups, 2)).sum(2), rule.best_groups);
    const Tensor chosen = is_among_highest((groups + 10 * allowed.unsqueeze(2)).flatten(1), rule.top_k);
    const Tensor gains =
        rule.scale * scores * chosen / (rule.normalises ? (scores * chosen).sum(1, true) : at::ones({1}));
    (gains * grad_gains + scores * grad_scores).sum().backward();

    const auto top = kernels::top_experts(logits.detach().to(device(), at::kFloat), bias.to(device()), rule);
    const Tensor load = at::ones({experts}, top.scores.options().dtype(at::kDouble));
    const Tensor grad = kernels::top_experts_backward(grad_gains.to(device()).gather(1, top.ids),
                                                      grad_scores.to(device()), top.scores, top.ids, rule, load);
    EXPECT_TRUE(is_close(top.scores, scores, 1e-6));
    EXPECT_TRUE(is_close(at::zeros_like(top.scores).scatter_(1, top.ids, top.weights), gains, 1e-6));
    EXPECT_TRUE(is_close(grad, logits.grad(), 1e-5));
    EXPECT_TRUE(at::equal(load.cpu(), 1 + chosen.sum(0)));

    for (const float tie : {0.0F, NAN}) {
      const Tensor ids = kernels::top_experts(at::full_like(top.scores, tie), 0 * bias.to(device()), rule).ids.cpu();
      EXPECT_EQ(at::zeros({37, experts}).scatter_(1, ids, 1).sum().item<int64_t>(), 37 * rule.top_k) << tie;
    }
  }
}

TEST_P(FusedExpertKernels, SortingIsStable) {
  for (const auto& [tokens, experts, first, count, alignment] : std::vector<std::array<int64_t, 5>>{
           {4500, 3, 0, 18'000, 8}, {700, 70, 0, 2800, 64}, {700, 70, 900, 1000, 8}, {0, 3, 0, 0, 8}}) {
    const Tensor ids = random_ids(tokens, 4, experts + 4) - 2;
    const Shape flat = values_of(ids);
    Shape row_of_choice(flat.size(), -1);
    Shape choice_of_row;
    Shape ends;
    for (int64_t expert = 0, place = 0; expert < experts; ++expert) {
      const int64_t start = std::ssize(choice_of_row);
      for (int64_t choice = 0; choice < std::ssize(flat); ++choice) {
        if (flat[choice] != expert) continue;
        ++place;
        if (place <= first || place > first + count) continue;
        row_of_choice[choice] = std::ssize(choice_of_row);
        choice_of_row.push_back(choice);
      }
      ends.push_back(round_up(std::max(start + 1, std::ssize(choice_of_row)), alignment));
      choice_of_row.resize(ends.back(), -1);
    }
    const auto rows = kernels::sort_by_expert(ids.to(device()), experts, first, count, alignment);
    choice_of_row.resize(rows.choice_of_row.size(0), -1);
    EXPECT_EQ(values_of(rows.ends), ends);
    EXPECT_EQ(values_of(rows.row_of_choice), row_of_choice);
    EXPECT_EQ(values_of(rows.choice_of_row), choice_of_row);
  }
}

TEST_P(FusedExpertKernels, SlotsGoToTheEarliestTokens) {
  constexpr int64_t kTokens = 400;
  constexpr int64_t kRanks = 5;
  const Tensor ids = random_ids(kTokens, 3, 4 * kRanks);
  for (const auto& [capacity, packed] : {std::pair{kTokens, true}, {kTokens, false}, {200L, false}}) {
    Shape slot_of_token(kTokens * kRanks, -1);
    Shape token_of_slot(kRanks * capacity, -1);
    Shape counts(kRanks);
    int64_t dropped = 0;
    for (int64_t rank = 0; rank < kRanks; ++rank) {
      const int64_t start = packed ? c10::sum_integers(counts) : rank * capacity;
      const Shape choices = values_of((ids.div(4, "floor") == rank).sum(1));
      for (int64_t token = 0; token < kTokens; ++token) {
        if (counts[rank] == capacity) dropped += choices[token];
        if (counts[rank] == capacity || choices[token] == 0) continue;
        slot_of_token[token * kRanks + rank] = start + counts[rank];
        token_of_slot[start + counts[rank]++] = token;
      }
    }
    const auto slots = kernels::assign_slots(ids.to(device()), 4, kRanks, capacity, packed);
    EXPECT_EQ(values_of(slots.slot_of_token), slot_of_token);
    EXPECT_EQ(values_of(slots.token_of_slot), token_of_slot);
    EXPECT_EQ(values_of(slots.counts), counts);
    EXPECT_EQ(slots.dropped.item<int64_t>(), dropped);
    EXPECT_EQ(dropped > 0, capacity < kTokens);
  }
}

/// The four experts have two tiles, no token, less than a tile, and a tile and a bit. Rows are left over after them.
void check_products(at::Device device, at::ScalarType dtype, int64_t dim, int64_t width) {
  SCOPED_TRACE(str(dtype, " ", dim, " x ", width));
  const Tensor ids = at::tensor({0L, 2L, 3L, -1L})
                         .repeat_interleave(at::tensor({500L, 70L, 270L, 160L}))
                         .index_select(0, at::randperm(1000));
  const Tensors in{random({1000, dim}, dtype), random({1000, dim}, dtype), random({4, 2 * width, dim}, dtype) / 8,
                   random({4, dim, width}, dtype) / 8, at::rand({1000})};
  const Tensor x = formula::leaf(in[0]);
  const Tensor w13 = formula::leaf(in[2]);
  const Tensor w2 = formula::leaf(in[3]);
  const Tensor p = formula::leaf(in[4]);
  Tensor y = 0 * x;
  for (int64_t e = 0; e < 4; ++e) {
    const Tensors both = at::linear(x, w13[e]).chunk(2, 1);
    y = y + (p * (ids == e)).unsqueeze(1) * at::linear(at::silu(both[0]) * both[1], w2[e]);
  }
  y.backward(in[1].to(at::kDouble));

  Tensors t;
  for (const Tensor& input : in) t.push_back(input.to(device));
  const auto [row_of, token_of, ends] =
      kernels::sort_by_expert(ids.view({-1, 1}).to(device), 4, 0, 1000, kernels::expert_row_alignment(t[0]));
  const kernels::HiddenUnits units{.weights = t[4].index_select(0, token_of.clamp_min(0)) * (token_of >= 0)};
  const kernels::SortedRows inputs = kernels::sorted_rows(t[0], token_of);
  const kernels::SortedRows grad = kernels::sorted_rows(t[1], token_of);
  const auto [gate_up, hidden] = kernels::expert_units(inputs, t[2], ends, units);
  const auto [grad_both, grad_p] = kernels::expert_units_backward(grad, t[3], gate_up, ends, units);
  const double limit = 2 * tolerance(dtype);  // Each result has been rounded four times on its way.
  EXPECT_TRUE(is_close(kernels::sum_rows(kernels::expert_matmul(hidden, t[3].mT(), ends), row_of), y, limit));
  EXPECT_TRUE(is_close(kernels::sum_rows(kernels::expert_matmul(grad_both, t[2], ends), row_of), x.grad(), limit));
  EXPECT_TRUE(is_close(kernels::sum_rows(grad_p.unsqueeze(1), row_of).squeeze(1), p.grad(), limit));
  for (const auto& [type, times] : {std::pair{dtype, 1}, {at::kFloat, 2}}) {
    const Tensor grad_w13 = at::full_like(t[2], NAN, type);
    const Tensor grad_w2 = at::full_like(t[3], NAN, type);
    for (int i = 0; i < times; ++i) {
      kernels::expert_outer_into(grad_w13, {grad_both}, inputs, ends, /*accumulate=*/i > 0);
      kernels::expert_outer_into(grad_w2, grad, {hidden}, ends, /*accumulate=*/i > 0);
    }
    EXPECT_TRUE(is_close(grad_w13, times * w13.grad(), limit)) << type;
    EXPECT_TRUE(is_close(grad_w2, times * w2.grad(), limit)) << type;
  }
}

TEST_P(FusedExpertKernels, ProductsAndTheirGradients) {
  check_products(device(), at::kBFloat16, 328, 264);
  check_products(device(), at::kHalf, 64, 24);
  const kernels::BesideCollectives dealing_tiles_out(true);
  check_products(device(), at::kBFloat16, 136, 136);
}

// Hopper's kernel takes only widths that are multiples of 8.
TEST_P(FusedExpertKernels, ProductsOfAnyWidthOnAnyGpu) {
  check_products(device(), at::kBFloat16, 141, 67);
  check_products(device(), at::kHalf, 13, 130);
}

}  // namespace
}  // namespace rhea::test
