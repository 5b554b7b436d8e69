// How an optimizer plugs in. This header is free of LibTorch, so that nvcc can compile elementwise rules.
#pragma once

#include "rhea/framework/base/registry.h"
#include "rhea/framework/config/schema.h"
#include "rhea/framework/nn/role.h"
#include "rhea/kernels/multi_tensor/update.h"

namespace rhea {

/// The options that every rule has, because the framework applies them.
struct StepOptions {
  double lr = 0.01, weight_decay = 0.01;
  bool cautious_wd = false;
  bool bf16_state = false;
};

/// Parameters that a rule hands to another rule, or to itself with other options.
struct Companion {
  std::string section;  ///< Users set its options under optimizer.<section>.
  std::vector<Role> roles;
  std::string defaults;  ///< A YAML map, such as "{name: adamw}".
};

/// Turns gradients into a direction U. The framework then sets P -= lr * (weight_decay * P + U).
class Rule {
 public:
  virtual ~Rule() = default;
  virtual void describe(Schema& s) = 0;
  virtual StepOptions defaults() const { return {}; }

  /// After describe: lets a rule's own options decide the common ones, or refuse them.
  virtual void settle(Schema& /*s*/, StepOptions& /*step*/) const {}

  virtual std::vector<Companion> companions() const { return {}; }
};

Registry<Rule>& optimizer_registry();

/// A rule that looks at one weight at a time.
class ElementwiseRule : public Rule {
 public:
  virtual int state_count() const = 0;

  /// Returns false if the tensors are on a GPU and the rule was compiled without nvcc.
  virtual bool update(std::span<const kernels::UpdateSlot> slots, const kernels::UpdateArgs& args) const = 0;
};

/// R is a plain struct of options with `describe`, and what kernels/multi_tensor/update.h asks of a rule.
/// It may set `static constexpr StepOptions kDefaults`.
template <class R>
class ElementwiseRuleOf final : public ElementwiseRule {
 public:
  void describe(Schema& s) override { rule_.describe(s); }

  StepOptions defaults() const override {
    if constexpr (requires { R::kDefaults; }) {
      return R::kDefaults;
    } else {
      return {};
    }
  }

  int state_count() const override { return kernels::kRuleStates<R>; }

  bool update(std::span<const kernels::UpdateSlot> slots, const kernels::UpdateArgs& args) const override {
    return kernels::update_weights(rule_, slots, args);
  }

 private:
  R rule_;
};

}  // namespace rhea

#define RHEA_REGISTER_ELEMENTWISE_OPTIMIZER(name, Type) \
  RHEA_REGISTER(::rhea::optimizer_registry(), name, ::rhea::ElementwiseRuleOf<Type>)
