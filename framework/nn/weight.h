#pragma once

#include <deque>

#include "rhea/framework/nn/context.h"
#include "rhea/framework/nn/deferred_gradients.h"
#include "rhea/framework/nn/parameter.h"

namespace rhea {

struct ParameterSpec {
  std::string name;
  Shape shape;  ///< Global.
  Role role = Role::kMatrix;
  Init init;
  std::optional<int64_t> tp_axis;  ///< The axis that tensor parallelism cuts. Without one, each TP rank has a copy.
  Strings interleaved;             ///< See Parameter.
  bool by_expert = false;          ///< Axis 0 counts experts, and is cut as theirs is. The role `expert` implies it.
};

/// What a layer computes with: one or more parameters stacked along axis 0, such as q, k and v, so that one matrix
/// product serves them all. Each is cut by TP and then by dp_shard; a layer sees only the TP cut.
/// For experts, ep and efsdp take their places. On a pipeline rank that does not hold it, it has no rows.
class Weight {
 public:
  Weight(const Context& context, const std::vector<ParameterSpec>& specs);
  Weight(const Weight&) = delete;
  Weight& operator=(const Weight&) = delete;

  std::deque<Parameter>& parameters() { return parameters_; }

  /// In the compute dtype, and outside autograd.
  const Tensor& value() const;

  /// The same for a use that is over, with its gradient, when the caller returns. It does not count in reads().
  const Tensor& gathered() const;

  /// Of value(), in this step.
  int reads() const { return reads_; }

  /// The same tensor at any time. Under sharding it has memory only while it is gathered.
  const Tensor& memory() const { return value_; }

  /// The value for use in any ATen expression: its gradient flows into this weight.
  Tensor tensor();

  struct GradientTarget {
    Tensor buffer;    ///< Shaped like value(); fp32, or for a matrix perhaps the compute dtype.
    bool accumulate;  ///< If false the buffer holds nothing yet, and all of it must be written.
  };

  /// For kernels that write a gradient in place.
  GradientTarget claim_gradient();
  void add_gradient(const Tensor& gradient);

  /// Calls `product(operands, claim_gradient())`: at once, or later if the schedule puts weight gradients off.
  void defer_gradient(Tensors operands, std::function<void(const Tensors&, const GradientTarget&)> product);

  /// After a forward pass: a gradient stays in bf16 only if nothing is added to it, so if the pass has read value()
  /// more than once, this makes it fp32 for good.
  void widen_gradient_if_reused();

  /// For a layer that works on this rank's shard alone. FSDP then neither gathers it nor reduces its gradient, and
  /// value() throws. Both results are padded like a Parameter's.
  void stay_sharded() { stays_sharded_ = true; }
  bool stays_sharded() const { return stays_sharded_; }
  const Tensor& shard() const;
  GradientTarget claim_shard_gradient();

  /// From now on each parameter also has `codes` of this range. They are valid after its next refresh().
  void keep_codes(const Tensor& range);

  /// For FP8 products: the weight in E4M3 if this rank has all of it in that form, and otherwise in the compute dtype.
  /// `counts` says whether the use counts in reads(), as that of value() does and that of gathered() does not.
  Tensor value_or_codes(bool counts = true) const;

  /// From now on FSDP gathers the codes in training. It does nothing unless this step has read the weight in FP8
  /// products, and in no other way.
  void gather_in_float8();
  bool gathers_codes() const { return codes_.defined() && context_.float8 != nullptr; }

  /// Starts a new step. No memory is cleared: the first gradient overwrites.
  void forget_gradient();

 private:
  friend class Bucket;

  bool is_sharded() const { return shard_mesh_.size() > 1; }
  std::vector<ShardedTensor> by_parameter(const Tensor& shards) const;
  void require_here() const;
  void require_open_gradient() const;
  bool has_grad() const { return parameters_[0].has_grad; }
  void set_has_grad(bool has_grad);

  const Context& context_;
  Mesh shard_mesh_, gradient_mesh_;
  std::deque<Parameter> parameters_;
  Shape shape_;  // Of value().
  Tensor value_;
  Tensor shard_value_, shard_grad_, shard_codes_;  // All parameters' padded shards.

  // When sharded: the value's memory, held only while gathered, and the gradient that awaits its reduce-scatter.
  // Both have room for the shards' padding.
  Tensor whole_, whole_grad_;
  Tensor codes_;  // In place of whole_, when it is gathered as FP8.
  bool gathered_ = false, stays_sharded_ = false;

  mutable int reads_ = 0;
  mutable bool is_read_narrow_ = false;  // In this step, by an FP8 product.
  mutable bool is_read_wide_ = false;    // In this step, by anything else.
  bool is_being_summed_ = false;         // Over the replicas, which ends this step's gradient.
};

using Weights = std::vector<Weight*>;

}  // namespace rhea
