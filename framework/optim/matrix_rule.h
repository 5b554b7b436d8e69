#pragma once

#include "rhea/framework/nn/model_metric.h"
#include "rhea/framework/nn/parameter.h"
#include "rhea/framework/optim/matrices.h"
#include "rhea/framework/optim/rule.h"
#include "rhea/kernels/matrix_step/launch.h"

namespace rhea {

using kernels::Momentum;

/// What a rule makes of a parameter. Parameters with the same role, shape and layout must get the same plan.
struct MatrixPlan {
  /// How much of a matrix `transform` must see at once. Parts that suffice are not exchanged.
  enum class Reach : uint8_t { kElement, kRow, kMatrix };

  /// fp32 as the rule sees it.
  struct State {
    enum class Kind : uint8_t {
      kPerWeight,    ///< [count, local rows, local columns], for `prepare` and `finish`.
      kPerLocalRow,  ///< [count, local rows], likewise. The columns must not be cut.
      kPerRow,       ///< [count, all rows], for `transform`. The owner's values reach all ranks.
      kPerMatrix,    ///< [count, shape...], for `prepare` and `finish`. Each rank with a part must keep it the same.
      kWhole,        ///< [count, shape...], for `transform` and `refresh`. Only the matrix's owner has it.
    };
    std::string name;
    Kind kind = Kind::kPerWeight;
    Shape shape;      ///< For the last two kinds.
    float start = 0;  ///< Of every element. MatrixRule::start_state() can set any others.

    /// The rule reaches it only through MatrixBatch::accumulate_into(). If it is compact, that saves a pass to fp32
    /// and one back, and its entry in MatrixBatch::state is undefined.
    bool is_only_accumulated = false;
  };

  std::vector<State> states;
  at::ScalarType dtype = at::kFloat;  ///< Of the matrices that `prepare` returns.
  double scale = 1;                   ///< Multiplies the direction, and not the decay.
  Reach reach = Reach::kMatrix;

  /// One matrix of axis 0 by all the rest, as a vector always is. Otherwise leading axes count separate matrices.
  bool flatten = false;

  bool counts_steps = false;    ///< For MatrixBatch::steps, and for `refresh`.
  bool offers_weights = false;  ///< Through `evaluated`.

  /// Lets `rhea plan` run the stages on meta tensors, which have no values, to learn their scratch memory. State of the
  /// kind kWhole implies it. Without it, the plan assumes what Muon needs.
  bool runs_without_data = false;
};

/// What a rule keeps for all the parameters of its group together.
struct GroupPlan {
  std::vector<MatrixPlan::State> states;  ///< Of their `shape`, whatever their kind, and the same on all ranks.
  int64_t totals = 0;                     ///< How many sums over all parameters a step takes.
  std::map<std::string, ModelMetric::Reduction> metrics;  ///< By their keys in the log.
};

/// One step of a group.
struct GroupStep {
  Tensor control;  ///< A kernels::UpdateControl on the device, as floats.
  Tensors state;   ///< In the GroupPlan's order.
  Tensor totals;   ///< Doubles. In `end_step` they are complete, and the same on all ranks.

  /// As in MatrixBatch. Here all ranks report the same values.
  void commit(const Tensor& target, const Tensor& value) const;
  void report(const std::string& metric, const Tensor& values) const { report(metric, values, 1.0 / world_size); }

  // For the framework.
  void report(const std::string& metric, const Tensor& values, double share) const;
  std::map<std::string, ModelMetric> metrics;
  int world_size = 1;
};

struct Cohort;

/// Matrices of one shape that are updated together.
struct MatrixBatch {
  const Parameter& example;  ///< One of their parameters.
  const MatrixPlan& plan;
  const Layout& layout;  ///< Of one matrix.
  Tensors grads;         ///< Scaled and unclipped: read them through gradients() or accumulate().
  Tensor control;        ///< A kernels::UpdateControl on the device, as floats.
  Tensors state;         ///< In the plan's order. In `transform`, only the entries of the matrices at hand.
  Tensor note;           ///< The rule's own, from `prepare` to `finish`.

  Parameters parameters;  ///< That of each matrix. An expert tensor stands once for each of this rank's experts.
  Tensor steps;           ///< If the plan counts them: fp32 [count, 1, 1], each one's updates with this one.
  const GroupStep* group = nullptr;

