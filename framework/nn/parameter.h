#pragma once

#include <cmath>
#include <functional>

#include "rhea/framework/distributed/sharded_tensor.h"
#include "rhea/framework/nn/role.h"

namespace rhea {

/// Random numbers, by default normal ones; a constant when the deviation is zero.
struct Init {
  float mean = 0, deviation = 0;
  float cutoff = 0;
  bool is_uniform = false;

  bool is_random() const { return deviation != 0; }

  static Init normal(double deviation) { return {0, static_cast<float>(deviation)}; }
  static Init constant(float value) { return {value, 0}; }

  /// Normal numbers of this deviation, without those that lie more than `cutoff` deviations from zero.
  static Init truncated_normal(double deviation, double cutoff = 3) {
    return {0, static_cast<float>(deviation), static_cast<float>(cutoff)};
  }

  static Init uniform(double low, double high) {
    return {static_cast<float>((low + high) / 2), static_cast<float>((high - low) / std::sqrt(12.0)), 0, true};
  }
};

/// From the whole tensor that an Init gives, in fp32, to the values that a parameter starts with.
using FirstValues = std::function<Tensor(const Tensor& drawn)>;

/// One logical tensor of a model, such as a query projection: what init, optimizers and checkpoints address.
/// Layers compute with a Weight, which may stack several.
struct Parameter {
  std::string name;
  Role role;

  /// fp32. If its whole Weight is frozen, or the master is compact, local() is `compute` itself: gather(), assign() and
  /// compact() reach all its bits.
  ShardedTensor master;
  ShardedTensor grad;         ///< fp32 or bf16, times the loss scale. Valid only while has_grad.
  ShardedTensor compute;      ///< The master in the compute dtype, or the master itself.
  bool has_grad = false;      ///< Whether this step's backward pass has reached it.
  bool is_frozen = false;     ///< It never has a gradient.
  bool is_adapter = false;    ///< One of LoRA's two matrices.
  bool is_offloaded = false;  ///< What only the optimizer needs of it lies in host memory.

  /// If its norms are tracked: fp32, where a step leaves its update when they are due.
  std::optional<ShardedTensor> update;

  /// If each expert has several matrices, which take turns along axis 0: their names, for the last part of `name`.
  std::vector<std::string> interleaved;

  Init init;  ///< These two are as the model asked for them.
  FirstValues first_values;

  /// If the recipe's matmuls read it quantized: this rank's part of `compute` in that form. The optimizer writes it
  /// too.
  std::optional<Operand> quantized;

  const Layout& layout() const { return master.layout(); }
  bool has_compute_copy() const { return compute.local().dtype() != master.local().dtype(); }

  /// Zeros for something that the optimizer keeps for each of its elements, on the device or offloaded.
  Tensor new_state(at::IntArrayRef shape, at::ScalarType dtype) const;

  /// Fills this rank's shard from `init`. The values depend only on the seed, the name and the place in the whole.
  void initialise(uint64_t seed) const;

  /// Call after changing the master from outside the optimizer.
  void refresh() const;
};

using Parameters = std::vector<Parameter*>;

inline Parameters trained_of(Parameters parameters) {
  std::erase_if(parameters, [](const Parameter* parameter) { return parameter->is_frozen; });
  return parameters;
}

inline std::vector<std::string> names_of(const Parameters& parameters) {
  std::vector<std::string> names;
  for (const Parameter* parameter : parameters) names.push_back(parameter->name);
  return names;
}

}  // namespace rhea
