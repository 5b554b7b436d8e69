#pragma once

#include "rhea/framework/optim/optimizer.h"

namespace rhea {

/// While it lives, the model computes with the weights that the optimizer offers for evaluation. Training's come back
/// bit for bit: from the masters if there are 16-bit copies, and otherwise from a copy that is kept meanwhile.
class EvaluatedWeights {
 public:
  explicit EvaluatedWeights(const Optimizer& optimizer);
  ~EvaluatedWeights() { restore(); }
  EvaluatedWeights(const EvaluatedWeights&) = delete;
  EvaluatedWeights& operator=(const EvaluatedWeights&) = delete;

 private:
  void restore() const;

  std::vector<std::pair<Tensor, Tensor>> originals_;  // The memory that the model reads, and what belongs there.
};

}  // namespace rhea
