#include "rhea/kernels/top_experts/top_experts.h"

#include "rhea/kernels/common/op.h"
#include "rhea/kernels/top_experts/launch.h"

namespace rhea::kernels {
namespace {

bool takes_kernel(const Tensor& scores, const ChoiceRule& rule) {
  return scores.is_cuda() && scores.size(1) <= TopExpertsArgs::kMostExperts &&
         std::max(rule.top_k, rule.groups) <= TopExpertsArgs::kMostChoices;
}

std::tuple<Tensor, Tensor> highest(const Tensor& x, int64_t count) {
  return x.topk(count, -1, /*largest=*/true, /*sorted=*/false);
}

/// The scores outside a token's best groups become -infinity.
Tensor within_best_groups(const Tensor& scores, const ChoiceRule& rule) {
  if (rule.best_groups == rule.groups) return scores;
  const Tensor groups = scores.unflatten(1, {rule.groups, -1});
  const Tensor group_scores = std::get<0>(highest(groups, 2)).sum(2);
  const Tensor best = std::get<1>(highest(group_scores, rule.best_groups));
  return (groups + at::full_like(group_scores, -INFINITY).scatter_(1, best, 0).unsqueeze(2)).flatten(1);
}

std::tuple<Tensor, Tensor, Tensor> forward(const Tensor& logits, const Tensor& bias, int64_t top_k, bool sigmoid,
                                           bool normalises, double scale, int64_t groups, int64_t best_groups) {
  const ChoiceRule rule{top_k, sigmoid, normalises, scale, groups, best_groups};
  const ArgCheck check("top_experts");
  check("logits", logits).dtype(at::kFloat).dims(2).contiguous();
  const int64_t experts = logits.size(1);
  check("bias", bias).like(logits).shape({experts}).contiguous();
  check.that(groups > 0 && experts % groups == 0 && best_groups <= groups && top_k > 0 &&
                 top_k <= experts / groups * best_groups,
             "there is no top ", top_k, " of ", experts, " experts within ", best_groups, " of ", groups,
             " equal groups");
  if (logits.is_meta() || takes_kernel(logits, rule)) {
    const TopExperts out{at::empty_like(logits), logits.new_empty({logits.size(0), top_k}, at::kLong),
                         logits.new_empty({logits.size(0), top_k})};
    const TopExpertsArgs args{.rule = rule,
                              .tokens = logits.size(0),
                              .experts = static_cast<int>(experts),
                              .scores = address<float>(out.scores),
                              .ids = address<int64_t>(out.ids),
                              .logits = address<float>(logits),
                              .bias = address<float>(bias),
                              .weights = address<float>(out.weights)};
    if (!logits.is_meta()) RHEA_LAUNCH(logits, launch_top_experts, args);
    return {out.scores, out.ids, out.weights};
  }
  const Tensor scores = sigmoid ? logits.sigmoid() : logits.softmax(1);
  const Tensor ids = std::get<1>(highest(within_best_groups(scores + bias, rule), top_k));
  const Tensor weights = scores.gather(1, ids);
  if (normalises) weights.div_(weights.sum(1, true) + ChoiceRule::kTiny);
  if (scale != 1) weights.mul_(scale);
  return {scores, ids, weights};
}

// With the chosen scores c and their sum S, a normalised weight is c_j / S, so dc_j = (dw_j - sum_i dw_i c_i / S) / S.
// For the scores s, the logits then get s (ds - sum ds s) under softmax, and s (1 - s) ds under sigmoid.
Tensor backward(const Tensor& grad_weights, const OptionalTensor& grad_scores, const Tensor& scores, const Tensor& ids,
                bool sigmoid, bool normalises, double scale, const Tensor& load) {
  const ArgCheck check("top_experts_backward");
  check("scores", scores).dtype(at::kFloat).dims(2).contiguous();
  check("ids", ids).beside(scores).dtype(at::kLong).dims(2).shape({scores.size(0), ids.size(1)}).contiguous();
  check("grad_weights", grad_weights).like(scores).shape(ids.sizes()).contiguous();
  if (grad_scores) check("grad_scores", *grad_scores).like(scores).shape(scores.sizes()).contiguous();
  check("load", load).beside(scores).dtype(at::kDouble).shape({scores.size(1)}).contiguous();
  if (const ChoiceRule rule{ids.size(1), sigmoid, normalises, scale}; scores.is_meta() || takes_kernel(scores, rule)) {
    Tensor out = at::empty_like(scores);
    const TopExpertsArgs args{.rule = rule,
                              .tokens = scores.size(0),
                              .experts = static_cast<int>(scores.size(1)),
                              .scores = address<float>(scores),
                              .ids = address<int64_t>(ids),
                              .grad_weights = address<float>(grad_weights),
                              .grad_scores = address<float>(grad_scores),
                              .grad_logits = address<float>(out),
                              .load = address<double>(load)};
    if (!scores.is_meta()) RHEA_LAUNCH(scores, launch_top_experts_backward, args);
    return out;
  }
  Tensor grad = scale != 1 ? grad_weights * scale : grad_weights;
  if (normalises) {
    const Tensor chosen = scores.gather(1, ids);
    const Tensor sum = chosen.sum(1, true) + ChoiceRule::kTiny;
    grad = (grad - (grad * chosen).sum(1, true) / sum) / sum;
  }
  grad = at::zeros_like(scores).scatter_(1, ids, grad);
  if (grad_scores) grad.add_(*grad_scores);
  load.add_(at::zeros_like(scores).scatter_(1, ids, 1).sum(0));
  return sigmoid ? at::sigmoid_backward(grad, scores) : at::_softmax_backward_data(grad, scores, 1, at::kFloat);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(rhea, library) {
  define<forward>(library,
                  "top_experts(Tensor logits, Tensor bias, int top_k, bool sigmoid, bool normalises, float scale, int "
                  "groups, int best_groups) -> (Tensor, Tensor, Tensor)");
  define<backward>(library,
                   "top_experts_backward(Tensor grad_weights, Tensor? grad_scores, Tensor scores, Tensor ids, bool "
                   "sigmoid, bool normalises, float scale, Tensor(a!) load) -> Tensor");
}

TopExperts top_experts(const Tensor& logits, const Tensor& bias, const ChoiceRule& r) {
  const auto [scores, ids, weights] = call<forward>("rhea::top_experts", logits, bias, r.top_k, r.sigmoid, r.normalises,
                                                    r.scale, r.groups, r.best_groups);
  return {scores, ids, weights};
}

Tensor top_experts_backward(const Tensor& grad_weights, const OptionalTensor& grad_scores, const Tensor& scores,
                            const Tensor& ids, const ChoiceRule& r, const Tensor& load) {
  return call<backward>("rhea::top_experts_backward", grad_weights, grad_scores, scores, ids, r.sigmoid, r.normalises,
                        r.scale, load);
}

}  // namespace rhea::kernels
