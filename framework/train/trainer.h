#pragma once

#include "rhea/framework/base/watchdog.h"
#include "rhea/framework/metrics/readback.h"
#include "rhea/framework/train/callback.h"
#include "rhea/framework/train/plan.h"
#include "rhea/framework/train/step.h"

namespace rhea {

/// What a program may supply in place of the defaults.
struct TrainerParts {
  std::shared_ptr<Logger> logger;    ///< Default: the console, on rank 0.
  std::shared_ptr<DataSource> data;  ///< Default: what the config names.
  std::shared_ptr<World> world;      ///< Default: as the launcher's variables describe it.

  /// Called on another thread when a multi-rank job stalls. Default: abandon the world, so that step() throws.
  Watchdog::Handler on_stall;
};

class Trainer {
 public:
  /// Checks the config, the mesh and the data before it meets other ranks or allocates the model.
  explicit Trainer(const Config& config, TrainerParts parts = {});
  ~Trainer();
  Trainer(const Trainer&) = delete;
  Trainer& operator=(const Trainer&) = delete;

  void add(std::shared_ptr<Callback> callback) { callbacks_.push_back(std::move(callback)); }

  /// Runs the remaining steps.
  void train();

  /// Queues one step, and delivers the metrics of the one before.
  void step();

  /// Waits for the queued step, and delivers its metrics.
  void flush();

  /// From Callback::after_step: adds a value to this step's metrics, and makes it a logged step.
  void report(std::string key, double value) { readback_.newest().extra.emplace_back(std::move(key), value); }

  int64_t steps_taken() const { return step_; }
  const StepMetrics& metrics() const { return latest_; }  ///< Of the latest logged step.
  const Options& options() const { return options_; }
  const ParallelDims& dims() const { return dims_; }
  bool is_captured() const { return graph_.is_captured(); }
  Model& model() const { return train_step_->model(); }
  Optimizer& optimizer() const { return train_step_->optimizer(); }
  GradScaler& scaler() const { return train_step_->scaler(); }

 private:
  void connect();
  void introduce() const;
  void announce_epoch() const;
  void deliver_oldest();
  void guarded(const std::function<void()>& action);
  int64_t samples_per_step() const { return plan_.batch.samples_per_rank() * dims_.batch.size(); }

  Options options_;
  std::shared_ptr<World> world_;  // Before the graph, which must be destroyed first.
  std::shared_ptr<Logger> logger_;
  ParallelDims dims_;
  at::Device device_;
  DeviceInfo device_info_;
  at::ScalarType dtype_;
  Plan plan_;
  std::shared_ptr<DataSource> data_;
  Watchdog watchdog_;
  std::unique_ptr<TrainStep> train_step_;
  std::unique_ptr<Loader> loader_;
  StepGraph graph_;
  Readback readback_;
  std::vector<std::shared_ptr<Callback>> callbacks_;
  int64_t step_ = 0, unlogged_drops_ = 0;
  double unlogged_ms_ = 0;
  StepMetrics latest_;
};

}  // namespace rhea
