#pragma once

#include "rhea/framework/nn/float8_scales.h"
#include "rhea/framework/nn/metric_table.h"
#include "rhea/framework/optim/optimizer.h"
#include "rhea/framework/train/options.h"
#include "rhea/framework/train/passes.h"

namespace rhea {

/// All that a step reads besides its batch. It lies on the device, so a captured step sees new values at each replay.
/// The step itself works out `grad_factor` and `skip`; the host sets the rest.
struct StepInputs : kernels::UpdateControl {
  float stop;  ///< If not zero, this rank votes to stop the run.
};

/// A model, its optimizer, and one training step on them. run() never waits for the device and reads whatever varies
/// from fixed tensors, so it can be captured.
class TrainStep {
 public:
  /// `draws_weights` is false if the caller will load them.
  TrainStep(const Options& options, const ParallelDims& dims, at::Device device, at::ScalarType dtype,
            bool draws_weights = true);

  /// Queues copies of the next step's inputs. `batch` has the shape of the batch plan.
  void set_inputs(const Tensor& batch, const StepInputs& inputs);

  /// For later steps, which must be captured anew.
  void set_micro_batches(int64_t count);

  /// compute_gradients(), and then update().
  void run();

  /// Returns this rank's part of the mean loss.
  Tensor compute_gradients();
  void update(const Tensor& loss);

  /// This rank's part of the summed loss of one pass. It changes nothing, drops no token, and never uses FP8.
  Tensor evaluate(const Tensor& tokens, const Tensor& labels) { return forward_passes().loss(tokens, labels); }
  ForwardPasses forward_passes() { return {context_, pipeline_, documents_, plan_.size}; }

  /// What a step leaves on the device, as doubles, and how a copy of that on the host is read.
  const Tensor& results() const { return results_; }
  void read_results(std::span<const double> results, StepMetrics& metrics) const;

  const BatchPlan& batch_plan() const { return plan_; }
  const parallel::Partition& partition() const { return partition_; }
  Model& model() const { return *model_; }
  parallel::Pipeline& pipeline() { return pipeline_; }
  Optimizer& optimizer() { return optimizer_; }
  Strings metric_names() const { return metrics_.names(); }  ///< Of the model and the optimizer.
  GradScaler& scaler() { return scaler_; }

  /// The loss scaler's state, FP8's scales, and the level of the gradient's norm.
  std::map<std::string, Tensor> scaling_state() const;

 private:
  std::unique_ptr<Model> build_model(const ModelOptions& options, bool draws_weights);
  Tensor share_of_squared_norm(const Tensor& inverse_scale);

  std::string model_name_;
  double max_norm_;
  DocumentOptions documents_;
  BatchPlan plan_;
  std::unique_ptr<Float8Scales> float8_;
  Context context_;
  parallel::Partition partition_;
  std::unique_ptr<Model> model_;
  parallel::Pipeline pipeline_;
  Optimizer optimizer_;
  MetricTable metrics_;
  GradScaler scaler_;
  std::optional<SpikeGuard> spike_guard_;
  std::vector<const StepHook*> hooks_;
  DeviceStruct<StepInputs> inputs_;
  Tensor batch_, results_;
};

}  // namespace rhea