  // For the framework.
  const Cohort* cohort = nullptr;
  std::vector<kernels::CompactTensor> stored;  ///< The states as they are kept.
  Shape offsets;                               ///< Of each matrix in its parameter's shard. An owner's batch has none.
  double element_share = 1;                    ///< 1 / the number of ranks that have each element, and each matrix.
  double matrix_share = 1;

  /// The unscaled and clipped gradients' parts, as a new fp32 stack.
  Tensor gradients() const;

  /// The weights' parts, likewise. set_weights() is for `after_update`, and does nothing in a skipped step.
  Tensor weights() const;
  void set_weights(const Tensor& parts) const;

  /// These are fp32 tensors without axes, which follow the schedules.
  Tensor lr() const;
  Tensor weight_decay() const;
  Tensor value(const Tunable& option) const;

  /// From each rank's [count, ...], such as its parts' sums of squares, their sum over the ranks that share a matrix.
  Tensor sum_over_shards(const Tensor& partial) const;

  /// Adds the sum of `parts`, which come from this rank's parts alone, to one of the group's totals.
  void add_to_total(int64_t total, const Tensor& parts) const;

  /// For a metric of the GroupPlan. `values` describe whole matrices, so are the same on all ranks that share one.
  void report(const std::string& metric, const Tensor& values) const { group->report(metric, values, matrix_share); }

  /// Updates a momentum state from the gradients, and returns X in the plan's dtype, in one pass.
  Matrices accumulate(const Tensor& momentum, const Momentum& weights) const;

  /// The same for a Momentum that is four floats on the device.
  Matrices accumulate(const Tensor& momentum, const Tensor& weights) const;

  /// The same for a state that is_only_accumulated, by its place in the plan.
  Matrices accumulate_into(size_t place, const Tensor& weights) const;

  /// Sets a state, unless the step is skipped.
  void commit(const Tensor& target, const Tensor& value) const;

  /// target <- keep * target + (1 - keep) * value, unless the step is skipped. `value` must be finite even then, as
  /// whatever is made of gradients() is.
  void average(const Tensor& target, const Tensor& value, const Tensor& keep) const;

  /// bool, one element: whether the step is skipped.
  Tensor skipped() const;
};

/// A rule that needs whole matrices. It has three stages, and the framework does the exchange between them. A rule that
/// uses only its stage's inputs gives the one-process result on every mesh. No stage may wait for the device.
class MatrixRule : public Rule {
 public:
  /// Throws InputError for a parameter that the rule cannot take.
  virtual MatrixPlan plan(const Parameter& parameter) const = 0;

  /// On this rank's parts: from the gradients to what is to be transformed.
  virtual Matrices prepare(MatrixBatch& batch) const = 0;

  /// On whole matrices, which it may overwrite: returns a tensor of their shape and dtype.
  virtual Tensor transform(Matrices x, const MatrixBatch& batch) const = 0;

  /// On this rank's parts of the results: returns its parts of the direction.
  virtual Tensor finish(Tensor u, MatrixBatch& /*batch*/) const { return u; }

  // All that follow are optional.

  /// Once, on this rank's parts, when a run starts without saved state. It sees the first weights, and no gradients.
  virtual void start_state(const MatrixBatch& /*batch*/) const {}

  /// On this rank's parts, once the weights have moved.
  virtual void after_update(const MatrixBatch& /*batch*/) const {}

  /// Whether a matrix is refreshed after its update number `updates`. Skipped steps do not count.
  virtual bool refreshes_after(int64_t /*updates*/) const { return false; }

  /// Between two steps, on the matrices that this rank owns. It may wait for the device, and change state at will.
  virtual void refresh(const MatrixBatch& /*batch*/, int64_t /*updates*/) const {}

  /// If the plan offers weights: this rank's parts of those to validate, sample and export.
  virtual Tensor evaluated(const MatrixBatch& batch) const { return batch.weights(); }

  virtual GroupPlan group_plan() const { return {}; }

  /// On every rank, after all of the group's matrices.
  virtual void end_step(const GroupStep& /*group*/) const {}
};

/// For companions(): the section `companion`, in which AdamW takes all but the blocks' matrices.
Companion adamw_companion();

}  // namespace rhea

#define RHEA_REGISTER_MATRIX_OPTIMIZER(name, Type) RHEA_REGISTER(::rhea::optimizer_registry(), name, Type)
