// The kernels of Gated DeltaNet, against their definitions in fp64, token by token.
#include "rhea/kernels/attention/documents.h"
#include "rhea/kernels/delta_rule/delta_rule.h"
#include "rhea/kernels/head_gate/head_gate.h"
#include "rhea/kernels/short_conv/short_conv.h"
#include "support/formulas.h"
#include "support/kernel_check.h"

namespace rhea::test {
namespace {

using formula::leaf;

Tensor recurrence(const kernels::DeltaRuleInputs& x, const Tensor& is_first, bool normalizes) {
  const auto for_each_head = [&](const Tensor& keys) {
    const Tensor unit = normalizes ? keys / (keys.square().sum(3, true) + 1e-6).sqrt() : keys;
    return unit.repeat_interleave(x.v.size(2) / keys.size(2), 2).unsqueeze(4).unbind(1);
  };
  const Tensors q = for_each_head(x.q), k = for_each_head(x.k), v = x.v.unsqueeze(3).unbind(1);
  const Tensors decays = (x.g.exp() * ~is_first.unsqueeze(2)).unsqueeze(3).unsqueeze(4).unbind(1);
  const Tensors betas = x.beta.unsqueeze(3).unsqueeze(4).unbind(1);
  Tensor state = x.v.new_zeros({x.v.size(0), x.v.size(2), x.k.size(3), x.v.size(3)});
  Tensors outputs;
  for (size_t t = 0; t < q.size(); ++t) {
    state = decays[t] * state;
    state = state + betas[t] * k[t] * (v[t] - (state * k[t]).sum(2, true));
    outputs.push_back((state * q[t]).sum(2) / std::sqrt(x.k.size(3)));
  }
  return at::stack(outputs, 1);
}

/// Each token starts a document with this probability.
Tensor first_tokens(int64_t length, double probability) { return at::rand({2, length}) < probability; }

struct RuleCase {
  const char* name;
  int64_t length;
  double decay = 0.05, documents = 0;
  int64_t distinct_keys = length;
  bool normalizes = true;
  int64_t key_heads = 2, key_size = 12, value_heads = 4, value_size = 20;

