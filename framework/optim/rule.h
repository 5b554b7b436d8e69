// How an optimizer plugs in. This header is free of LibTorch, so that nvcc can compile elementwise rules.
#pragma once

#include <array>
#include <cmath>

#include "rhea/framework/base/registry.h"
#include "rhea/framework/config/schema.h"
#include "rhea/framework/nn/role.h"
#include "rhea/kernels/multi_tensor/update.h"

namespace rhea {

/// The options that every rule has, because the framework applies them.
struct StepOptions {
  double lr = 0.01, weight_decay = 0.01;
  bool cautious_wd = false;
  kernels::Storage state = kernels::Storage::kFloat32;
};

/// Parameters that a rule hands to another rule, or to itself with other options.
struct Companion {
  std::string section;  ///< Users set its options under optimizer.<section>.
  std::vector<Role> roles;
  std::string defaults;  ///< A YAML map, such as "{name: adamw}".
};

using kernels::StepInfo;

/// Turns gradients into a direction U. The framework then sets P -= lr * (weight_decay * P + U).
class Rule {
 public:
  virtual ~Rule() = default;
  virtual void describe(Schema& s) = 0;
  virtual StepOptions defaults() const { return {}; }

  /// After describe: lets a rule's own options decide the common ones, or refuse them.
  virtual void settle(Schema& /*s*/, StepOptions& /*step*/) const {}

  virtual std::vector<Companion> companions() const { return {}; }

  /// For muP: how the spectral norm of U grows with a matrix's shape, up to a constant. muP refuses a rule without it.
  virtual std::optional<double> direction_norm(int64_t /*rows*/, int64_t /*columns*/) const { return std::nullopt; }
};

Registry<Rule>& optimizer_registry();

/// A rule that looks at one weight at a time.
class ElementwiseRule : public Rule {
 public:
  virtual int state_count() const = 0;

  /// Returns false if the tensors are on a GPU and the rule was compiled without nvcc.
  virtual bool update(std::span<const kernels::UpdateSlot> slots, const kernels::UpdateArgs& args) const = 0;

  /// As for Adam, whose U has entries of about 1 that line up with the layer's input.
  std::optional<double> direction_norm(int64_t rows, int64_t columns) const override {
    return std::sqrt(static_cast<double>(rows) * static_cast<double>(columns));
  }

  /// What the framework must know of the rule's optional parts.
  struct Traits {
    int scalar_count = 0;
    bool gives_new_weight = false, offers_weights = false;
    bool starts_from_weights = false;    ///< Its first state depends on the weight.
    std::span<const std::byte> options;  ///< The struct, if kernels can read it from device memory.
  };
  virtual Traits traits() const { return {}; }

  /// If it offers weights: writes them to each target's `update`.
  virtual void evaluate(std::span<const kernels::UpdateSlot> /*slots*/, const kernels::UpdateArgs& /*args*/) const {}
};

/// R is a plain struct of options with `describe`, and what kernels/multi_tensor/elementwise_rule.h asks of a rule.
/// It may set `static constexpr StepOptions kDefaults`, and have Rule's direction_norm().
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

  std::optional<double> direction_norm(int64_t rows, int64_t columns) const override {
    if constexpr (requires { rule_.direction_norm(rows, columns); }) {
      return rule_.direction_norm(rows, columns);
    } else {
      return ElementwiseRule::direction_norm(rows, columns);
    }
  }

  Traits traits() const override {
    Traits traits{.gives_new_weight = kernels::GivesNewWeight<R>, .offers_weights = kernels::OffersWeights<R>};
    if constexpr (kernels::HasScalars<R>) traits.scalar_count = sizeof(typename R::Scalars) / sizeof(double);
    if constexpr (std::is_trivially_copyable_v<R>) traits.options = std::as_bytes(std::span(&rule_, 1));
    if constexpr (requires(R rule) { rule.first_state(1.0F); }) {
      auto bits = [rule = rule_](float weight) mutable {
        return std::bit_cast<std::array<char, sizeof(typename R::State)>>(rule.first_state(weight));
      };
      traits.starts_from_weights = bits(1) != bits(2);
    }
    return traits;
  }

  void evaluate([[maybe_unused]] std::span<const kernels::UpdateSlot> slots,
                [[maybe_unused]] const kernels::UpdateArgs& args) const override {
    if constexpr (kernels::OffersWeights<R>) kernels::for_each_element(kernels::Evaluate<R>{rule_, args}, slots);
  }

 private:
  R rule_;
};

}  // namespace rhea

#define RHEA_REGISTER_ELEMENTWISE_OPTIMIZER(name, Type) \
  RHEA_REGISTER(::rhea::optimizer_registry(), name, ::rhea::ElementwiseRuleOf<Type>)
