#pragma once

#include "rhea/framework/nn/model_metric.h"

namespace rhea {

/// A loss that training adds to the main one: coefficient * its mean over the step's tokens that have a label. The log
/// shows that mean without the coefficient, summed over the modules that use the name. Module::add_loss() makes one.
class NamedLoss {
 public:
  NamedLoss(const Context& context, const ModelMetric& metric, double coefficient)
      : context_(&context), metric_(&metric), coefficient_(coefficient) {}

  /// `values` are differentiable, and have one of these shapes:
  ///   [rows]        one for each row of the activations, which under TP are this rank's share of the tokens
  ///   [all tokens]  under TP, this rank's part of each token's loss, such as that of its heads; the parts are added
  ///   []            the same for every token, such as a penalty on a weight
  void add(const Tensor& values, const Batch& batch) const;

  /// False in validation and sampling, where add() does nothing.
  static bool is_wanted(const Batch& batch) { return batch.grad_scale.defined() && at::GradMode::is_enabled(); }

 private:
  friend class Head;

  /// Logs this rank's part of a sum over tokens.
  void log(const Tensor& sum) const;

  const Context* context_;
  const ModelMetric* metric_;
  double coefficient_;
};

/// Returns `carriers` unchanged. When the backward pass reaches them, it also starts from the losses that have been
/// added since the last call. A pass calls this at the end of each block, so that a block's losses need its weights
/// only while they are gathered, and are recomputed with it.
Tensors carry_losses(const Tensors& carriers);

}  // namespace rhea
