#pragma once

#include <algorithm>
#include <deque>

#include "rhea/framework/nn/context.h"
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
  bool in_float32 = false;         ///< Layers get it in fp32, whatever the compute dtype, such as for a decay rate.
  FirstValues first_values;        ///< For a start that no Init gives, such as the identity.
  bool is_frozen = false;          ///< Whatever training.freeze says.
  bool is_adapter = false;         ///< See Parameter.
  std::optional<int64_t> padded_axis;  ///< Of a matrix whose layer can work with zeros after this axis. See Padding.
};

/// Fast matmuls need rows of a multiple of 16 bytes. Where a side of a matrix is no such size, its matmuls read a copy
/// with zeros after each parameter's part, and so take or give activations that are as much wider. Nothing else sees
/// that.
class Padding {
 public:
  Padding() = default;
  Padding(int64_t axis, Shape parts) : axis_(axis), parts_(std::move(parts)) {}

  /// Sampling has too few tokens to repay the copy.
  bool is_on() const { return !parts_.empty() && PassState::current().cache == nullptr; }

  /// For the matrix or its gradient, or with the axis 0 for its bias. While it is off, they return their argument.
  Shape padded(at::IntArrayRef shape) const;
  Tensor add(const Tensor& x) const;
  Tensor remove(const Tensor& padded) const;

 private:
  int64_t axis_ = 0;
  Shape parts_;
};

class Adapter;

/// What a layer computes with: one or more parameters stacked along axis 0, such as q, k and v, so that one matmul
/// serves them all. Each is cut by TP and then by dp_shard; a layer sees only the TP cut.
/// For experts, ep and efsdp take their places. On a pipeline rank that does not hold it, it has no rows.
class Weight {
 public:
  Weight(const Context& context, const std::vector<ParameterSpec>& specs);
  ~Weight();
  Weight(const Weight&) = delete;
  Weight& operator=(const Weight&) = delete;

  std::deque<Parameter>& parameters() { return parameters_; }

  /// Whether all its parameters are. It then has no master and no gradient, and whatever a layer writes for it is
  /// thrown away, so a layer needs to ask only to save that work.
  bool is_frozen() const { return is_frozen_; }

  /// LoRA's, or null. Only a Matmul and tensor() can apply it.
  Adapter* adapter() const { return adapter_.get(); }

  const Padding& padding() const { return padding_; }

  /// Of a matmul by it, for each element and token: the forward pass, dx, and dW unless it is frozen.
  double flops_per_element() const { return is_frozen_ ? 4 : 6; }

  /// The value for use in any ATen expression: its gradient flows into this weight, or into its adapter.
  Tensor tensor();

  // For a layer that writes the gradient itself, inside differentiable().

  /// In the compute dtype, and outside autograd.
  const Tensor& value() const;

  /// The same tensor at any time, for its shape and dtype. Under sharding it has memory only while it is gathered.
  const Tensor& memory() const { return value_; }

  /// In the forward pass: declares that the backward pass will add to the gradient. By default a gradient stays in bf16
  /// only if nothing is added to it, so a second declaration in one step makes it fp32 for good.
  void expect_gradient();
  bool expects_gradient() const { return expects_gradient_; }

  struct GradientTarget {
    Tensor buffer;    ///< Shaped like value(); fp32, or for a matrix perhaps the compute dtype.
    bool accumulate;  ///< If false the buffer holds nothing yet, and all of it must be written.
  };

  /// For kernels that write a gradient in place. One that is to add to a bf16 gradient makes that fp32 for good.
  GradientTarget claim_gradient();
  void add_gradient(const Tensor& gradient);

  /// Calls `write(operands, claim_gradient())`: at once, or later if the pass defers weight gradients. Under bf16 sums,
  /// `add` may do the work of kernels::add_stochastically() in the same kernel, and says whether it has.
  void defer_gradient(Tensors operands, std::function<void(const Tensors&, const GradientTarget&)> write,
                      std::function<bool(const Tensors&, const Tensor& sum, int64_t seed)> add = {});

  /// For a layer that works on this rank's shard alone. FSDP then neither gathers it nor reduces its gradient, and
  /// value() throws. Both results are padded like a Parameter's.
  void stay_sharded() { stays_sharded_ = true; }
  bool stays_sharded() const { return stays_sharded_; }
  const Tensor& shard() const;
  GradientTarget claim_shard_gradient();

  // For a recipe.

  /// From now on each parameter also has a `quantized` copy. It is valid after the parameter's next refresh().
  void keep_quantized(at::ScalarType dtype, const Tensor& range);

  /// While the model is built, for a weight that training reads only as that copy. Its value moves to host
  /// memory, so that checkpoints still have all its bits, and FSDP fetches it from there for validation.
  void offload_value();

  /// That copy if this rank has all of it, and otherwise value().
  Tensor quantized_or_value() const;

  // For FSDP.

  /// All parameters' padded shards, stacked.
  struct Shards {
    Mesh mesh, gradient_mesh;
    Tensor value, grad, quantized;
    Tensor whole;  ///< If it has to be gathered or fetched: memory() with room for the shards' padding.
  };
  const Shards& shards() const { return shards_; }

  /// Holds the whole value and gradient of a sharded weight.
  class Gatherer {
   public:
    virtual ~Gatherer() = default;

    /// Gives memory() its values. If `takes_quantized`, it may return the quantized copy instead.
    virtual OptionalTensor read(bool takes_quantized) = 0;
    virtual GradientTarget claim_gradient() = 0;
    virtual void forget_gradient() = 0;
  };
  void set_gatherer(Gatherer* gatherer) { gatherer_ = gatherer; }

  /// Adds to the gradient's shards, or starts them.
  void add_to_shards(const Tensor& term);

  /// While the gradient is on its way to the other replicas, adding to it is an error.
  void close_gradient(bool is_closed) { is_closed_ = is_closed; }
  bool has_gradient() const { return std::ranges::any_of(parameters_, &Parameter::has_grad); }
  void set_has_gradient(bool has_gradient);

  /// Starts a new step. No memory is cleared: the first gradient overwrites.
  void forget_gradient();

 private:
  std::vector<ShardedTensor> by_parameter(const Tensor& shards) const;
  OptionalTensor read(bool takes_quantized) const;
  bool adds_in_bf16() const;
  void make_whole(const Shape& shape);
  void widen_gradient();
  void start_use() const;
  bool drops_gradient() const;
  void require_open_gradient() const;

  std::deque<Parameter> parameters_;
  Shards shards_;
  Tensor value_;
  std::unique_ptr<Adapter> adapter_;
  Gatherer* gatherer_ = nullptr;
  bool is_frozen_ = true, stays_sharded_ = false, expects_gradient_ = false, is_closed_ = false;
  bool sums_in_bf16_;
  int64_t terms_ = 0;  // Of this step's gradient, which seed its rounding.
  Padding padding_;
};

using Weights = std::vector<Weight*>;

}  // namespace rhea
