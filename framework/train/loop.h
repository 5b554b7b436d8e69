// The state of a running job, behind Trainer. It is private to this folder.
#pragma once

#include "rhea/framework/metrics/meter.h"
#include "rhea/framework/metrics/readback.h"
#include "rhea/framework/plan/fit_to_memory.h"
#include "rhea/framework/runtime/heartbeat.h"
#include "rhea/framework/runtime/torch_settings.h"
#include "rhea/framework/train/callbacks/norm_tracker.h"
#include "rhea/framework/train/callbacks/profiler.h"
#include "rhea/framework/train/callbacks/validator.h"
#include "rhea/framework/train/checkpoints.h"
#include "rhea/framework/train/trainer.h"
#include "rhea/kernels/common/slow_path.h"
#include "rhea/kernels/random/counter.h"

namespace rhea {

/// Ends a multi-rank job that has stalled, and stops this rank from waiting for the others once it has failed itself.
class StallGuard {
 public:
  /// What the job waits for decides how long that may take.
  enum class Wait : uint8_t { kForStart, kForStep, kForDisk };

  /// The handlers are those of TrainerParts.
  StallGuard(const Options& options, World& world, at::Device device, const Watchdog::Handler& on_stall,
             const Watchdog::Handler& on_hang);

  /// Runs `action` under the time limit. `step` is the last one that is known to have finished. Calls may nest.
  void run(Wait wait, int64_t step, const std::function<void()>& action);

  /// Inside run(): starts the time limit again.
  void renew(Wait wait, int64_t step);

  /// The same for the moment when the device gets to this point of its work. So the limit is for one pass, however many
  /// a step has.
  void renew_on_device() const { heartbeat_.queue(); }

  /// Throws if the time has run out. Collectives were then aborted, and have left nonsense behind.
  void check() { watchdog_.check(); }

  /// After a request to stop, which a launcher also sends when a rank has died: waits only a few times as long as the
  /// slowest step so far. The first steps, whose length nobody knows, keep their limit. Any thread may call it.
  void hurry(double slowest_step_seconds);

 private:
  const Options& options_;
  World& world_;
  std::optional<Wait> running_;
  Heartbeat heartbeat_;
  Watchdog watchdog_;
};

/// The members are built in this order, and destroyed in the reverse.
struct Trainer::Loop {
  using Wait = StallGuard::Wait;

  // In loop_start.cpp: from a config to a run that can take its next step.
  Loop(const Config& config, TrainerParts parts);
  void start();
  void recall_last_step();
  void add_writers();
  void add(std::shared_ptr<Callback> callback, bool is_of_config);

  // In loop.cpp: the steps, and the ways in which a run ends.
  void catch_up(Trainer& trainer);
  void step(Trainer& trainer);
  void change_batch_size(int64_t micro_batches);
  void start_graph();
  void queue_step();
  void run_callbacks(Trainer& trainer, bool is_catching_up = false);
  void deliver_oldest();
  void flush();
  void save();
  void finish(Trainer& trainer);
  std::exception_ptr data_failure(int64_t step);
  void save_and_throw_if_failed();
  void throw_if_failed_everywhere();
  void telling_of_failure(const std::function<void()>& action);
  void require_free_name(const std::string& key) const;
  Tensor evaluating(Trainer& trainer, const std::function<Tensor(const ForwardPasses&)>& pass);
  Error divergence(int64_t step, int64_t skips) const;
  void guarded(const std::function<void()>& action) { guarded(action, next_step()); }
  void guarded(const std::function<void()>& action, Wait wait);

  /// The first two steps warm up and capture the graph, and so take long.
  Wait next_step() const { return progress.step < graph_started_at + 2 ? Wait::kForStart : Wait::kForStep; }

  /// LibTorch's generator for this step of one part of the run. TP and context ranks draw the same numbers.
  SeededGenerator seeded(std::string_view part, int64_t step) const {
    return {device, random_bits(random_key(options.debug.seed,
                                           str(part, "rank ", dims.batch.rank() + dims.batch.size() * dims.pp.rank())),
                                step)};
  }

  bool is_complete() const { return progress.step >= options.training.steps && !owes_validation; }
  int64_t micro_batches_at(int64_t step) const { return options.batch_plan_at(step, dims).micro_batches; }
  int64_t samples_at(int64_t step) const { return options.samples_at(step, dims); }

  std::chrono::steady_clock::time_point started = std::chrono::steady_clock::now();
  std::shared_ptr<World> world;  // It must outlive the graph.
  Options options;
  fs::path finished_mark = fs::absolute(options.job.dump_folder) / "finished";  // For job scripts.
  std::shared_ptr<Logger> logger;
  kernels::SlowPathLog slow_paths{[this](const std::string& message) { logger->warn(message); }};
  std::shared_ptr<CompileBackend> compiler;
  ParallelDims dims;
  at::Device device;
  MemoryLease memory{device};
  at::ScalarType dtype;
  std::vector<MemoryChoice> memory_choices;
  Plan plan;
  std::shared_ptr<DataSource> data;
  std::shared_ptr<Validator> validator;
  RunLocks locks;
  std::vector<std::shared_ptr<LazyCommunicator>> communicators;
  StallGuard stall_guard;
  StopVote stop_vote;
  DeferredError errors{stop_vote};
  std::unique_ptr<TrainStep> train_step;
  std::unique_ptr<Checkpoints> checkpoints;
  std::unique_ptr<Loader> loader;
  std::unique_ptr<StepGraph> graph;
  Readback readback;
  Meter meter;
  NormTracker norm_tracker;
  std::vector<std::shared_ptr<Callback>> callbacks;
  std::set<std::string> logged_names;  // By rhea and the model, so not free for a callback.
  Profiler profiler;
  Progress progress;
  int64_t resumed_at = 0;
  int64_t graph_started_at = 0;  // The same, or the last step that had another batch size.
  bool has_evaluated_weights = false;
  bool has_writers = false;
  bool is_measuring = false;     // While rhea's own callbacks report.
  bool owes_validation = false;  // The last step's was cut short, in this launch or in the one before.
  bool is_caught_up = false;
  int64_t skips_in_a_row = 0;  // Up to the newest step whose metrics have come.
  bool has_diverged = false;
  std::optional<StepMetrics::Values> late_reports;  // While callbacks run: what they report after one has flushed.
};

}  // namespace rhea
