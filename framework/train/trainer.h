#pragma once

#include "rhea/framework/base/watchdog.h"
#include "rhea/framework/job/callback.h"
#include "rhea/framework/optim/optimizer.h"
#include "rhea/framework/plan/plan.h"

namespace rhea {

/// What a program may supply in place of the defaults.
struct TrainerParts {
  std::shared_ptr<Logger> logger;    ///< Default: the console, on rank 0.
  std::shared_ptr<DataSource> data;  ///< Default: what the config names.
  std::shared_ptr<World> world;      ///< Default: as the launcher's variables describe it.

  /// Called on another thread when a multi-rank job stalls. Default: abandon the world, so that step() throws.
  Watchdog::Handler on_stall;

  /// With that default: called on the same thread if the stalled call has still not thrown a few seconds later, as when
  /// the program's own data source hangs. Only ending the process helps then.
  Watchdog::Handler on_hang;
};

class Trainer {
 public:
  /// Checks the config, the mesh and the data before it meets other ranks or allocates the model. Then it
  /// resumes from a checkpoint, if there is one.
  explicit Trainer(const Config& config, TrainerParts parts = {});
  ~Trainer();
  Trainer(const Trainer&) = delete;
  Trainer& operator=(const Trainer&) = delete;

  /// If a callback throws, the run stops and saves before the error reaches the caller.
  void add(std::shared_ptr<Callback> callback);

  /// step() until is_done(), and then finish().
  void train();

  /// Whether all steps are taken, or the ranks have agreed to stop.
  bool is_done() const;

  /// Queues one step, and delivers the metrics of the one before.
  void step();

  /// Waits for the queued step, and delivers its metrics.
  void flush();

  /// Saves a checkpoint of this step. Every rank must call it.
  void save();

  /// Flushes, and does the saving and exporting that the options ask for at the end. All is on the disk afterwards.
  /// Throws if the run has ended on steps that were not finite.
  void finish();

  /// Makes all ranks stop at one step, at most two later than the running one. Any thread of any rank may call it.
  void request_stop();

  /// The part of that which is safe in a signal handler. It does not shorten the wait for a rank that has died.
  void request_stop_from_handler();

  /// Runs work whose failure leaves the model sound, such as reading or writing a file. If it throws, all ranks stop as
  /// after request_stop() and save, and then step() or finish() throws that error on each of them.
  void defer_errors(const std::function<void()>& action);

  /// For a long callback to call now and then, on every rank. It shows that the job has not stalled, and returns false
  /// if the job is to stop.
  bool may_go_on();

  /// For tokens and labels [batch, length] on the device: this rank's part of the summed loss. It changes nothing,
  /// and uses Optimizer::evaluated() weights. Every rank must call it.
  Tensor evaluate(const Tensor& tokens, const Tensor& labels);

  /// The same for each token: this rank's part of Batch::token_scores, and zeros elsewhere. Each row is one document.
  Tensor score(const Tensor& tokens, const Tensor& labels);

  /// Puts those weights in place once, for many calls of evaluate(). `work` must not step, save or read weights.
  void with_evaluated_weights(const std::function<void()>& work);

  /// From Callback::after_step: adds a value to this step's metrics, and makes it a logged step. If a callback has
  /// flushed them already, they are delivered once more. Throws InputError for a key that the run logs itself.
  void report(std::string key, double value);

  /// Throws InputError if the model has none of that name.
  const Parameter& parameter(const std::string& name) const;

  /// A copy of a parameter's whole fp32 value. Every rank must call it.
  Tensor weight(const std::string& name) const;

  int64_t steps_taken() const;
  const StepMetrics& metrics() const;  ///< Of the latest logged step, which may be from before a resume.
  const Options& options() const;
  const ParallelDims& dims() const;
  bool is_captured() const;

  /// All of the model and its optimizer, also in a pipeline. There a parameter of another rank has an empty shard.
  Model& model() const;
  Optimizer& optimizer() const;
  GradScaler& scaler() const;

 private:
  struct Loop;

  std::unique_ptr<Loop> loop_;
};

}  // namespace rhea
