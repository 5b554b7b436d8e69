// The fused weight update: unscale and clip, the rule's direction, decay, the step and the 16-bit copy, in one pass.
//
// A Rule has a struct State of floats, kept for each weight, and `float direction(float grad, State&) const`. It may
// have `void begin(int step)`, which runs on a private copy of the rule before a tensor's weights; step counts from 1.
#pragma once

#include <cstring>
#include <span>
#include <type_traits>

#include "rhea/kernels/common/types.h"

#ifdef __CUDACC__
#include "rhea/kernels/multi_tensor/launcher.cuh"
#endif

namespace rhea::kernels {

constexpr int kMaxRuleStates = 4;

/// What changes from step to step. It lies on the device, as a tensor of floats.
struct UpdateControl {
  float grad_factor;  ///< Unscaling and clipping together.
  float skip;         ///< If not zero, nothing is written.
  float lr_factor;    ///< The schedules' multipliers.
  float decay_factor;
};

struct UpdateSlot {
  float* weight;
  const float* grad;
  void* copy;  ///< The 16-bit copy; may be null, and is on the CPU.
  float* state[kMaxRuleStates];
  const int32_t* step;  ///< How many updates this tensor has had, this one included.
  int64_t size;
};

struct UpdateArgs {
  const UpdateControl* control;
  float lr, weight_decay;
  bool cautious;  ///< Decay a weight only where the step also moves it towards zero.
  bool on_gpu;
  Dtype copy_dtype;
  Stream stream;
};

template <class Rule>
constexpr int kRuleStates = std::is_empty_v<typename Rule::State> ? 0 : sizeof(typename Rule::State) / sizeof(float);

/// One tensor's update for one step.
template <class Rule>
struct ElementUpdate {
  static constexpr int kStates = kRuleStates<Rule>;
  static_assert(kStates <= kMaxRuleStates, "a rule keeps at most four floats for each weight");
  using States = float[kStates == 0 ? 1 : kStates];

  Rule rule;
  float grad_factor, lr, decay;
  bool cautious;

  RHEA_HOST_DEVICE ElementUpdate(const Rule& options, const UpdateArgs& args, const UpdateSlot& slot)
      : rule(options),
        grad_factor(args.control->grad_factor),
        lr(args.lr * args.control->lr_factor),
        decay(lr * args.weight_decay * args.control->decay_factor),
        cautious(args.cautious) {
    if constexpr (requires { rule.begin(1); }) rule.begin(*slot.step);
  }

  /// Returns the new weight.
  RHEA_HOST_DEVICE float operator()(float weight, float grad, States& states) const {
    typename Rule::State state;
    memcpy(static_cast<void*>(&state), states, kStates * sizeof(float));
    const float direction = rule.direction(grad * grad_factor, state);
    memcpy(states, &state, kStates * sizeof(float));
    const float shrink = cautious && weight * direction < 0 ? 0 : decay;
    return weight - (shrink * weight + lr * direction);
  }
};

#ifdef __CUDACC__
template <class Rule>
struct UpdateOp {
  using Slot = UpdateSlot;
  using Update = ElementUpdate<Rule>;
  static constexpr int kWidth = 4;
  Rule rule;
  UpdateArgs args;

  __device__ void operator()(const Slot& slot, const Chunk& chunk) const {
    if (args.control->skip != 0) return;
    const Update update(rule, args, slot);
    for_each_pack<kWidth>(chunk, [&](int64_t index, int64_t left) {
      const auto weights = load<kWidth>(slot.weight + index, left);
      const auto grads = load<kWidth>(slot.grad + index, left);
      Pack<float, kWidth> before[Update::kStates + 1];
      Floats<kWidth> after[Update::kStates + 1];
      Floats<kWidth> updated;
#pragma unroll
      for (int s = 0; s < Update::kStates; ++s) before[s] = load<kWidth>(slot.state[s] + index, left);
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        typename Update::States states;
#pragma unroll
        for (int s = 0; s < Update::kStates; ++s) states[s] = before[s][i];
        updated[i] = update(weights[i], grads[i], states);
#pragma unroll
        for (int s = 0; s < Update::kStates; ++s) after[s][i] = states[s];
      }
      store(slot.weight + index, updated, left);
#pragma unroll
      for (int s = 0; s < Update::kStates; ++s) store(slot.state[s] + index, after[s], left);
      if (slot.copy == nullptr) return;
      if (args.copy_dtype == Dtype::kBFloat16) {
        store(static_cast<__nv_bfloat16*>(slot.copy) + index, updated, left);
      } else {
        store(static_cast<__half*>(slot.copy) + index, updated, left);
      }
    });
  }
};
#endif

template <class Rule>
void update_on_cpu(const Rule& rule, const UpdateSlot& slot, const UpdateArgs& args) {
  if (args.control->skip != 0) return;
  const ElementUpdate<Rule> update(rule, args, slot);
  for (int64_t i = 0; i < slot.size; ++i) {
    typename ElementUpdate<Rule>::States states;
    for (int s = 0; s < kRuleStates<Rule>; ++s) states[s] = slot.state[s][i];
    slot.weight[i] = update(slot.weight[i], slot.grad[i], states);
    for (int s = 0; s < kRuleStates<Rule>; ++s) slot.state[s][i] = states[s];
  }
}

/// Returns false if the tensors are on a GPU and this file was not compiled by nvcc.
template <class Rule>
bool update_weights(const Rule& rule, std::span<const UpdateSlot> slots, const UpdateArgs& args) {
  if (!args.on_gpu) {
    for (const UpdateSlot& slot : slots) update_on_cpu(rule, slot, args);
    return true;
  }
#ifdef __CUDACC__
  launch_multi_tensor(UpdateOp<Rule>{rule, args}, slots, args.stream);
  return true;
#else
  return false;
#endif
}

}  // namespace rhea::kernels
