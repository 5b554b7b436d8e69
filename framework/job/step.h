#pragma once

#include "rhea/framework/job/options.h"
#include "rhea/framework/nn/metric_table.h"
#include "rhea/framework/optim/optimizer.h"
#include "rhea/framework/parallel/pipeline.h"

namespace rhea {

// What training and evaluation share on the way from tokens to a pass of the model.

/// tokens, labels: [batch, length].
Batch make_batch(const Tensor& tokens, const Tensor& labels, const DocumentOptions& documents, const Context& context);

/// Forward passes that change nothing, drop no token, and quantize nothing. Every rank must make the same calls.
struct ForwardPasses {
  const Context& context;
  Pipeline& pipeline;
  DocumentOptions documents;
  int64_t micro_batch_size;  ///< In a pipeline.

  /// This rank's part of the summed loss.
  Tensor loss(const Tensor& tokens, const Tensor& labels) const;

  /// This rank's part of Batch::token_scores, and zeros elsewhere. Each row is one document.
  Tensor scores(const Tensor& tokens, const Tensor& labels) const;
};

/// All that a step reads besides its batch. It lies on the device, so a captured step sees new values at each replay.
/// The step itself works out `grad_factor` and `skip`; the host sets the rest.
struct StepInputs : kernels::UpdateControl {
  float stop;  ///< If not zero, this rank votes to stop the run.
};

/// A model, its optimizer, and one training step on them. run() never waits for the device and reads whatever varies
/// from fixed tensors, so it can be captured.
class TrainStep {
 public:
  TrainStep(const Options& options, const ParallelDims& dims, at::Device device, at::ScalarType dtype,
            FirstWeights first_weights = FirstWeights::kDrawn);

  /// Queues copies of the next step's inputs. `batch` has the shape of the batch plan. `first_sample` is the number of
  /// the step's first sequence, on all ranks.
  void set_inputs(const Tensor& batch, const StepInputs& inputs, int64_t first_sample = 0);

  /// For later steps, which must be captured anew.
  void set_micro_batches(int64_t count);

  /// compute_gradients(), and then update().
  void run();

  /// Returns this rank's part of the mean loss.
  Tensor compute_gradients();
  void update(const Tensor& loss);

  ForwardPasses forward_passes() { return {context_, pipeline_, documents_, plan_.size}; }

  /// What a step leaves on the device, as doubles, and how a copy of that on the host is read.
  const Tensor& results() const { return results_; }
  void read_results(std::span<const double> results, StepMetrics& metrics) const;

  const BatchPlan& batch_plan() const { return plan_; }
  const Partition& partition() const { return partition_; }
  Model& model() const { return *model_; }
  Pipeline& pipeline() { return pipeline_; }
  Optimizer& optimizer() { return optimizer_; }
  Strings metric_names() const { return metrics_.names(); }  ///< Of the model and the optimizer.
  GradScaler& scaler() { return scaler_; }

  /// The loss scaler's state, the recipe's scales, and the level of the gradient's norm.
  std::map<std::string, Tensor> scaling_state() const;

 private:
  Tensor share_of_squared_norm(const Tensor& inverse_scale);

  std::string model_name_;
  double max_norm_;
  DocumentOptions documents_;
  BatchPlan plan_;
  Partition partition_;
  const Context context_;
  std::unique_ptr<Model> model_;
  Pipeline pipeline_;
  Optimizer optimizer_;
  MetricTable metrics_;
  GradScaler scaler_;
  std::optional<SpikeGuard> spike_guard_;
  std::vector<const StepHook*> hooks_;
  DeviceStruct<StepInputs> inputs_;
  Tensor batch_, samples_, results_;
};

}  // namespace rhea