  kernels::DeltaRuleInputs draw(at::Device device, at::ScalarType dtype) const {
    const auto heads = [&](int64_t tokens, int64_t count, int64_t size) {
      return at::randn({2, tokens, count, size}).to(device, dtype);
    };
    const auto uniform = [&] { return at::rand({2, length, value_heads}).to(device); };
    const Tensor keys = heads(distinct_keys, key_heads, key_size)
                            .index_select(1, at::randperm(length, at::device(device).dtype(at::kLong)) % distinct_keys);
    return {heads(length, key_heads, key_size), keys / 6, heads(length, value_heads, value_size),
            -decay * uniform().pow(4), (2.1 * uniform() - 0.1).clamp_min(0)};
  }
};

/// The output, and the gradients of q, k, v, g and beta.
Tensors run_rule(const kernels::DeltaRuleInputs& x, const kernels::DeltaRuleForm& form, const Tensor& grad) {
  const auto [out, kept] = kernels::gated_delta_rule(x, form);
  const auto grads = kernels::gated_delta_rule_backward(x, form, kept, grad);
  const Tensors heads = kernels::split_qkv(grads.qkv, x.k.size(2), x.k.size(3), x.v.size(3));
  return {out, heads[0], heads[1], heads[2], grads.g, grads.beta};
}

/// On a GPU, 16-bit inputs take both kinds of fused kernels. Those also round the operands of each matmul to bf16.
/// If all tokens have one key, the 64 terms of a chunk cancel, and their roundings add up to sqrt(64) times one.
void expect_results(const kernels::DeltaRuleInputs& x, const kernels::DeltaRuleForm& form, const Tensor& grad,
                    const Tensors& expected, bool has_one_key = false) {
  const bool is_fused = grad.is_cuda() && grad.element_size() == 2;
  const auto compare = [&](const char* kernels) {
    const Tensors results = run_rule(x, form, grad);
    for (int i = 0; const char* name : {"o", "q", "k", "v", "g", "beta"}) {
      EXPECT_TRUE(is_close(results[i], expected[i],
                           is_fused ? (has_one_key ? 8 : 2) * tolerance(at::kBFloat16) : tolerance(grad.scalar_type())))
          << name << " on the " << kernels << " kernels";
      ++i;
    }
  };
  compare("usual");
  const kernels::WithoutHopperDeltaRule general;
  if (is_fused) compare("general");
}

void check_rule(const RuleCase& c, at::Device device, at::ScalarType dtype) {
  SCOPED_TRACE(c10::str(c.name, " in ", dtype));
  const kernels::DeltaRuleInputs x = c.draw(device, dtype);
  const Tensor is_first = first_tokens(c.length, c.documents).to(device), grad = at::randn_like(x.v);
  const auto wide = [](const Tensor& input) { return input.to(at::kDouble).requires_grad_(); };
  const kernels::DeltaRuleInputs exact{wide(x.q), wide(x.k), wide(x.v), wide(x.g), wide(x.beta)};
  const Tensor out = recurrence(exact, is_first, c.normalizes);
  out.backward(grad.to(at::kDouble));
  kernels::DeltaRuleForm form{.normalizes = c.normalizes};
  if (c.documents > 0) form.starts = DocumentBounds(is_first).starts();
  expect_results(x, form, grad,
                 {out, exact.q.grad(), exact.k.grad(), exact.v.grad(), exact.g.grad(), exact.beta.grad()},
                 c.distinct_keys == 1);
}

ON_EACH_DEVICE(RecurrentKernels);

TEST_P(RecurrentKernels, TheGatedDeltaRuleAndAllItsGradients) {
  at::manual_seed(0);
  for (const RuleCase& c :
       std::vector<RuleCase>{{"two tokens", 2},
                             {"whole chunks", 128},
                             {.name = "plain keys", .length = 70, .normalizes = false},
                             {"strong decay", 150, 300},
                             {"documents", 200, 0.05, 0.02},
                             {"documents of one token", 131, 0.05, 0.7},
                             {.name = "repeated keys", .length = 150, .decay = 0.001, .distinct_keys = 12},
                             {.name = "one key", .length = 150, .decay = 0.001, .distinct_keys = 1}}) {
    for (const auto dtype : {at::kFloat, at::kBFloat16}) check_rule(c, device(), dtype);
  }
}

TEST(RecurrentKernelsGpu, ThePublishedSizesAndSequencesInSegments) {
  REQUIRE_GPU();
  at::manual_seed(0);
  check_rule({.name = "Qwen3.5", .length = 200, .key_size = 128, .value_size = 128}, at::kCUDA, at::kBFloat16);
  check_rule({.name = "OLMo", .length = 130, .documents = 0.01, .key_size = 96, .value_heads = 2, .value_size = 192},
             at::kCUDA, at::kHalf);
  check_rule({.name = "segments", .length = 2200, .decay = 0.002, .documents = 0.001}, at::kCUDA, at::kBFloat16);
}

// The tests above hold ATen's ops, which fp32 inputs take, to the recurrence.
TEST(RecurrentKernelsGpu, LongSequencesEqualTheChunksInFp64) {
  REQUIRE_GPU();
  at::manual_seed(0);
  for (const int64_t heads : {2, 16}) {
    const RuleCase c{
        .length = 4000, .decay = 0.01, .key_heads = heads, .key_size = 128, .value_heads = heads, .value_size = 128};
    const kernels::DeltaRuleInputs x = c.draw(at::kCUDA, at::kBFloat16);
    const Tensor grad = at::randn_like(x.v);
    const auto wide = [](const Tensor& input) { return input.to(at::kFloat); };
    expect_results(x, {{}, true}, grad,
                   run_rule({wide(x.q), wide(x.k), wide(x.v), x.g, x.beta}, {{}, true}, wide(grad)));
  }
}

TEST_P(RecurrentKernels, AStateCarriesTheRuleFromCallToCall) {
  at::manual_seed(0);
  const kernels::DeltaRuleInputs x = RuleCase{.length = 900, .decay = 0.002}.draw(device(), at::kBFloat16);
  const Tensor state = x.g.new_zeros({2, 4, 12, 20});
  Tensors parts;
  for (int64_t start = 0; const int64_t end : {1, 70, 71, 880, 900}) {
    const auto part = [&](const Tensor& all) { return all.slice(1, start, end); };
    parts.push_back(
        kernels::gated_delta_rule({part(x.q), part(x.k), part(x.v), part(x.g), part(x.beta)}, {{}, true}, state).out);
    start = end;
  }
  const auto wide = [](const Tensor& input) { return input.to(at::kCPU, at::kDouble); };
  const Tensor whole =
      recurrence({wide(x.q), wide(x.k), wide(x.v), wide(x.g), wide(x.beta)}, first_tokens(900, 0), true);
  EXPECT_TRUE(is_close(at::cat(parts, 1), whole, 2 * tolerance(at::kBFloat16)));
}

TEST_P(RecurrentKernels, ADocumentChangesNoBitOfTheNext) {
  at::manual_seed(0);
  const RuleCase c{.length = 900, .decay = 0.001};
  const kernels::DeltaRuleInputs x = c.draw(device(), at::kBFloat16), other = c.draw(device(), at::kBFloat16);
  const Tensor is_first = (at::arange(900, device()) == 333).expand({2, -1}), grad = at::randn_like(x.v);
  const auto spliced = [](const Tensor& a, const Tensor& b) {
    return at::cat({a.slice(1, 0, 333), b.slice(1, 333)}, 1);
  };
  const kernels::DeltaRuleForm form{DocumentBounds(is_first).starts(), true};
  const Tensors first = run_rule(x, form, grad);
  const Tensors second = run_rule(
      {spliced(other.q, x.q), spliced(other.k, x.k), spliced(1000 * other.v, x.v), x.g, spliced(other.beta, x.beta)},
      form, grad);
  for (int i = 0; i < 4; ++i) EXPECT_TRUE(at::equal(first[i].slice(1, 333), second[i].slice(1, 333))) << i;
}

TEST_P(RecurrentKernels, TheGatesOnHeads) {
  at::manual_seed(0);
  for (const int64_t size : {5, 128, 192, 300}) {
    for (const auto dtype : kDtypes) {
      for (const bool has_norm : {false, true}) {
        const Tensor x = random({2, 37, 3, size}, dtype), wider = random({2, 37, 5, size}, dtype),
                     grad = at::randn_like(x);
        const Tensor weight = random({size}, dtype);
        const Tensor wide_x = leaf(x), z = leaf(wider.slice(2, 2)), wide_weight = leaf(weight);
        const Tensor expected = has_norm
                                    ? wide_x / (wide_x.square().mean(3, true) + 0.1).sqrt() * wide_weight * at::silu(z)
                                    : wide_x * z.sigmoid();
        expected.backward(grad.to(at::kDouble));

        const kernels::HeadNorm norm{has_norm ? OptionalTensor(weight.to(device())) : std::nullopt, 0.1};
        const Tensor gate = wider.to(device()).slice(2, 2), grad_wider = at::zeros_like(wider, device());
        EXPECT_TRUE(is_close(kernels::gate_heads(x.to(device()), gate, norm), expected, tolerance(dtype)));
        const auto grads =
            kernels::gate_heads_backward(grad_wider.slice(2, 2), grad.to(device()), x.to(device()), gate, norm);
        EXPECT_TRUE(is_close(grads.x, wide_x.grad(), tolerance(dtype)));
        EXPECT_TRUE(is_close(grad_wider, at::constant_pad_nd(z.grad(), {0, 0, 2, 0}), tolerance(dtype)));
        if (has_norm) {
          EXPECT_TRUE(is_close(grads.weight, wide_weight.grad(), tolerance(at::kFloat)));
        }
      }
    }
  }
}

TEST_P(RecurrentKernels, TheShortConvolutionEqualsThatOfEachDocumentAlone) {
  at::manual_seed(0);
  for (const auto& [length, documents, channels, taps] : std::vector<std::tuple<int64_t, double, int64_t, int64_t>>{
           {2, 0, 11, 4}, {37, 0, 11, 4}, {37, 0.3, 11, 2}, {300, 0.1, 520, 4}, {37, 0.1, 8, 6}}) {
    for (const auto dtype : kDtypes) {
      const Tensor x = random({2, length, channels}, dtype), weight = random({channels, taps}, dtype),
                   grad = at::randn_like(x);
      const Tensor is_first = first_tokens(length, documents);
      is_first.select(1, 0).fill_(true);
      const Tensor wide_x = leaf(x), wide_weight = leaf(weight);
      Tensors parts;
      for (const Tensor& document :
           wide_x.flatten(0, 1).tensor_split(is_first.flatten().nonzero().flatten().slice(0, 1))) {
        const Tensor padded = at::constant_pad_nd(document.t(), {taps - 1, 0});
        parts.push_back(at::silu((padded.unfold(1, taps, 1) * wide_weight.unsqueeze(1)).sum(2)).t());
      }
      const Tensor expected = at::cat(parts).view(x.sizes());
      expected.backward(grad.to(at::kDouble));

      const OptionalTensor starts =
          documents > 0 ? OptionalTensor(DocumentBounds(is_first.to(device())).starts()) : std::nullopt;
      EXPECT_TRUE(
          is_close(kernels::short_conv(x.to(device()), weight.to(device()), starts), expected, tolerance(dtype)));
      const Tensor grad_x = at::zeros({2, length, channels + 4}, x.options().device(device()));
      const Tensor grad_weight = kernels::short_conv_backward(grad_x.slice(2, 4), x.to(device()), weight.to(device()),
                                                              starts, grad.to(device()));
      EXPECT_TRUE(is_close(grad_x, at::constant_pad_nd(wide_x.grad(), {4, 0}), tolerance(dtype)));
      EXPECT_TRUE(is_close(grad_weight, wide_weight.grad(), tolerance(at::kFloat)));
    }
  }
}

}  // namespace
}  // namespace rhea::test
