#include "rhea/framework/nn/loss/named_loss.h"

#include <ATen/ATen.h>

#include "rhea/framework/base/error.h"
#include "rhea/framework/nn/autograd.h"

namespace rhea {

void NamedLoss::add(const Tensor& values, const Batch& batch) const {
  if (!is_wanted(batch)) return;
  const Mesh& tp = context_->dims.tp;
  const int64_t tokens = batch.size() * batch.local_length();
  const int64_t rows = tokens / tp.size();
  const bool is_share = values.dim() == 0 || values.sizes() == at::IntArrayRef{rows};
  if (!is_share && values.sizes() != at::IntArrayRef{tokens}) {
    throw Error("the loss ", quote(metric_->name()), " needs a value for each token, [", rows,
                "], or one for all, [], but got ", values.sizes());
  }
  if (coefficient_ != 0 && !values.requires_grad()) {
    throw Error("the loss ", quote(metric_->name()),
                " does not depend on any weight or activation. A value that is only to be logged is a metric.");
  }
  Tensor ignored = batch.labels.defined() ? own_tokens(batch.labels, batch.cp).flatten() < 0
                                          : batch.tokens.new_zeros({tokens}, at::kBool);
  if (is_share) ignored = ignored.narrow(0, tp.rank() * rows, rows);
  const Tensor sum = values.to(at::kFloat).expand_as(ignored).masked_fill(ignored, 0).sum();
  log(sum);
  if (coefficient_ != 0)
    PassState::current().pending_losses.push_back({sum, (coefficient_ * batch.grad_scale).squeeze()});
}

void NamedLoss::log(const Tensor& sum) const {
  const Tensor& token_weight = PassState::current().token_weight;
  if (metric_->is_wanted() && token_weight.defined()) metric_->report(sum.detach() * token_weight);
}

Tensors carry_losses(const Tensors& carriers) {
  std::vector<PassState::PendingLoss>& pending = PassState::current().pending_losses;
  if (pending.empty()) return carriers;
  Tensors inputs = carriers;
  Tensors loss_grads;
  for (const auto& [value, grad] : std::exchange(pending, {})) {
    inputs.push_back(value);
    loss_grads.push_back(grad);
  }
  const auto backward = [](Tensors grads, const Tensors& saved) {
    grads.insert(grads.end(), saved.begin(), saved.end());
    return grads;
  };
  return differentiable(inputs, [&] { return Forward{carriers, loss_grads}; }, backward);
}

}  // namespace rhea
