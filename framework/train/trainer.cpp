#include "rhea/framework/train/trainer.h"

#include <ATen/ATen.h>
#include <c10/util/ScopeExit.h>

#include "rhea/framework/base/python_hooks.h"
#include "rhea/framework/distributed/delayed.h"
#include "rhea/framework/metrics/meter.h"
#include "rhea/framework/metrics/readback.h"
#include "rhea/framework/optim/evaluated_weights.h"
#include "rhea/framework/runtime/set_for_now.h"
#include "rhea/framework/runtime/step_graph.h"
#include "rhea/framework/runtime/torch_settings.h"
#include "rhea/framework/train/callbacks/progress_log.h"
#include "rhea/framework/train/callbacks/run_folder.h"
#include "rhea/framework/train/callbacks/tensorboard.h"
#include "rhea/framework/train/checkpoints.h"
#include "rhea/framework/train/data_checks.h"
#include "rhea/framework/train/evaluation/evaluation.h"
#include "rhea/framework/train/fit_to_memory.h"
#include "rhea/framework/train/folder_locks.h"
#include "rhea/framework/train/introduction.h"
#include "rhea/framework/train/stall_guard.h"
#include "rhea/framework/train/stop_vote.h"
#include "rhea/framework/train/tuning.h"
#include "rhea/kernels/common/slow_path.h"
#include "rhea/kernels/random/counter.h"

namespace rhea {
namespace {

using Wait = StallGuard::Wait;

std::shared_ptr<Logger> default_logger(int rank) { return rank == 0 ? console_logger() : std::make_shared<Logger>(); }

/// A program that brings its own data need not have prepared the config's.
Options ready_options(const Config& config, bool has_own_data) {
  Options options(config);
  if (has_own_data)
    std::erase_if(options.needs, [](const std::string& need) { return need.starts_with("training.dataset"); });
  options.require_ready();
  return options;
}

/// Hands each call of a callback to `guard`, which decides what becomes of an exception.
class GuardedCallback final : public Callback {
 public:
  using Guard = std::function<void(const std::function<void()>&)>;

  GuardedCallback(std::shared_ptr<Callback> callback, Guard guard)
      : callback_(std::move(callback)), guard_(std::move(guard)) {}

  void after_step(Trainer& trainer) override {
    guard_([&] { callback_->after_step(trainer); });
  }
  void on_metrics(const StepMetrics& metrics) override {
    guard_([&] { callback_->on_metrics(metrics); });
  }

 private:
  std::shared_ptr<Callback> callback_;
  Guard guard_;
};

}  // namespace

/// The members are built in this order, and destroyed in the reverse.
struct Trainer::Loop {
  Loop(const Config& config, TrainerParts parts);

  void start(const std::vector<const CorpusSource*>& corpora, std::span<const Task> tasks);
  void add_writers();
  std::exception_ptr data_failure(int64_t step);
  void save_and_throw_if_failed();
  void save_if_it_throws(const std::function<void()>& action);
  void start_graph();
  void queue_step();
  void run_callbacks(Trainer& trainer);
  void deliver_oldest();
  Tensor evaluating(Trainer& trainer, const std::function<Tensor(const ForwardPasses&)>& pass);
  Error divergence(int64_t step, int64_t skips) const;
  void guarded(const std::function<void()>& action) { guarded(action, next_step()); }
  void guarded(const std::function<void()>& action, Wait wait);

  /// The first two steps warm up and capture the graph, and so take long.
  Wait next_step() const { return progress.step < graph_started_at + 2 ? Wait::kForStart : Wait::kForStep; }

  int64_t micro_batches_at(int64_t step) const { return options.batch_plan_at(step, dims).micro_batches; }
  int64_t samples_at(int64_t step) const { return options.samples_at(step, dims); }

