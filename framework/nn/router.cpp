#include "rhea/framework/nn/router.h"

#include <ATen/ATen.h>

#include "rhea/framework/runtime/autograd.h"
#include "rhea/kernels/gemm/dense/matmul.h"
#include "rhea/kernels/top_experts/top_experts.h"

namespace rhea {
namespace {

Tensor normalised(const Tensor& scores) { return scores / (scores.sum(1, true) + kernels::ChoiceRule::kTiny); }

/// Shaped like the scores: 1 for each token's chosen experts.
Tensor chosen_mask(const Tensor& ids, const Tensor& scores) {
  return scores.new_zeros(scores.sizes()).scatter_(1, ids, 1);
}

Tensor z_loss(const Tensor& logits) {
  const Tensor log_sum_exp = (logits - logits.log_softmax(1)).select(1, 0);
  return log_sum_exp * log_sum_exp;
}

}  // namespace

void RouterOptions::describe(Schema& s) {
  s.field("num_experts", num_experts, "Routed experts in a sparse layer").between(1, 4096);
  s.field("top_k", top_k, "Experts for each token").at_least(1);
  s.require(top_k <= num_experts, s.is_set("top_k") ? "top_k" : "num_experts", "does not fit: top_k ", top_k,
            " is above num_experts ", num_experts);
  s.choice("score_func", sigmoid, {{"softmax", false}, {"sigmoid", true}}, "Turns the router's logits into scores");
  s.field("route_norm", route_norm, "Scale each token's chosen scores to a sum of 1");
  s.require(top_k > 1 || !route_norm, "top_k",
            "is 1, so route_norm would make every weight 1 and the router would not learn. Set route_norm to false.");
  s.field("route_scale", route_scale, "Multiplies the routed experts' output").in_fp32().above(0);
  s.field("balance_loss_coeff", balance_loss_coeff, "Weight of the loss that evens the load within each sequence")
      .in_fp32()
      .at_least(0);
  s.field("z_loss_coeff", z_loss_coeff, "Weight of the squared log-sum-exp of the router's logits")
      .in_fp32()
      .at_least(0);
  s.field("load_balance_coeff", load_balance_coeff, "Step of the bias that evens the load without a loss; 0 is off")
      .in_fp32()
      .at_least(0);
  s.field("num_expert_groups", num_expert_groups,
          "Groups of consecutive experts, each scored by the sum of its best two")
      .at_least(1);
  const int64_t group_size = num_experts / num_expert_groups;
  s.require(num_expert_groups == 1 || (num_experts % num_expert_groups == 0 && group_size >= 2), "num_expert_groups",
            "must cut num_experts ", num_experts, " into equal groups of at least 2, but is ", num_expert_groups);
  s.field("num_limited_groups", num_limited_groups, "A token chooses its experts within this many of the best groups")
      .between(1, static_cast<double>(num_expert_groups));
  s.require(num_limited_groups * group_size >= top_k, "num_limited_groups", "leaves ", num_limited_groups * group_size,
            " experts to choose from, but top_k is ", top_k);
}

Router::Router(const Scope& scope, int64_t dim, const RouterOptions& options, Init init)
    : Module(scope),
      options_(options),
      weight_(add_weight({{"gate.weight", {options.num_experts, dim}, Role::kRouter, init}})),
      bias_(add_buffer("expert_bias", at::zeros({options.num_experts}, context().options().dtype(at::kFloat)))),
      load_(bias_.new_zeros({options.num_experts}, at::kDouble)) {
  if (options.logit_bias)
    logit_bias_ = &add_weight({{"gate.bias", {options.num_experts}, Role::kVector, Init::constant(0)}});
  if (options.balance_loss_coeff > 0) balance_loss_ = add_loss("balance_loss", options.balance_loss_coeff);
  if (options.z_loss_coeff > 0) z_loss_ = add_loss("router_z_loss", options.z_loss_coeff);
}

double Router::flops_per_token(int64_t /*length*/) const {
  return weight_.flops_per_element() * static_cast<double>(weight_.parameters()[0].layout().global_numel());
}

Tensor Router::logits_of(const Tensor& x) {
  const auto forward = [&] {
    const Tensor logits = x.new_empty({x.size(0), options_.num_experts}, at::kFloat);
    kernels::matmul_into(logits, x, weight_.value().t());
    return Forward{{logits}, {x}};
  };
  const auto backward = [this](const Tensors& grads, const Tensors& saved) {
    const Tensor grad = grads[0].to(saved[0].dtype());
    if (!weight_.is_frozen()) {
      const auto [buffer, accumulate] = weight_.claim_gradient();
      kernels::matmul_into(buffer, grad.t(), saved[0], accumulate);
    }
    return Tensors{grad.mm(weight_.value())};
  };
  const Tensor logits = differentiable({x}, forward, backward)[0];
  return logit_bias_ != nullptr ? logits + logit_bias_->tensor() : logits;
}

/// Each token's probabilities, weighted by its sequence's loads. It is 1 for each token when the loads are even.
Tensor Router::balance_loss(const Tensor& scores, const Tensor& chosen, const Batch& batch) const {
  const Tensor counts = tp().all_gather(chosen).view({batch.size(), batch.local_length(), -1}).sum(1, true);
  batch.cp.all_reduce(counts);
  const Tensor loads = (counts / counts.mean(2, true))
                           .expand({-1, batch.local_length(), -1})
                           .flatten(0, 1)
                           .narrow(0, tp().rank() * scores.size(0), scores.size(0));
  return ((options_.sigmoid ? normalised(scores) : scores) * loads).sum(1);
}

Choices Router::operator()(const Tensor& x, const Batch& batch) {
  const Tensor logits = logits_of(x);
  const Tensor padding =  // [tokens, 1], for this rank's.
      batch.padding
          ? own_tokens(*batch.padding, batch.cp).reshape({-1, 1}).narrow(0, tp().rank() * x.size(0), x.size(0))
          : Tensor();
  const kernels::ChoiceRule rule{options_.top_k,       options_.sigmoid,           options_.route_norm,
                                 options_.route_scale, options_.num_expert_groups, options_.num_limited_groups};
  Tensor ids;
  const auto forward = [&] {
    const kernels::TopExperts top = kernels::top_experts(logits, bias_, rule);
    ids = top.ids;
    return Forward{{top.weights, top.scores}, {top.scores, ids}};
  };
  // Counting in the backward pass counts each training token once, whatever is recomputed or merely evaluated.
  const auto backward = [this, rule, padding](const Tensors& grads, const Tensors& saved) {
    const Tensor grad = grads[0].defined() ? grads[0] : saved[0].new_zeros(saved[1].sizes());
    if (padding.defined())
      load_.sub_((chosen_mask(saved[1], saved[0]) * padding).sum(0));  // The kernel counts all tokens.
    return Tensors{kernels::top_experts_backward(grad, if_defined(grads[1]), saved[0], saved[1], rule, load_)};
  };
  const Tensors weights_and_scores = differentiable({logits}, forward, backward);
  const Tensor &weights = weights_and_scores[0], &scores = weights_and_scores[1];
  const Tensor routed_ids = padding.defined() ? ids.masked_fill(padding, -1) : ids;
  if (!at::GradMode::is_enabled()) return {routed_ids, weights};

  if (balance_loss_) {
    const Tensor chosen = chosen_mask(ids, scores);
    balance_loss_->add(balance_loss(scores, padding.defined() ? chosen.masked_fill_(padding, 0) : chosen, batch),
                       batch);
  }
  if (z_loss_) z_loss_->add(z_loss(logits), batch);
  return {routed_ids, carry_losses({weights})[0]};  // A program may run a router outside any pass.
}

Tensor Router::end_step(const Tensor& skip) const {
  Tensor load = load_.clone();
  load_.zero_();
  context().dims.world.all_reduce(load);
  if (options_.load_balance_coeff > 0 && !weight_.is_frozen()) {
    const Tensor direction = (load.mean() - load).sign_();
    bias_.add_((direction - direction.mean()).masked_fill_(skip != 0, 0), options_.load_balance_coeff);
  }
  return load;
}

}  // namespace rhea
