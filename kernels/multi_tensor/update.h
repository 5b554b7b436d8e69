// An elementwise rule's whole update in one pass: unscale and clip, the rule's direction, and the weight step.
#pragma once

#include <span>
#include <vector>

#include "rhea/kernels/multi_tensor/elementwise_rule.h"
#include "rhea/kernels/random/rounding.h"

namespace rhea::kernels {

RHEA_HOST_DEVICE inline float read_element(const void* data, int64_t i, bool is_bf16) {
  if (!is_bf16) return static_cast<const float*>(data)[i];
  const uint32_t bits = uint32_t{static_cast<const uint16_t*>(data)[i]} << 16;
  float value = 0;
  memcpy(&value, &bits, sizeof(value));
  return value;
}

/// The work on a tensor's scalars, as on a tensor of one element.
template <class Rule>
struct Advance {
  Rule rule;
  UpdateArgs args;

  RHEA_HOST_DEVICE void operator()(const UpdateSlot& slot, int64_t /*i*/) const {
    if (args.control->skip == 0) current_options(rule, args).advance(step_info(args, slot), scalars_of<Rule>(slot));
  }
};

/// Writes the weights that the rule offers for evaluation to the target's `update`.
template <class Rule>
struct Evaluate {
  Rule rule;
  UpdateArgs args;

  RHEA_HOST_DEVICE void operator()(const UpdateSlot& slot, int64_t i) const {
    typename ReadyRule<Rule>::States states;
    for (int s = 0; s < kRuleStates<Rule>; ++s) states[s] = read_element(slot.state[s], i, args.bf16_state);
    typename Rule::State state;
    memcpy(static_cast<void*>(&state), states, kRuleStates<Rule> * sizeof(float));
    const float weight = slot.target.weight[i];
    if (*slot.step == 0) {
      slot.target.update[i] = weight;
    } else if constexpr (EvaluatesWithScalars<Rule>) {
      slot.target.update[i] = current_options(rule, args).evaluated(weight, state, scalars_of<Rule>(slot));
    } else {
      slot.target.update[i] = current_options(rule, args).evaluated(weight, state);
    }
  }
};

#ifdef __CUDACC__
template <class Function>
struct EachElementOp {
  using Slot = UpdateSlot;
  Function function;

  __device__ void operator()(const Slot& slot, const Chunk& chunk) const {
    for (int64_t i = chunk.begin + threadIdx.x; i < chunk.end; i += kChunkThreads) function(slot, i);
  }
};

template <class Rule, class Grad, class Stored>
struct UpdateOp {
  using Slot = UpdateSlot;
  static constexpr int kStates = kRuleStates<Rule>;
  Rule rule;
  UpdateArgs args;

  __device__ void operator()(const Slot& slot, const Chunk& chunk) const {
    if (args.control->skip != 0) return;
    const ReadyRule<Rule> ready(rule, args, slot);
    const typename ReadyRule<Rule>::Step step(args, slot.target);
#pragma unroll 1
    for (int p = 0; p < kChunkPacks; ++p) {
      const int64_t index = chunk.pack_index(p);
      const int64_t left = chunk.end - index;
      const auto weights = load<kChunkPack>(slot.target.weight + index, left);
      const auto grads = load<kChunkPack>(static_cast<const Grad*>(slot.grad) + index, left);
      Pack<Stored, kChunkPack> before[kStates + 1];
      Floats<kChunkPack> after[kStates + 1];
      Floats<kChunkPack> outcomes;
#pragma unroll
      for (int s = 0; s < kStates; ++s) before[s] = load<kChunkPack>(static_cast<Stored*>(slot.state[s]) + index, left);
#pragma unroll
      for (int i = 0; i < kChunkPack; ++i) {
        typename ReadyRule<Rule>::States states;
#pragma unroll
        for (int s = 0; s < kStates; ++s) states[s] = before[s][i];
        outcomes[i] = ready(grads[i], weights[i], states);
#pragma unroll
        for (int s = 0; s < kStates; ++s)
          after[s][i] = sizeof(Stored) == 2 ? round_stochastically(states[s], args.control->step) : states[s];
      }
#pragma unroll
      for (int s = 0; s < kStates; ++s) store(static_cast<Stored*>(slot.state[s]) + index, after[s], left);
      step.apply(index, left, weights, outcomes);
    }
  }
};
#endif

template <class Rule>
void update_on_cpu(const Rule& rule, const UpdateSlot& slot, const UpdateArgs& args) {
  if (args.control->skip != 0) return;
  const ReadyRule<Rule> ready(rule, args, slot);
  const typename ReadyRule<Rule>::Step step(args, slot.target);
  for (int64_t i = 0; i < slot.size; ++i) {
    typename ReadyRule<Rule>::States states;
    for (int s = 0; s < kRuleStates<Rule>; ++s) states[s] = read_element(slot.state[s], i, args.bf16_state);
    step.apply_on_cpu(i, ready(read_element(slot.grad, i, args.bf16_grads), slot.target.weight[i], states));
    for (int s = 0; s < kRuleStates<Rule>; ++s) {
      if (args.bf16_state) {
        const float rounded = round_stochastically(states[s], args.control->step);
        static_cast<uint16_t*>(slot.state[s])[i] = std::bit_cast<uint32_t>(rounded) >> 16;
      } else {
        static_cast<float*>(slot.state[s])[i] = states[s];
      }
    }
  }
}

/// For work that is rare or small. Like update_weights(), it returns false if the tensors are on a GPU and this file
/// was not compiled by nvcc.
template <class Function>
bool for_each_element(const Function& function, std::span<const UpdateSlot> slots) {
  if (!function.args.on_gpu) {
    for (const UpdateSlot& slot : slots) {
      for (int64_t i = 0; i < slot.size; ++i) function(slot, i);
    }
    return true;
  }
#ifdef __CUDACC__
  launch_multi_tensor(EachElementOp<Function>{function}, slots, function.args.stream);
  return true;
#else
  return false;
#endif
}

template <class Rule>
bool update_weights(const Rule& rule, std::span<const UpdateSlot> slots, const UpdateArgs& args) {
  if constexpr (HasScalars<Rule>) {
    std::vector<UpdateSlot> once(slots.begin(), slots.end());
    for (UpdateSlot& slot : once) slot.size = 1;
    for_each_element(Advance<Rule>{rule, args}, once);
  }
  if (!args.on_gpu) {
    for (const UpdateSlot& slot : slots) update_on_cpu(rule, slot, args);
    return true;
  }
#ifdef __CUDACC__
  dispatch_bf16(args.bf16_grads, [&]<class Grad>() {
    dispatch_bf16(args.bf16_state, [&]<class Stored>() {
      launch_multi_tensor(UpdateOp<Rule, Grad, Stored>{rule, args}, slots, args.stream);
    });
  });
  return true;
#else
  return false;
#endif
}

}  // namespace rhea::kernels
