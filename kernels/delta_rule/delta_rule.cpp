#include "rhea/kernels/delta_rule/delta_rule.h"

#include "rhea/kernels/common/op.h"
#include "rhea/kernels/common/slow_path.h"
#include "rhea/kernels/delta_rule/chunked.h"

namespace rhea::kernels {
namespace {

/// Returns whether there is anything to compute.
bool check_delta_rule(const ArgCheck& check, const DeltaRuleInputs& x, const OptionalTensor& starts) {
  check("q", x.q).floating().dims(4);
  check("k", x.k).like(x.q).shape(x.q.sizes());
  check("v", x.v).like(x.q).dims(4).shape({x.q.size(0), x.q.size(1), x.v.size(2), x.v.size(3)});
  check.that(x.q.size(2) > 0 && x.q.size(3) > 0 && x.v.size(2) % x.q.size(2) == 0, x.v.size(2),
             " value heads cannot share ", x.q.size(2), " key heads of ", x.q.size(3), " channels");
  check("g", x.g).beside(x.q).dtype(at::kFloat).shape(x.v.sizes().slice(0, 3));
  check("beta", x.beta).like(x.g).shape(x.g.sizes());
  if (starts) check("starts", *starts).beside(x.q).dtype(at::kInt).shape(x.q.sizes().slice(0, 2));
  if (x.q.is_cuda()) SlowPathLog::report("the gated delta rule takes a slow path: it has no fused kernel yet.");
  return !x.v.is_meta() && x.v.numel() > 0;
}

Tensor delta_forward(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& g, const Tensor& beta,
                     const OptionalTensor& starts, bool normalizes) {
  const DeltaRuleInputs x{q, k, v, g, beta};
  if (!check_delta_rule(ArgCheck("gated_delta_rule"), x, starts)) return v.new_empty(v.sizes());
  return delta_rule_in_chunks(x, {starts, normalizes});
}

std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor> delta_backward(const Tensor& q, const Tensor& k, const Tensor& v,
                                                                  const Tensor& g, const Tensor& beta,
                                                                  const OptionalTensor& starts, bool normalizes,
                                                                  const Tensor& grad) {
  const DeltaRuleInputs x{q, k, v, g, beta};
  const ArgCheck check("gated_delta_rule_backward");
  check("grad", grad).like(v).shape(v.sizes());
  const auto zeros = [](const Tensor& like) { return like.new_zeros(like.sizes()); };
  if (!check_delta_rule(check, x, starts)) return {zeros(q), zeros(k), zeros(v), zeros(g), zeros(beta)};
  const DeltaRuleInputs grads = delta_rule_backward_in_chunks(x, {starts, normalizes}, grad);
  return {grads.q, grads.k, grads.v, grads.g, grads.beta};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(rhea, library) {
  define<delta_forward>(library,
                        "gated_delta_rule(Tensor q, Tensor k, Tensor v, Tensor g, Tensor beta, Tensor? starts, "
                        "bool normalizes) -> Tensor");
  define<delta_backward>(library,
                         "gated_delta_rule_backward(Tensor q, Tensor k, Tensor v, Tensor g, Tensor beta, Tensor? "
                         "starts, bool normalizes, Tensor grad) -> (Tensor, Tensor, Tensor, Tensor, Tensor)");
}

Tensor gated_delta_rule(const DeltaRuleInputs& x, const DeltaRuleForm& form) {
  return call<delta_forward>("rhea::gated_delta_rule", x.q, x.k, x.v, x.g, x.beta, form.starts, form.normalizes);
}

DeltaRuleInputs gated_delta_rule_backward(const DeltaRuleInputs& x, const DeltaRuleForm& form, const Tensor& grad) {
  const auto [q, k, v, g, beta] = call<delta_backward>("rhea::gated_delta_rule_backward", x.q, x.k, x.v, x.g, x.beta,
                                                       form.starts, form.normalizes, grad);
  return {q, k, v, g, beta};
}

}  // namespace rhea::kernels
