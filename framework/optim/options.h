#pragma once

#include "rhea/framework/optim/rule.h"

namespace rhea {

struct OptimizerOptions {
  std::string name = "adamw";
  std::shared_ptr<Rule> rule;
  StepOptions step;

  void describe(Schema& s);
};

}  // namespace rhea
