// An elementwise rule's whole update in one pass: unscale and clip, the rule's direction, and the weight step.
#pragma once

#include <span>
#include <vector>

#include "rhea/kernels/multi_tensor/elementwise_rule.h"

namespace rhea::kernels {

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
    for (int s = 0; s < kRuleStates<Rule>; ++s) states[s] = slot.stored_state(s, args)[i];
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

  __device__ void operator()(const Slot& slot, const auto& chunk) const {
    for (int64_t i = chunk.begin + threadIdx.x; i < chunk.end; i += kChunkThreads) function(slot, i);
  }
};

template <class Rule, class Grad>
struct UpdateOp {
  using Slot = UpdateSlot;
  static constexpr int kStates = kRuleStates<Rule>;
  Rule rule;
  UpdateArgs args;

  __device__ void operator()(const Slot& slot, const auto& chunk) const {
    if (args.control->skip != 0) return;
    const ReadyRule<Rule> ready(rule, args, slot);
    const typename ReadyRule<Rule>::Step step(args, slot.target);
    const Stored& weight = slot.target.weight;
    const auto state = [&](int s) { return slot.stored_state(s, args); };
#pragma unroll 1
    for (int p = 0; p < kChunkPacks; ++p) {
      const int64_t index = chunk.pack_index(p);
      const auto left = chunk.left(p);
      const StoredPack stored_weights(weight, index, left);
      const auto grads = load<kChunkPack>(static_cast<const Grad*>(slot.grad) + index, left);
      StoredPack stored_states[kStates + 1];
      Floats<kChunkPack> values[kStates + 1];
      Floats<kChunkPack> outcomes;
#pragma unroll
      for (int s = 0; s < kStates; ++s) stored_states[s] = {state(s), index, left};
#pragma unroll
      for (int s = 0; s < kStates; ++s) values[s] = stored_states[s].decode(state(s).storage);
      const Floats<kChunkPack> weights = stored_weights.decode(weight.storage);
#pragma unroll
      for (int i = 0; i < kChunkPack; ++i) {
        typename ReadyRule<Rule>::States states;
#pragma unroll
        for (int s = 0; s < kStates; ++s) states[s] = values[s][i];
        outcomes[i] = ready(grads[i], weights[i], states);
#pragma unroll
        for (int s = 0; s < kStates; ++s) values[s][i] = states[s];
      }
#pragma unroll
      for (int s = 0; s < kStates; ++s) store(state(s), index, left, values[s], step.round);
      step.apply(index, left, weights, outcomes);
    }
  }
};
#endif

template <class Rule>
void update_on_cpu(const Rule& rule, const UpdateSlot& slot, const UpdateArgs& args) {
  constexpr int kStates = kRuleStates<Rule>;
  if (args.control->skip != 0) return;
  const ReadyRule<Rule> ready(rule, args, slot);
  const typename ReadyRule<Rule>::Step step(args, slot.target);
  const Stored grads{const_cast<void*>(slot.grad), nullptr, args.bf16_grads ? Storage::kBFloat16 : Storage::kFloat32};
  for_each_block(slot.size, [&](int64_t first, int count) {
    float after[kStates + 1][kScaleBlock];
    step.apply_on_cpu(first, count, [&](int64_t i, float weight) {
      typename ReadyRule<Rule>::States states;
      for (int s = 0; s < kStates; ++s) states[s] = slot.stored_state(s, args)[i];
      const float outcome = ready(grads[i], weight, states);
      for (int s = 0; s < kStates; ++s) after[s][i - first] = states[s];
      return outcome;
    });
    for (int s = 0; s < kStates; ++s) slot.stored_state(s, args).write_block(first, after[s], count, step.round);
  });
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
  dispatch_bf16(args.bf16_grads,
                [&]<class Grad>() { launch_multi_tensor(UpdateOp<Rule, Grad>{rule, args}, slots, args.stream); });
  return true;
#else
  return false;
#endif
}

}  // namespace rhea::kernels
