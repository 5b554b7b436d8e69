#pragma once

#include "rhea/framework/nn/attention.h"
#include "rhea/framework/optim/optimizer.h"

namespace rhea {

/// QK-clip (Kimi Team 2025, arXiv:2507.20534). If a head's largest score s in a step was above the threshold, its
/// query and key weights are scaled after the update, so that its scores shrink by threshold / s.
class QkClip {
 public:
  /// Throws InputError if the model has no ScoreWatch, or if a rule derives other weights from those that it scales.
  QkClip(const Module& model, const Optimizer& optimizer, const QkClipOptions& options);

  /// `skip` is not zero in a skipped step.
  void operator()(const Tensor& skip) const;

 private:
  /// For each of this rank's rows of a parameter: its group among all the model's, and its power of that one's factor.
  struct Scaled {
    const Parameter* parameter;
    Tensor groups, powers;
  };

  Mesh world_;
  double threshold_;
  Tensors largest_;
  std::vector<Scaled> scaled_;
};

}  // namespace rhea
