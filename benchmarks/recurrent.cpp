// Forward and backward of Gated DeltaNet's kernels, in bf16. recurrent.py has the same shapes of the rule in Python.
#include <ATen/ATen.h>

#include "benchmarks.h"
#include "rhea/kernels/attention/documents.h"
#include "rhea/kernels/delta_rule/delta_rule.h"
#include "rhea/kernels/head_gate/head_gate.h"
#include "rhea/kernels/short_conv/short_conv.h"

namespace rhea {
namespace {

struct RuleShape {
  std::string name;
  int64_t batch, length, key_heads, key_size, value_heads, value_size;
};

Tensor normal_values(at::IntArrayRef shape) { return at::randn(shape, at::TensorOptions(kGpu).dtype(at::kBFloat16)); }

void time_rule(const std::string& name, const RuleShape& s, const OptionalTensor& starts = {}) {
  const auto keys = [&] { return normal_values({s.batch, s.length, s.key_heads, s.key_size}); };
  const auto uniform = [&] { return at::rand({s.batch, s.length, s.value_heads}, kGpu); };
  const Tensor grad = normal_values({s.batch, s.length, s.value_heads, s.value_size});
  const kernels::DeltaRuleInputs x{keys(), keys(), at::randn_like(grad), -0.1 * uniform(), uniform()};
  const kernels::DeltaRuleForm form{starts, /*normalizes=*/true};
  report(name, [&] { kernels::gated_delta_rule_backward(x, form, kernels::gated_delta_rule(x, form).kept, grad); });
}

}  // namespace

void time_recurrent() {
  const std::vector<RuleShape> shapes{{"usual", 4, 4096, 16, 128, 16, 128}, {"long", 1, 32'768, 16, 128, 16, 128},
                                      {"thin", 1, 32'768, 2, 128, 2, 128},  {"grouped", 2, 4096, 16, 128, 32, 128},
                                      {"olmo", 2, 4096, 30, 96, 30, 192},   {"odd", 3, 1000, 5, 72, 5, 88}};
  for (const RuleShape& s : shapes) time_rule(s.name, s);
  for (const RuleShape& s : {shapes[0], shapes[1]})
    time_rule(s.name + ", documents", s, DocumentBounds(first_tokens(s.batch, s.length, 600)).starts());
  {
    const kernels::WithoutHopperDeltaRule general;
    time_rule("usual, general kernels", shapes[0]);
  }

  const Tensor y = normal_values({4, 4096, 8192}), grad_y = at::empty_like(y),
               grad_qkv = normal_values({4, 4096, 6144});
  const Tensor taps = normal_values({6144, 4}), o = normal_values({4, 4096, 16, 128}), grad = at::randn_like(o);
  report("convolution", [&] {
    kernels::short_conv(y.slice(2, 0, 6144), taps, {});
    kernels::short_conv_backward(grad_y.slice(2, 0, 6144), y.slice(2, 0, 6144), taps, {}, grad_qkv);
  });
  const auto gate_of = [](const Tensor& all) { return all.slice(2, 6144).unflatten(2, {16, 128}); };
  const kernels::HeadNorm norm{normal_values({128}), 1e-6};
  report("gated norm", [&] {
    kernels::gate_heads(o, gate_of(y), norm);
    kernels::gate_heads_backward(gate_of(grad_y), grad, o, gate_of(y), norm);
  });
}

}  // namespace rhea
