#include "attention/cases.h"

#include "rhea/framework/runtime/autograd.h"

namespace rhea::test {
namespace {

/// A query that sees one key has no gradient, and no relative error.
testing::AssertionResult is_close_or_zero(const Tensor& actual, const Tensor& expected, double limit) {
  return expected.abs().max().item<double>() < 1e-9 ? is_close(actual.to(at::kDouble) + 1, expected + 1, limit)
                                                    : is_close(actual, expected, limit);
}

}  // namespace

AttentionCase AttentionCase::draw(std::mt19937& chance, at::ScalarType dtype, int64_t multiple) {
  const auto one_of = [&]<class T>(std::initializer_list<T> values) {
    return values.begin()[chance() % values.size()];
  };
  const auto one_in = [&](unsigned count) { return chance() % count == 0; };
  AttentionCase c{.dtype = dtype, .batch = one_of({1, 2, 3})};
  c.length = round_up(one_of({2, 31, 128, 129, 256, 400, 640}), multiple);
  c.kv_heads = one_of({1, 2, 3});
  c.heads = c.kv_heads * one_of({1, 2, 4});
  std::tie(c.size, c.value_size) =
      one_of({std::pair{64, 64}, {128, 128}, {128, 128}, {192, 128}, {20, 36}, {96, 64}, {256, 256}, {136, 200}});
  c.causal = !one_in(4);
  if (one_in(2)) c.document_length = one_of({1.0, 3.0, 40.0, 200.0, 1e9});
  if (one_in(2)) c.window = one_of({1, 7, 128, 200, 100'000});
  if (one_in(3)) c.scale = one_of({0.03, 0.15});
  if (one_in(4)) c.softcap = one_of({1.5, 30.0});
  c.sinks = one_in(3);
  c.mask = multiple == 1 && one_in(8);
  c.max_score = one_in(4);
  c.uses_log_sum_exp = one_in(3);
  return c;
}

std::string AttentionCase::text() const {
  return c10::str(dtype, " [", batch, ", ", length, ", ", heads, "/", kv_heads, ", ", size, "/", value_size,
                  "] causal ", causal, ", documents ", document_length.value_or(0), ", window ", window.value_or(0),
                  ", scale ", scale.value_or(0), ", softcap ", softcap.value_or(0), ", sinks ", sinks, ", mask ", mask,
                  ", max_score ", max_score, ", log_sum_exp ", uses_log_sum_exp);
}

Tensor random_first_tokens(int64_t batch, int64_t length, double mean) { return at::rand({batch, length}) < 1 / mean; }

Attended explicit_attention(const Tensor& q, const Tensor& k, const Tensor& v, const AttentionSpec& spec,
                            const Tensor& is_first) {
  const int64_t length = q.size(1);
  const int64_t group = q.size(2) / k.size(2);
  Tensor scores =
      at::einsum("bihd,bjhd->bhij", {q, k.repeat_interleave(group, 2)}) * spec.scale.value_or(1 / std::sqrt(q.size(3)));
  if (spec.softcap) scores = *spec.softcap * (scores / *spec.softcap).tanh();
  if (spec.mask) scores = scores + *spec.mask;
  const Tensor distance = at::arange(length, q.device()).unsqueeze(1) - at::arange(length, q.device());
  Tensor seen = distance.abs() < spec.window.value_or(length);
  if (spec.causal) seen = seen & (distance >= 0);
  if (is_first.defined()) {
    const Tensor numbers = is_first.to(q.device()).cumsum(1);
    seen = seen & (numbers.unsqueeze(2) == numbers.unsqueeze(1)).unsqueeze(1);
  }
  scores = scores.masked_fill(~seen, -INFINITY);
  const Tensor max_score = scores.detach().amax({0, 2, 3});
  if (spec.sinks) scores = at::cat({scores, spec.sinks->view({1, -1, 1, 1}).expand({q.size(0), -1, length, 1})}, 3);
  const Tensor weights = scores.softmax(3).narrow(3, 0, length);
  return {at::einsum("bhij,bjhd->bihd", {weights, v.repeat_interleave(group, 2)}), scores.logsumexp(3), max_score};
}

void check_case(at::Device device, const AttentionCase& c, const Mesh& cp) {
  SCOPED_TRACE(c.text());
  at::manual_seed(c.length);
  const auto heads = [&](int64_t count, int64_t size) {
    return random({c.batch, c.length, count, size}, c.dtype).to(device);
  };
  const Tensors whole{heads(c.heads, c.size), heads(c.kv_heads, c.size), heads(c.kv_heads, c.value_size)};
  const Tensor grad_out = heads(c.heads, c.value_size);
  const Tensor grad_log_sum_exp = heads(c.heads, 1).squeeze(3).to(at::kFloat);
  const Tensor sinks = (2 + at::randn({c.heads})).to(device);
  const Tensor is_first = c.document_length ? random_first_tokens(c.batch, c.length, *c.document_length) : Tensor();
  AttentionSpec spec{.causal = c.causal,
                     .window = c.window,
                     .scale = c.scale,
                     .softcap = c.softcap,
                     .wants_max_score = c.max_score,
                     .cp = cp};
  if (c.document_length) spec.documents.emplace(is_first.to(device));
  if (c.mask) spec.mask = random({c.batch, 1, c.length, c.length}, c.dtype).to(device);
  const auto differentiate = [&](const Attended& results, const Mesh& share) {
    backpropagate({results.out, results.log_sum_exp.transpose(1, 2)},
                  {own_tokens(grad_out, share), c.uses_log_sum_exp ? own_tokens(grad_log_sum_exp, share) : Tensor()});
  };

  Tensors exact;
  Tensors own;
  for (const Tensor& x : whole) {
    exact.push_back(x.to(at::kDouble).requires_grad_());
    own.push_back(own_tokens(x, cp).detach().requires_grad_());
  }
  const Tensor exact_sinks = sinks.to(at::kDouble).requires_grad_();
  if (c.sinks) spec.sinks = exact_sinks;
  const Attended expected = explicit_attention(exact[0], exact[1], exact[2], spec, is_first);
  differentiate(expected, {});
  if (c.sinks) spec.sinks = sinks.requires_grad_();
  const Attended actual = attention(own[0], own[1], own[2], spec);
  differentiate(actual, cp);

  const double limit = 2 * tolerance(c.dtype);  // Probabilities are rounded too.
  EXPECT_TRUE(is_close(actual.out, own_tokens(expected.out, cp), limit));
  EXPECT_TRUE(
      is_close(actual.log_sum_exp.transpose(1, 2), own_tokens(expected.log_sum_exp.transpose(1, 2), cp), limit / 4));
  ASSERT_EQ(actual.max_score.defined(), c.max_score);
  if (c.max_score) {
    EXPECT_TRUE(is_close(actual.max_score, expected.max_score, limit / 4));
  }
  for (const int i : {0, 1, 2})
    EXPECT_TRUE(is_close_or_zero(own[i].grad(), own_tokens(exact[i].grad(), cp), limit)) << "qkv"[i];
  if (!c.sinks) return;
  cp.all_reduce(sinks.grad());
  EXPECT_TRUE(is_close(sinks.grad(), exact_sinks.grad(), limit));
}

}  // namespace rhea::test
