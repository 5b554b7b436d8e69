#include "rhea/framework/nn/loss/objective.h"

#include <ATen/ATen.h>
#include <ATen/SequenceNumber.h>

#include "rhea/framework/base/error.h"
#include "rhea/framework/runtime/autograd.h"
#include "rhea/kernels/cross_entropy/cross_entropy.h"

namespace rhea {
namespace {

HeadObjective::Losses by_kernel(const HeadObjective& objective, const LogitChunk& raw) {
  OptionalTensor log_sum_exp;  // On one rank, the loss kernel finds it in its own pass.
  if (const Mesh& tp = raw.dims.tp; tp.size() > 1) {
    const Tensor parts = tp.all_gather(kernels::row_log_sum_exp(raw.logits, objective.cap).unsqueeze(0));
    log_sum_exp = kernels::row_log_sum_exp(parts.t().contiguous());
  }
  kernels::LossTerms terms{objective.cap, objective.z_loss};
  if (objective.z_loss != 0) terms.z_losses = at::empty_like(raw.labels, at::kFloat);
  return {kernels::cross_entropy_(raw.logits, raw.labels, objective.grad_scale, raw.first_id, log_sum_exp, terms),
          terms.z_losses.value_or(Tensor())};
}

// Every TP rank works out the same losses, and each counts for its fraction of them.
HeadObjective::Losses by_autograd(const HeadObjective& objective, const LogitChunk& raw) {
  const at::AutoGradMode recording(objective.grad_scale.has_value());
  const uint64_t first_node = at::sequence_number::peek();
  const Tensor leaf = raw.logits.detach().requires_grad_(objective.grad_scale.has_value());
  LogitChunk chunk = raw;
  chunk.logits = kernels::capped_logits(leaf, objective.cap);
  const auto own_part = [&](const Tensor& values) {
    if (!values.defined() || values.sizes() != raw.labels.sizes()) {
      throw Error("a loss function must return a value for each token of its chunk, ", raw.labels.sizes(),
                  ", but gave ", values.defined() ? c10::str(values.sizes()) : "none");
    }
    return values.to(at::kFloat).masked_fill(raw.labels < 0, 0) / raw.dims.tp.size();
  };
  const Tensor main = own_part(objective.function(chunk));
  const Tensor z = objective.z_loss != 0 ? own_part(chunk.log_sum_exp().square()) : Tensor();
  if (!objective.grad_scale) return {main, z};

  if (visit_graph({main}, first_node, [](torch::autograd::Node& /*node*/) {})) {
    throw Error("a loss function reads a tensor with a gradient that was made outside it. Detach that tensor; for a ",
                "weight, call Weight::tensor() inside the function.");
  }
  backpropagate({z.defined() ? main + objective.z_loss * z : main}, {objective.grad_scale->expand_as(main)});
  if (!leaf.grad().defined()) throw Error("a loss function's result does not depend on the logits");
  raw.logits.copy_(leaf.grad());
  return {main.detach(), z.defined() ? z.detach() : z};
}

}  // namespace

HeadObjective::Losses HeadObjective::take(const LogitChunk& raw) const {
  return function ? by_autograd(*this, raw) : by_kernel(*this, raw);
}

}  // namespace rhea
