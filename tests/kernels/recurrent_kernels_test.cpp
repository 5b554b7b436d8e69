// The gated delta rule and the short convolution, against their definitions in fp64, token by token.
#include "rhea/kernels/attention/documents.h"
#include "rhea/kernels/delta_rule/delta_rule.h"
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

ON_EACH_DEVICE(RecurrentKernels);

TEST_P(RecurrentKernels, TheGatedDeltaRuleAndAllItsGradients) {
  struct Case {
    const char* name;
    int64_t length;
    double decay = 0.05, documents = 0;
    bool repeats_keys = false, normalizes = true;
    at::ScalarType dtype = at::kFloat;
  };
  at::manual_seed(0);
  for (const Case& c : std::vector<Case>{{"two tokens", 2},
                                         {"whole chunks", 128},
                                         {.name = "plain keys", .length = 70, .normalizes = false},
                                         {"strong decay", 150, 300},
                                         {"documents", 200, 0.05, 0.02},
                                         {"documents of one token", 131, 0.05, 0.7},
                                         {.name = "repeated keys", .length = 150, .decay = 0.001, .repeats_keys = true},
                                         {.name = "bf16", .length = 150, .documents = 0.01, .dtype = at::kBFloat16}}) {
    SCOPED_TRACE(c.name);
    const Tensor keys = at::randn({2, c.repeats_keys ? 1 : c.length, 2, 12}).expand({-1, c.length, -1, -1}) / 6;
    const Tensors in{at::randn({2, c.length, 2, 12}).to(c.dtype), keys.to(c.dtype),
                     at::randn({2, c.length, 4, 20}).to(c.dtype), -c.decay * at::rand({2, c.length, 4}).pow(4),
                     2 * at::rand({2, c.length, 4})};
    const Tensor is_first = first_tokens(c.length, c.documents), grad = at::randn_like(in[2]);
    const kernels::DeltaRuleInputs wide{leaf(in[0]), leaf(in[1]), leaf(in[2]), leaf(in[3]), leaf(in[4])};
    const Tensor expected = recurrence(wide, is_first, c.normalizes);
    expected.backward(grad.to(at::kDouble));

    const auto here = [&](int i) { return in[i].to(device()); };
    const kernels::DeltaRuleInputs x{here(0), here(1), here(2), here(3), here(4)};
    kernels::DeltaRuleForm form{.normalizes = c.normalizes};
    if (c.documents > 0) form.starts = DocumentBounds(is_first.to(device())).starts();
    EXPECT_TRUE(is_close(kernels::gated_delta_rule(x, form), expected, tolerance(c.dtype)));
    const kernels::DeltaRuleInputs grads = kernels::gated_delta_rule_backward(x, form, grad.to(device()));
    using Inputs = kernels::DeltaRuleInputs;
    for (const auto& [name, input] :
         {std::pair{"q", &Inputs::q}, {"k", &Inputs::k}, {"v", &Inputs::v}, {"g", &Inputs::g}, {"beta", &Inputs::beta}})
      EXPECT_TRUE(is_close(grads.*input, (wide.*input).grad(), tolerance(c.dtype))) << name;
  }
}

TEST_P(RecurrentKernels, TheShortConvolutionEqualsThatOfEachDocumentAlone) {
  at::manual_seed(0);
  for (const auto& [length, documents] : {std::pair{2L, 0.0}, {37L, 0.0}, {37L, 0.3}}) {
    for (const auto dtype : kDtypes) {
      const Tensor x = random({2, length, 11}, dtype), weight = random({11, 4}, dtype), grad = at::randn_like(x);
      const Tensor is_first = first_tokens(length, documents);
      is_first.select(1, 0).fill_(true);
      const Tensor wide_x = leaf(x), wide_weight = leaf(weight);
      Tensors parts;
      for (const Tensor& document :
           wide_x.flatten(0, 1).tensor_split(is_first.flatten().nonzero().flatten().slice(0, 1))) {
        const Tensor padded = at::constant_pad_nd(document.t(), {3, 0});
        parts.push_back(at::silu((padded.unfold(1, 4, 1) * wide_weight.unsqueeze(1)).sum(2)).t());
      }
      const Tensor expected = at::cat(parts).view(x.sizes());
      expected.backward(grad.to(at::kDouble));

      const OptionalTensor starts =
          documents > 0 ? OptionalTensor(DocumentBounds(is_first.to(device())).starts()) : std::nullopt;
      EXPECT_TRUE(
          is_close(kernels::short_conv(x.to(device()), weight.to(device()), starts), expected, tolerance(dtype)));
      const auto grads = kernels::short_conv_backward(x.to(device()), weight.to(device()), starts, grad.to(device()));
      EXPECT_TRUE(is_close(grads.x, wide_x.grad(), tolerance(dtype)));
      EXPECT_TRUE(is_close(grads.weight, wide_weight.grad(), tolerance(at::kFloat)));
    }
  }
}

}  // namespace
}  // namespace rhea::test
