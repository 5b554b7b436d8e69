// The end of every optimizer's update: decay, the step along a direction, and the copies in 16 and 8 bits.
#pragma once

#include "rhea/kernels/compact/formats.h"
#include "rhea/kernels/float8/launch.h"

#ifdef __CUDACC__
#include "rhea/kernels/compact/packs.cuh"
#include "rhea/kernels/float8/quantizer.cuh"
#endif

namespace rhea::kernels {

/// What changes from step to step. It lies on the device, as a tensor of floats.
struct UpdateControl {
  float grad_factor;  ///< Unscaling and clipping together.
  float skip;         ///< If not zero, no weight and no state is written.
  float lr_factor, decay_factor;
  float keep_update;  ///< If not zero, the update is also written to the targets that have a place for it.
  float step;         ///< Seeds stochastic rounding.
};

struct UpdateTarget {
  Stored weight;
  void* copy;                ///< The 16-bit copy of an fp32 weight; may be null, and is on the CPU.
  float* update;             ///< For -lr * direction; may be null.
  uint8_t* codes = nullptr;  ///< The bf16 weight in E4M3, a multiple of 4 bytes; may be null, and is on the CPU.
  Float8Range* range = nullptr;

  bool is_aligned() const { return weight.is_aligned() && are_aligned(copy, update); }
};

struct UpdateArgs {
  const UpdateControl* control;
  float lr, weight_decay;
  bool cautious;  ///< Decay a weight only where the step also moves it towards zero.
  bool on_gpu;
  Dtype copy_dtype;
  bool bf16_grads;  ///< Otherwise fp32.
  Storage state;
  Stream stream;
  bool only_records = false;      ///< Leave the weights as they are, and write each target's update in any case.
  const void* options = nullptr;  ///< If set, an elementwise rule's struct is read from this memory on the device.
};

/// What a rule gives for each weight.
enum class Outcome : uint8_t { kDirection, kNewWeight };

template <Outcome kOutcome = Outcome::kDirection>
class WeightStep {
 public:
  RHEA_HOST_DEVICE WeightStep(const UpdateArgs& args, const UpdateTarget& target)
      : round(args.control->step),
        target_{target.weight, target.copy,
                args.control->keep_update != 0 || args.only_records ? target.update : nullptr, target.codes,
                target.range},
        lr_(args.lr * args.control->lr_factor),
        applied_lr_(args.only_records ? 0 : lr_),
        decay_(applied_lr_ * args.weight_decay * args.control->decay_factor),
        cautious_(args.cautious),
        bf16_(args.copy_dtype == Dtype::kBFloat16) {}

  /// For one block of kScaleBlock weights, or the shorter last one. outcome_of(i, weight) gives that of weight i.
  template <class OutcomeOf>
  void apply_on_cpu(int64_t first, int count, const OutcomeOf& outcome_of) const {
    float result[kScaleBlock];
    for (int i = 0; i < count; ++i) {
      const float weight = target_.weight[first + i];
      const float outcome = outcome_of(first + i, weight);
      if (target_.update != nullptr) target_.update[first + i] = recorded(weight, outcome);
      result[i] = moved(weight, outcome);
    }
    target_.weight.write_block(first, result, count, round);
  }

#ifdef __CUDACC__
  template <int N>
  __device__ void apply(int64_t index, auto left, const Floats<N>& weights, const Floats<N>& outcomes) const {
    Floats<N> result;
#pragma unroll
    for (int i = 0; i < N; ++i) result[i] = moved(weights[i], outcomes[i]);
    store(target_.weight, index, left, result, round);
    if (target_.copy != nullptr && bf16_) store(static_cast<__nv_bfloat16*>(target_.copy) + index, result, left);
    if (target_.copy != nullptr && !bf16_) store(static_cast<__half*>(target_.copy) + index, result, left);
    if (target_.codes != nullptr && left > 0)
      store_codes(target_.codes + index, Pack<__nv_bfloat16, N>::rounded(result), target_.range);
    if (target_.update == nullptr) return;
#pragma unroll
    for (int i = 0; i < N; ++i) result[i] = recorded(weights[i], outcomes[i]);
    store(target_.update + index, result, left);
  }
#endif

  Rounder round;

 private:
  RHEA_HOST_DEVICE float moved(float weight, float outcome) const {
    if (kOutcome == Outcome::kNewWeight) return outcome;
    return weight - ((cautious_ && weight * outcome < 0 ? 0 : decay_) * weight + applied_lr_ * outcome);
  }

  RHEA_HOST_DEVICE float recorded(float weight, float outcome) const {
    return kOutcome == Outcome::kNewWeight ? outcome - weight : -lr_ * outcome;
  }

  UpdateTarget target_;
  float lr_, applied_lr_, decay_;
  bool cautious_, bf16_;
};

}  // namespace rhea::kernels