  std::chrono::steady_clock::time_point started = std::chrono::steady_clock::now();
  Options options;
  fs::path finished_mark = fs::absolute(options.job.dump_folder) / "finished";  // For job scripts.
  std::shared_ptr<World> world;                                                 // It must outlive the graph.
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
  std::optional<FolderLocks> locks;
  StallGuard stall_guard;
  StopVote stop_vote;
  DeferredError errors{stop_vote};
  std::unique_ptr<TrainStep> train_step;
  std::unique_ptr<Checkpoints> checkpoints;
  std::unique_ptr<Loader> loader;
  std::unique_ptr<StepGraph> graph;
  Readback readback;
  Meter meter;
  std::vector<std::shared_ptr<Callback>> callbacks;
  Profiler profiler;
  Progress progress;
  int64_t resumed_at = 0;
  int64_t graph_started_at = 0;  // The same, or the last step that had another batch size.
  bool has_evaluated_weights = false;
  bool has_writers = false;
  bool was_skipped = false;                         // The newest step whose metrics have come.
  std::optional<StepMetrics::Values> late_reports;  // While callbacks run: what they report after one has flushed.
};

Trainer::Loop::Loop(const Config& config, TrainerParts parts)
    : options(ready_options(config, parts.data != nullptr)),
      world(parts.world ? parts.world : std::make_shared<World>()),
      logger(parts.logger ? parts.logger : default_logger(world->launch().rank)),
      compiler(options.compile.backend(logger)),
      dims(options.parallelism, world->launch().world_size, world->launch().rank),
      device(choose_device(options.job.device, world->launch().local_rank)),
      dtype(options.training.compute_dtype(device.is_cuda())),
      memory_choices(fit_to_memory(options, dims.world.size(), dtype, device_info(device).memory_bytes)),
      plan(plan_to_run(options, dims.world.size(), device, dtype)),
      data(parts.data ? parts.data
                      : open_data(options.training.data, plan.batch.length, plan.vocab_size, options.data_seed())),
      stall_guard(options, *world, parts.on_stall),
      readback(device,
               [this](std::span<const double> results, StepMetrics& m) { train_step->read_results(results, m); }),
      meter(device, plan.flops_per_token / dims.world.size()) {
  start_graph();  // It checks the options.
  callbacks.push_back(std::make_shared<NormTracker>());
  std::vector<const CorpusSource*> corpora = data->corpora();
  options.training.documents.are_marked = data->marks_documents();
  std::span<const Task> tasks;
  if (options.validation.enable) {
    const auto validator =
        std::make_shared<Validator>(options.validation, options.validation_pass(dims), plan.samples_per_step(),
                                    plan.vocab_size, options.data_seed(), options.model.hf_assets_path);
    std::ranges::copy(validator->evaluation().corpora(), std::back_inserter(corpora));
    options.training.documents.are_marked |= validator->evaluation().marks_documents();
    tasks = validator->evaluation().tasks();
    callbacks.push_back(validator);
  }
  start(corpora, tasks);
}

/// Meets the other ranks, builds the model, and resumes.
void Trainer::Loop::start(const std::vector<const CorpusSource*>& corpora, std::span<const Task> tasks) {
  guarded([&] {
    world->join(options.comm, device, *logger);
    world->require_same("configs", options.resolved);
    world->require_same("data", data->summary() + describe_contents(corpora));
    world->on_rank_0([&] {
      check_data(corpora, options, plan.vocab_size, *logger, tasks);
      locks.emplace(options);
    });
    std::string chosen;
    for (const MemoryChoice& choice : memory_choices) chosen += choice.what + '\n';
    if (!chosen.empty() || dims.ep.size() > 1) world->require_same("memory (set training.memory_limit_gib)", chosen);
    dims.connect([&](const Mesh& mesh) {
      return delayed(world->communicator(mesh, device), device, options.debug.collective_delay_ms / 1000);
    });
    recall_product_choices(*world, device);
  });
  introduce_run(*logger, options, plan, device_info(device), dtype, *data);
  for (const MemoryChoice& choice : memory_choices) {
    const bool is_too_much = !choice.fits() && &choice == &memory_choices.back();  // A later choice may have mended it.
    logger->write(is_too_much ? Logger::Level::kWarning : Logger::Level::kInfo, choice.to_string());
  }
  loader = std::make_unique<Loader>(data, plan.batch, dims.batch, plan.vocab_size, device);
  guarded([&] { train_step = std::make_unique<TrainStep>(options, dims, device, dtype); });
  checkpoints = std::make_unique<Checkpoints>(options, *train_step, DataProgress(*data, plan.samples_per_step()),
                                              *world, *logger, errors);
  guarded([&] { progress = checkpoints->restore(); }, Wait::kForDisk);
  resumed_at = graph_started_at = progress.step;
  meter.resume_at(progress.step, progress.tokens);
  if (progress.step < options.training.steps) guarded([&] { add_writers(); });
  if (const auto bytes = allocated_bytes(device))
    logger->info("Memory: ", format_bytes(*bytes), " per rank for weights, gradients and optimizer state");
}

/// They rewrite the run's folder, so a finished job that is started again gets them only if it does take a step.
void Trainer::Loop::add_writers() {
  has_writers = true;
  const auto add = [&](std::shared_ptr<Callback> writer) {
    const auto deferring = [this](const std::function<void()>& call) { errors.catch_from(call); };
    callbacks.push_back(std::make_shared<GuardedCallback>(std::move(writer), deferring));
  };
  add(std::make_shared<ProgressLog>(logger, options.training.steps, data));
  world->on_rank_0([&] {
    std::error_code ignored;  // RunFolder says why the folder cannot be written.
    fs::remove(finished_mark, ignored);
    const fs::path events = fs::path(options.job.dump_folder) / options.metrics.save_tb_folder;
    add(std::make_shared<RunFolder>(options.job.dump_folder, options.resolved, progress.step, events));
    if (options.metrics.enable_tensorboard)
      add(std::make_shared<TensorBoardWriter>(events, progress.step + 1, dims.world.size(), plan.flops_per_token));
    if (const auto& python = python_hooks(); python && options.metrics.enable_wandb)
      add(python->wandb(options.job.dump_folder, options.resolved, progress.step > 0));
  });
}

/// Why this rank cannot read the batch of a step to come, or null.
std::exception_ptr Trainer::Loop::data_failure(int64_t step) {
  if (step > options.training.steps) return nullptr;
  int64_t first_sample = progress.samples;
  for (int64_t next = progress.step + 1; next <= step; ++next)
    first_sample += options.samples_skipped_at(next, dims) + (next < step ? samples_at(next) : 0);
  return loader->failure_of(first_sample, micro_batches_at(step));
}

/// If any rank has a deferred error, or cannot read its next batch, all ranks save and then throw that.
void Trainer::Loop::save_and_throw_if_failed() {
  std::exception_ptr failure = errors.take();
  bool has_failed = false;
  guarded([&] {
    if (!failure) failure = data_failure(progress.step + 1);
    has_failed = is_true_on_any_rank(failure != nullptr, dims.world, device);
  });
  if (!has_failed) return;
  const auto save = [&] {
    checkpoints->wait();  // Only one thread at a time may talk to the other ranks.
    try {
      world->agree([&] {
        if (failure) std::rethrow_exception(failure);
      });
    } catch (const Error& error) {
      if (!failure) failure = std::current_exception();
      if (!options.checkpoint.enable || progress.step == resumed_at) return;
      logger->warn("step ", progress.step, " is the last, because of this error: ", error.what());
    }
    errors.take();  // An earlier save's failure no longer matters, but this one's does.
    checkpoints->save(progress, was_skipped);
    checkpoints->wait();
    if (const std::exception_ptr unsaved = errors.take()) failure = unsaved;
  };
  guarded(save, Wait::kForDisk);
  std::rethrow_exception(failure);
}

/// For an error that ends the run and leaves its state sound. One rank saves and throws at once. Several ranks must
/// first agree on a step, so they defer the error. If the failed action has left out a collective, the others stall
/// before any of them can save.
void Trainer::Loop::save_if_it_throws(const std::function<void()>& action) {
  try {
    action();
  } catch (const std::exception& error) {
    if (!options.checkpoint.enable) throw;
    if (dims.world.size() > 1) {
      if (!stop_vote.is_requested()) logger->warn("the run will save and stop, because of this error: ", error.what());
      errors.catch_from([] { throw; });
      stall_guard.hurry(meter.step_seconds());
      return;
    }
    checkpoints->save(progress, /*was_skipped=*/true);  // The step's metrics may not have come, so remove nothing.
    checkpoints->wait();
    throw;
  }
}

/// Runs work on the trainer's device and compile back end, and under the time limit.
void Trainer::Loop::guarded(const std::function<void()>& action, Wait wait) {
  const c10::DeviceGuard guard(device);
  const CompileScope compiling(compiler);
  const kernels::SlowPathLog::Scope reporting(slow_paths);
  try {
    stall_guard.run(wait, meter.logged().step, action);
  } catch (const c10::OutOfMemoryError&) {
    throw Error(memory_advice(plan, device_info(device)));
  }
}

Trainer::Trainer(const Config& config, TrainerParts parts) : loop_(std::make_unique<Loop>(config, std::move(parts))) {
  for (const auto& entry : options().callbacks) add(entry.second);
}

Trainer::~Trainer() = default;

void Trainer::train() {
  const auto started = std::chrono::steady_clock::now();
  Logger& logger = *loop_->logger;
  if (is_done()) logger.info("No step is left. Raise training.steps, or use another job.dump_folder.");
  while (!is_done()) step();
  finish();
  const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - started;
  if (const int64_t skips = metrics().consecutive_skips; skips > 0)
    logger.warn("the last ", skips, " steps were not finite and were skipped, so the run may have diverged");
  logger.info(
      steps_taken() < options().training.steps ? str("Stopped on request after step ", steps_taken(), ",") : "Finished",
      " in ", format_duration(elapsed.count()), "; the results are in ", options().job.dump_folder);
}

void Trainer::step() {
  Loop& loop = *loop_;
  const std::chrono::duration<double, std::ratio<60>> minutes = std::chrono::steady_clock::now() - loop.started;
  if (minutes.count() >= options().job.time_limit_minutes.value_or(INFINITY) && !loop.stop_vote.is_requested()) {
    loop.logger->info("Stopping, because job.time_limit_minutes has passed");
    loop.stop_vote.request();
  }
  // No vote can have come in time for the first two steps.
  if (steps_taken() < loop.resumed_at + 2 || steps_taken() == loop.stop_vote.last_step()) {
    flush();
    loop.save_and_throw_if_failed();
  }
  if (const int64_t count = loop.micro_batches_at(steps_taken() + 1);
      count != loop.train_step->batch_plan().micro_batches) {
    flush();  // The old graph must have ended.
    loop.logger->info("From step ", steps_taken() + 1, " on, a step has ", loop.samples_at(steps_taken() + 1),
                      " sequences");
    loop.guarded([&] {
      loop.start_graph();
      loop.train_step->set_micro_batches(count);
    });
  }
  loop.guarded([&] {
    const DeterministicAlgorithms deterministic(options().debug.deterministic);
    if (!loop.has_writers) loop.add_writers();
    loop.checkpoints->poll();
    loop.queue_step();
    loop.run_callbacks(*this);

    // Leave this step running on a GPU, unless the capture that follows, or a callback, waits for it anyway.
    const bool leave_running = loop.device.is_cuda() && steps_taken() > loop.graph_started_at + 1 &&
                               loop.readback.size() > 0 && loop.readback.newest().extra.empty();
    while (loop.readback.size() > (leave_running ? 1 : 0)) loop.deliver_oldest();
  });
  if (options().checkpoint.enable && options().checkpoint.is_due(steps_taken())) save();
}

void Trainer::Loop::start_graph() {
  graph = std::make_unique<StepGraph>([this] { train_step->run(); }, options.compile.cuda_graph, device, *logger);
  graph_started_at = progress.step;
}

void Trainer::Loop::queue_step() {
  const int64_t step = progress.step + 1;
  const int64_t samples = samples_at(step);
  const ScheduleFactors factors = options.lr_scheduler.at(step, options.training.steps);
  const int64_t first_sample = progress.samples + options.samples_skipped_at(step, dims);
  if (first_sample > progress.samples)
    logger->info("Step ", step, " passes over ", with_commas(first_sample - progress.samples),
                 " sequences (training.skip_data)");
  for (const std::string& name : data->restarts(progress.samples, first_sample + samples))
    logger->warn("step ", step, " starts to repeat ", name);
  seed_generator(device, random_bits(random_key(options.debug.seed, str("rank ", dims.world.rank())), step));
  readback.start_clock();
  StepInputs inputs{};
  inputs.lr_factor = static_cast<float>(factors.lr);
  inputs.decay_factor = static_cast<float>(factors.weight_decay);
  inputs.keep_update = options.metrics.norms.is_due(step) ? 1 : 0;
  inputs.step = static_cast<float>(step % (1 << 24));  // A float holds no larger integer exactly.
  // A vote makes the next step the last, so the data must be known two steps ahead.
  inputs.stop = stop_vote.is_requested() || data_failure(step + 2) ? 1 : 0;
  train_step->set_inputs(loader->load(first_sample, micro_batches_at(step)), inputs);
  train_step->optimizer().before_step(step);
  graph->run();
  train_step->optimizer().after_step();
  if (progress.step == graph_started_at) {
    checkpoints->wait();  // Only one thread at a time may talk to the other ranks.
    tune_after_first_step(*train_step, options, *world, *logger);
  }
  progress = {step, first_sample + samples, progress.tokens + samples * plan.batch.length};
  readback.push({.step = step,
                 .lr = options.optimizer.main().step.lr * factors.lr,
                 .tokens = progress.tokens,
                 .samples = progress.samples},
                train_step->results());
}

void Trainer::Loop::run_callbacks(Trainer& trainer) {
  const StepMetrics::Values& late = late_reports.emplace();
  const auto close = c10::make_scope_exit([&] { late_reports.reset(); });
  for (const auto& callback : callbacks) callback->after_step(trainer);
  if (!late.empty()) {
    const StepMetrics& metrics = meter.log(late);
    for (const auto& callback : callbacks) callback->on_metrics(metrics);
  }
  if (options.profiling.enable_profiling) profiler.after_step(trainer);  // Last, because it flushes.
}

void Trainer::Loop::deliver_oldest() {
  const StepMetrics m = readback.pop();
  stall_guard.check();
  stop_vote.count(m);
  meter.count(m);
  was_skipped = m.consecutive_skips > 0;
  const bool hopeless = m.consecutive_skips >= options.grad_scaler.max_consecutive_skips;
  const bool is_last = m.step == std::min(options.training.steps, stop_vote.last_step());
  if (m.step == 1 || m.step % options.metrics.log_freq == 0 || is_last || !m.extra.empty() || hopeless) {
    const StepMetrics logged = meter.log();
    for (const auto& callback : callbacks) callback->on_metrics(logged);
  }
  if (!hopeless) return;
  const auto give_up = [&] { throw divergence(m.step, m.consecutive_skips); };
  if (m.step - m.consecutive_skips <= checkpoints->saved_step()) give_up();  // No good step is unsaved.
  save_if_it_throws(give_up);
}

Error Trainer::Loop::divergence(int64_t step, int64_t skips) const {
  return Error("the loss or gradient was not finite in ", skips, " steps in a row, up to step ", step,
               " (grad_scaler.max_consecutive_skips). The weights were then still those of step ", step - skips,
               ". Start from earlier ones (checkpoint.load_step), with a lower optimizer.lr or a longer warm-up",
               dtype == at::kHalf ? ", or bfloat16." : ".");
}

void Trainer::flush() {
  loop_->guarded([&] {
    while (loop_->readback.size() > 0) loop_->deliver_oldest();
  });
}

void Trainer::save() {
  if (!options().checkpoint.enable) throw InputError("saving needs checkpoint.enable");
  flush();
  loop_->guarded([&] { loop_->checkpoints->save(loop_->progress, loop_->was_skipped); }, Wait::kForDisk);
}

void Trainer::finish() {
  flush();
  if (steps_taken() == loop_->resumed_at) {  // A run that has diverged in its last steps is not finished.
    const auto skips = scaler().consecutive_skips().item<int64_t>();
    if (skips >= options().grad_scaler.max_consecutive_skips) throw loop_->divergence(steps_taken(), skips);
  }
  if (options().checkpoint.enable) save();
  loop_->guarded([&] { loop_->checkpoints->wait(); }, Wait::kForDisk);
  loop_->save_and_throw_if_failed();
  if (options().checkpoint.enable && options().checkpoint.last_save_in_hf && steps_taken() >= options().training.steps)
    loop_->guarded([&] { loop_->checkpoints->export_step(steps_taken()); }, Wait::kForDisk);
  const auto mark = [&] {
    if (!fs::exists(loop_->finished_mark)) write_durably(loop_->finished_mark, "");
  };
  if (steps_taken() >= options().training.steps) loop_->guarded([&] { loop_->world->on_rank_0(mark); }, Wait::kForDisk);
}

void Trainer::defer_errors(const std::function<void()>& action) { loop_->errors.catch_from(action); }

void Trainer::request_stop() {
  loop_->stop_vote.request();
  loop_->stall_guard.hurry(loop_->meter.step_seconds());
}

bool Trainer::may_go_on() {
  loop_->stall_guard.renew(loop_->next_step(), metrics().step);
  loop_->stop_vote.hold_now(dims().world, loop_->device, steps_taken());
  return loop_->stop_vote.last_step() != steps_taken();
}

Tensor Trainer::Loop::evaluating(Trainer& trainer, const std::function<Tensor(const ForwardPasses&)>& pass) {
  const c10::DeviceGuard guard(device);
  const CompileScope compiling(compiler);
  const kernels::SlowPathLog::Scope reporting(slow_paths);
  const DeterministicAlgorithms deterministic(options.debug.deterministic);
  Tensor result;
  trainer.with_evaluated_weights([&] { result = pass(train_step->forward_passes()); });
  return result;
}

Tensor Trainer::evaluate(const Tensor& tokens, const Tensor& labels) {
  return loop_->evaluating(*this, [&](const ForwardPasses& passes) { return passes.loss(tokens, labels); });
}

Tensor Trainer::score(const Tensor& tokens, const Tensor& labels) {
  return loop_->evaluating(*this, [&](const ForwardPasses& passes) { return passes.scores(tokens, labels); });
}

void Trainer::with_evaluated_weights(const std::function<void()>& work) {
  if (loop_->has_evaluated_weights) return work();
  const c10::DeviceGuard guard(loop_->device);
  const EvaluatedWeights evaluated(optimizer());
  const auto in_place = set_for_now(loop_->has_evaluated_weights, true);
  work();
}

void Trainer::report(std::string key, double value) {
  const bool is_late = loop_->late_reports && loop_->readback.size() == 0;
  (is_late ? *loop_->late_reports : loop_->readback.newest().extra).emplace_back(std::move(key), value);
}

const Parameter& Trainer::parameter(const std::string& name) const {
  const Parameters parameters = model().parameters();
  const auto found = std::ranges::find(parameters, name, &Parameter::name);
  if (found == parameters.end())
    throw InputError("the model has no parameter ", quote(name), ".", suggestion(name, names_of(parameters)));
  return **found;
}

Tensor Trainer::weight(const std::string& name) const {
  const c10::DeviceGuard guard(loop_->device);
  return parameter(name).master.gather();
}

void Trainer::add(std::shared_ptr<Callback> callback) {
  const auto saving = [this](const std::function<void()>& call) { loop_->save_if_it_throws(call); };
  loop_->callbacks.push_back(std::make_shared<GuardedCallback>(std::move(callback), saving));
}

bool Trainer::is_done() const {
  return steps_taken() >= std::min(options().training.steps, loop_->stop_vote.last_step());
}
int64_t Trainer::steps_taken() const { return loop_->progress.step; }
const StepMetrics& Trainer::metrics() const { return loop_->meter.logged(); }
const Options& Trainer::options() const { return loop_->options; }
const ParallelDims& Trainer::dims() const { return loop_->dims; }
bool Trainer::is_captured() const { return loop_->graph->is_captured(); }
Model& Trainer::model() const { return loop_->train_step->model(); }
Optimizer& Trainer::optimizer() const { return loop_->train_step->optimizer(); }
GradScaler& Trainer::scaler() const { return loop_->train_step->scaler(); }

}  // namespace rhea
