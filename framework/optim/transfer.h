// muP and CompleteP (arXiv:2203.03466, 2505.01618, 2512.05620): initial weights and rates for a model, from those that
// were tuned on a narrower or shallower one.
//
// The papers multiply the logits by 1 / width and each residual branch by depth^-alpha in the forward pass. rhea folds
// such a multiplier c into the weights that come last: their first values and their rate are multiplied by c, and their
// weight decay and eps divided by it. Training is the same, and the model stays one that any other program can run.
#pragma once

#include "rhea/framework/nn/model.h"
#include "rhea/framework/optim/rule.h"

namespace rhea {

struct TransferOptions {
  std::optional<ModelOptions> base;
  double alpha = 1;

  /// `model` is the section of that name, resolved.
  void describe(Schema& s, const Value& model);
};

/// Multipliers for the values that were tuned on the base model.
struct TransferFactors {
  double lr = 1, weight_decay = 1, eps = 1;

  auto operator<=>(const TransferFactors&) const = default;
};

class Transfer {
 public:
  /// Changes nothing.
  Transfer() = default;

  /// Compares a new model with the base one, and rescales its first weights. Throws InputError if it cannot transfer.
  Transfer(const TransferOptions& options, Model& model);

  /// Throws InputError if the rule does not say how its direction grows.
  TransferFactors factors(const Parameter& parameter, const Rule& rule, bool is_on_ball) const;

 private:
  struct Scaling {
    Shape base_shape;
    double adam_rate = 1;   // The factor that the width alone gives Adam's rate.
    double multiplier = 1;  // The c of the branch that it ends.
    double eps = 1;         // From the depth and from c.
    double depth_rate = 1;
  };

  double width_ = 1;
  std::map<const Parameter*, Scaling> scalings_;
};

}  // namespace rhea
