#pragma once

#include "rhea/framework/nn/float8_scales.h"
#include "rhea/framework/optim/optimizer.h"
#include "rhea/framework/train/options.h"

namespace rhea {

/// A model, its optimizer, and one training step on them. run() never waits for the device and reads whatever varies
/// from fixed tensors, so it can be captured.
class TrainStep {
 public:
  TrainStep(const Options& options, const ParallelDims& dims, at::Device device, at::ScalarType dtype);

  struct Flags {
    int64_t step;
    bool keep_updates;
    bool stop;  ///< This rank's wish, which the step's results bring to all.
  };

  /// Queues copies of the next step's inputs. `batch` has the shape of the batch plan.
  void set_inputs(const Tensor& batch, const ScheduleFactors& factors, Flags flags = {});

  void run() { update(compute_gradients()); }

  /// Returns this rank's part of the mean loss.
  Tensor compute_gradients();
  void update(const Tensor& loss);

  /// This rank's part of the summed loss of one pass. It changes nothing, drops no token, and never uses FP8.
  Tensor evaluate(const Tensor& tokens, const Tensor& labels);

  /// Indexed by StepResult.
  const Tensor& results() const { return results_; }

  const BatchPlan& batch_plan() const { return plan_; }
  Model& model() const { return *model_; }
  Optimizer& optimizer() { return optimizer_; }
  GradScaler& scaler() { return scaler_; }

  /// The loss scaler's state, and FP8's scales.
  std::map<std::string, Tensor> scaling_state() const;

 private:
  Batch batch_of(const Tensor& tokens, const Tensor& grad_scale) const;
  Tensor share_of_squared_norm(const Tensor& inverse_scale);

  std::string model_name_;
  double max_norm_;
  DocumentOptions documents_;
  BatchPlan plan_;
  std::unique_ptr<Float8Scales> float8_;
  Context context_;
  std::unique_ptr<Model> model_;
  Executor executor_;
  Optimizer optimizer_;
  GradScaler scaler_;
  Tensor batch_, schedule_, results_;
};

}  // namespace rhea
