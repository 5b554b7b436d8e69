#include "rhea/framework/optim/options.h"

namespace rhea {

Registry<Rule>& optimizer_registry() {
  static Registry<Rule> registry("optimizer");
  return registry;
}

void OptimizerOptions::describe(Schema& s) {
  s.choice("name", name, optimizer_registry().names(), "The update rule");
  rule = optimizer_registry().make(name);
  step = rule->defaults();
  s.field("lr", step.lr, "Peak learning rate").at_least(0);
  s.field("weight_decay", step.weight_decay, "Each step shrinks the weights by lr x weight_decay").at_least(0);
  s.field("cautious_wd", step.cautious_wd, "Decay a weight only where the update also moves it towards zero");
  rule->describe(s);
}

}  // namespace rhea
