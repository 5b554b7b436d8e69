// What the kernels ask of an elementwise rule.
//
// A Rule has a struct State of floats, kept for each weight, and one of these:
//   float direction(float grad, State&) const                   The kernel applies the rate and the weight decay.
//   float direction(float grad, float weight, State&) const
//   float next_weight(float grad, float weight, State&) const   The rule applies them itself.
//
// It may have:
//   State first_state(float weight) const           In place of zeros.
//   struct Scalars                                  Of doubles, kept for each tensor and starting at zero. Then also:
//   void advance(const StepInfo&, Scalars&) const   Once for each tensor and step, before all else.
//   void begin(int step), begin(const StepInfo&) or begin(const StepInfo&, const Scalars&)
//                                                   On a private copy of the rule, before a tensor's weights.
//   float evaluated(float weight, const State&) const   The weight to validate, sample and export. It may take
//                                                       the Scalars as a third argument.
#pragma once

#include <cstring>
#include <type_traits>

#include "rhea/kernels/multi_tensor/weight_step.h"

namespace rhea::kernels {

constexpr int kMaxRuleStates = 4;

struct StepInfo {
  int step;                ///< How many updates the tensor has had, this one included.
  float lr, weight_decay;  ///< As scheduled for this step.
};

struct UpdateSlot {
  UpdateTarget target;
  const void* grad;
  void* state[kMaxRuleStates];
  void* scales[kMaxRuleStates];  ///< Of 8-bit states.
  const int32_t* step;           ///< See StepInfo.
  int64_t size;
  double* scalars = nullptr;

  bool is_aligned() const { return target.is_aligned() && are_aligned(grad, state[0], state[1], state[2], state[3]); }

  RHEA_HOST_DEVICE Stored stored_state(int s, const UpdateArgs& args) const {
    return {state[s], scales[s], args.state};
  }
};

template <class Rule>
// NOLINTNEXTLINE(bugprone-sizeof-expression): an empty state has one byte, and so no float.
constexpr int kRuleStates = sizeof(typename Rule::State) / sizeof(float);

template <class Rule>
concept HasScalars = requires { typename Rule::Scalars; };

template <class Rule>
concept GivesNewWeight = requires(Rule rule, Rule::State state) { rule.next_weight(0.0F, 0.0F, state); };

template <class Rule>
concept EvaluatesWithScalars =
    requires(Rule rule, Rule::State state, Rule::Scalars scalars) { rule.evaluated(0.0F, state, scalars); };

template <class Rule>
concept OffersWeights =
    EvaluatesWithScalars<Rule> || requires(Rule rule, Rule::State state) { rule.evaluated(0.0F, state); };

template <class Rule>
RHEA_HOST_DEVICE Rule current_options(const Rule& rule, const UpdateArgs& args) {
  if (args.options != nullptr) return *static_cast<const Rule*>(args.options);
  return rule;
}

RHEA_HOST_DEVICE inline StepInfo step_info(const UpdateArgs& args, const UpdateSlot& slot) {
  return {*slot.step, args.lr * args.control->lr_factor, args.weight_decay * args.control->decay_factor};
}

template <HasScalars Rule>
RHEA_HOST_DEVICE Rule::Scalars& scalars_of(const UpdateSlot& slot) {
  return *reinterpret_cast<Rule::Scalars*>(slot.scalars);
}

/// A rule made ready for one tensor and step.
template <class Rule>
struct ReadyRule {
  using State = Rule::State;
  static constexpr int kStates = kRuleStates<Rule>;
  static_assert(kStates <= kMaxRuleStates, "a rule keeps at most four floats for each weight");
  using States = float[kStates == 0 ? 1 : kStates];
  using Step = WeightStep<GivesNewWeight<Rule> ? Outcome::kNewWeight : Outcome::kDirection>;

  mutable Rule rule;  // So that an optional member is found even if its author has left out `const`.
  float grad_factor;
  bool is_first;

  RHEA_HOST_DEVICE ReadyRule(const Rule& options, const UpdateArgs& args, const UpdateSlot& slot)
      : rule(current_options(options, args)), grad_factor(args.control->grad_factor), is_first(*slot.step == 1) {
    if constexpr (HasScalars<Rule>) {
      rule.begin(step_info(args, slot), scalars_of<Rule>(slot));
    } else if constexpr (requires { rule.begin(1); }) {
      rule.begin(*slot.step);
    } else if constexpr (requires(StepInfo now) { rule.begin(now); }) {
      StepInfo now = step_info(args, slot);
      rule.begin(now);
    }
  }

  RHEA_HOST_DEVICE float operator()(float grad, float weight, States& states) const {
    State state;
    memcpy(static_cast<void*>(&state), states, kStates * sizeof(float));
    if constexpr (requires { rule.first_state(weight); }) {
      if (is_first) state = rule.first_state(weight);
    }
    const float result = outcome(grad * grad_factor, weight, state);
    memcpy(states, &state, kStates * sizeof(float));
    return result;
  }

 private:
  RHEA_HOST_DEVICE float outcome(float grad, [[maybe_unused]] float weight, State& state) const {
    if constexpr (GivesNewWeight<Rule>) {
      return rule.next_weight(grad, weight, state);
    } else if constexpr (requires { rule.direction(grad, weight, state); }) {
      return rule.direction(grad, weight, state);
    } else {
      return rule.direction(grad, state);
    }
  }
};

}  // namespace rhea::kernels
