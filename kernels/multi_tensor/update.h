// An elementwise rule's whole update in one pass: unscale and clip, the rule's direction, and the weight step.
//
// A Rule has a struct State of floats, kept for each weight, and `float direction(float grad, State&) const`. It may
// have `void begin(int step)`, which runs on a private copy of the rule before a tensor's weights; step counts from 1.
#pragma once

#include <cstring>
#include <span>
#include <type_traits>

#include "rhea/kernels/multi_tensor/weight_step.h"
#include "rhea/kernels/random/rounding.h"

namespace rhea::kernels {

constexpr int kMaxRuleStates = 4;

struct UpdateSlot {
  UpdateTarget target;
  const void* grad;
  void* state[kMaxRuleStates];
  const int32_t* step;  ///< How many updates this tensor has had, this one included.
  int64_t size;
};

template <class Rule>
// NOLINTNEXTLINE(bugprone-sizeof-expression): an empty state has one byte, and so no float.
constexpr int kRuleStates = sizeof(typename Rule::State) / sizeof(float);

/// A rule made ready for one tensor and step.
template <class Rule>
struct Direction {
  static constexpr int kStates = kRuleStates<Rule>;
  static_assert(kStates <= kMaxRuleStates, "a rule keeps at most four floats for each weight");
  using States = float[kStates == 0 ? 1 : kStates];

  Rule rule;
  float grad_factor;

  RHEA_HOST_DEVICE Direction(const Rule& options, const UpdateArgs& args, const UpdateSlot& slot)
      : rule(options), grad_factor(args.control->grad_factor) {
    if constexpr (requires { rule.begin(1); }) rule.begin(*slot.step);
  }

  RHEA_HOST_DEVICE float operator()(float grad, States& states) const {
    typename Rule::State state;
    memcpy(static_cast<void*>(&state), states, kStates * sizeof(float));
    const float direction = rule.direction(grad * grad_factor, state);
    memcpy(states, &state, kStates * sizeof(float));
    return direction;
  }
};

#ifdef __CUDACC__
template <class Rule, class Grad, class Stored>
struct UpdateOp {
  using Slot = UpdateSlot;
  static constexpr int kStates = kRuleStates<Rule>;
  Rule rule;
  UpdateArgs args;

  __device__ void operator()(const Slot& slot, const Chunk& chunk) const {
    if (args.control->skip != 0) return;
    const Direction<Rule> direction(rule, args, slot);
    const WeightStep step(args, slot.target);
#pragma unroll 1
    for (int p = 0; p < kChunkPacks; ++p) {
      const int64_t index = chunk.pack_index(p);
      const int64_t left = chunk.end - index;
      const auto weights = load<kChunkPack>(slot.target.weight + index, left);
      const auto grads = load<kChunkPack>(static_cast<const Grad*>(slot.grad) + index, left);
      Pack<Stored, kChunkPack> before[kStates + 1];
      Floats<kChunkPack> after[kStates + 1];
      Floats<kChunkPack> directions;
#pragma unroll
      for (int s = 0; s < kStates; ++s) before[s] = load<kChunkPack>(static_cast<Stored*>(slot.state[s]) + index, left);
#pragma unroll
      for (int i = 0; i < kChunkPack; ++i) {
        typename Direction<Rule>::States states;
#pragma unroll
        for (int s = 0; s < kStates; ++s) states[s] = before[s][i];
        directions[i] = direction(grads[i], states);
#pragma unroll
        for (int s = 0; s < kStates; ++s)
          after[s][i] = sizeof(Stored) == 2 ? round_stochastically(states[s], args.control->step) : states[s];
      }
#pragma unroll
      for (int s = 0; s < kStates; ++s) store(static_cast<Stored*>(slot.state[s]) + index, after[s], left);
      step.apply(index, left, weights, directions);
    }
  }
};
#endif

template <class Rule>
void update_on_cpu(const Rule& rule, const UpdateSlot& slot, const UpdateArgs& args) {
  if (args.control->skip != 0) return;
  const Direction<Rule> direction(rule, args, slot);
  const WeightStep step(args, slot.target);
  for (int64_t i = 0; i < slot.size; ++i) {
    const auto read = [i](const void* data, bool is_bf16) {
      return is_bf16 ? std::bit_cast<float>(uint32_t{static_cast<const uint16_t*>(data)[i]} << 16)
                     : static_cast<const float*>(data)[i];
    };
    typename Direction<Rule>::States states;
    for (int s = 0; s < kRuleStates<Rule>; ++s) states[s] = read(slot.state[s], args.bf16_state);
    step.apply_on_cpu(i, direction(read(slot.grad, args.bf16_grads), states));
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

/// Returns false if the tensors are on a GPU and this file was not compiled by nvcc.
template <class Rule>
bool update_weights(const Rule& rule, std::span<const UpdateSlot> slots, const UpdateArgs& args) {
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
