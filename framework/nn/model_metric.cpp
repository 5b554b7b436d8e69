#include "rhea/framework/nn/model_metric.h"

#include <ATen/ATen.h>
#include <ATen/OpMathType.h>

#include "rhea/framework/base/error.h"
#include "rhea/framework/runtime/autograd.h"

namespace rhea {

bool ModelMetric::is_wanted() const {
  const PassState& pass = PassState::current();
  return slot_.defined() && pass.is_training && pass.block_run != PassState::BlockRun::kRecomputation;
}

void ModelMetric::report(const Tensor& values, double share) const {
  if (is_inside_region())
    throw Error("a compiled function cannot report the metric ", quote(name_),
                ". Return the values, and report them outside.");
  if (!is_wanted()) return;
  if (!values.defined() || values.device() != slot_.device()) {
    throw Error("the metric ", quote(name_), " needs a tensor on the model's device, ", slot_.device(),
                ", since a captured step would keep a value from the host for ever");
  }
  if (values.numel() == 0) return;
  const at::NoGradGuard no_grad;
  const Tensor x = values.is_floating_point() ? values.detach() : values.to(at::kDouble);
  const at::ScalarType wide = at::toOpMathType(x.scalar_type());
  const Tensor total = slot_[0];
  if (reduction_ == Reduction::kMax) {
    total.copy_(at::maximum(total, x.amax()));
  } else if (reduction_ == Reduction::kRootMeanSquare) {
    const Tensor norm = at::linalg_vector_norm(x, 2, {}, /*keepdim=*/false, wide);
    total.addcmul_(norm, norm, share);
  } else {
    total.add_(x.sum(at::IntArrayRef(), /*keepdim=*/false, wide), share);
  }
  slot_[1].add_(static_cast<double>(x.numel()) * share);
}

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

}  // namespace rhea
