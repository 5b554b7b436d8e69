#pragma once

#include "rhea/framework/base/watchdog.h"
#include "rhea/framework/metrics/readback.h"
#include "rhea/framework/runtime/step_graph.h"
#include "rhea/framework/train/callback.h"
#include "rhea/framework/train/checkpoints.h"
#include "rhea/framework/train/plan.h"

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
  /// Checks the config, the mesh and the data before it meets other ranks or allocates the model. Then it
  /// resumes from a checkpoint, if there is one.
  explicit Trainer(const Config& config, TrainerParts parts = {});
  ~Trainer();
  Trainer(const Trainer&) = delete;
  Trainer& operator=(const Trainer&) = delete;

  void add(std::shared_ptr<Callback> callback) { callbacks_.push_back(std::move(callback)); }

  /// step() until is_done(), and then finish().
  void train();

  /// Whether all steps are taken, or the ranks have agreed to stop.
  bool is_done() const { return progress_.step >= std::min(options_.training.steps, stop_after_); }

  /// Queues one step, and delivers the metrics of the one before.
  void step();

  /// Waits for the queued step, and delivers its metrics.
  void flush();

  /// Saves a checkpoint of this step. Every rank must call it.
  void save();

  /// Flushes, and does the saving and exporting that the options ask for at the end. All is on the disk afterwards.
  void finish();

  /// Makes all ranks stop at one step, at most two later than the running one. Any thread of any rank may call it.
  void request_stop();

  /// For a long callback to call now and then, on every rank. It shows that the job has not stalled, and returns false
  /// if the job is to stop.
  bool may_go_on();

  /// For tokens and labels [batch, length] on the device: this rank's part of the summed loss. It changes nothing.
  Tensor evaluate(const Tensor& tokens, const Tensor& labels) { return train_step_->evaluate(tokens, labels); }

  /// From Callback::after_step: adds a value to this step's metrics, and makes it a logged step.
  void report(std::string key, double value) { readback_.newest().extra.emplace_back(std::move(key), value); }

  /// A copy of a parameter's whole fp32 value. Every rank must call it.
  Tensor weight(const std::string& name) const;

  int64_t steps_taken() const { return progress_.step; }
  const StepMetrics& metrics() const { return latest_; }  ///< Of the latest logged step.
  const Options& options() const { return options_; }
  const ParallelDims& dims() const { return dims_; }
  bool is_captured() const { return graph_.is_captured(); }
  Model& model() const { return train_step_->model(); }
  Optimizer& optimizer() const { return train_step_->optimizer(); }
  GradScaler& scaler() const { return train_step_->scaler(); }

 private:
  enum class Wait : uint8_t { kForStep, kForDisk };

  void connect();
  void lock_folders();
  void add_writers();
  void introduce() const;
  void queue_step();
  void deliver_oldest();
  void arm_watchdog(Wait wait);
  void guarded(const std::function<void()>& action, Wait wait = Wait::kForStep);
  int64_t samples_per_step() const { return plan_.batch.samples_per_rank() * dims_.batch.size(); }

  Options options_;
  std::shared_ptr<World> world_;  // Before the graph, which must be destroyed first.
  std::shared_ptr<Logger> logger_;
  std::shared_ptr<CompileBackend> compiler_;
  ParallelDims dims_;
  at::Device device_;
  MemoryLease memory_{device_};
  DeviceInfo device_info_;
  at::ScalarType dtype_;
  Plan plan_;
  std::shared_ptr<DataSource> data_;
  std::vector<File> locks_;
  Watchdog watchdog_;
  std::unique_ptr<TrainStep> train_step_;
  std::unique_ptr<Checkpoints> checkpoints_;
  std::unique_ptr<Loader> loader_;
  StepGraph graph_;
  Readback readback_;
  std::vector<std::shared_ptr<Callback>> callbacks_;
  Progress progress_;
  int64_t resumed_at_ = 0, stop_after_ = INT64_MAX, unlogged_drops_ = 0;
  std::atomic<bool> stop_requested_ = false;
  std::atomic<double> step_seconds_ = NAN;
  double unlogged_ms_ = 0;
  StepMetrics latest_;
};

}  // namespace rhea
