// The steps of a run, and the ways in which it ends.
#include "rhea/framework/train/loop.h"

#include <ATen/ATen.h>
#include <c10/util/ScopeExit.h>

#include "rhea/framework/plan/fit_to_memory.h"
#include "rhea/framework/plan/ways_to_fit.h"
#include "rhea/framework/runtime/set_for_now.h"

namespace rhea {

StallGuard::StallGuard(const Options& options, World& world, at::Device device, const Watchdog::Handler& on_stall,
                       const Watchdog::Handler& on_hang)
    : options_(options),
      world_(world),
      heartbeat_(device),
      watchdog_(
          [this, on_stall, on_hang](const std::string& message) {
            constexpr double kSecondsToThrow = 5;
            if (on_stall) return on_stall(message);
            world_.abandon();
            if (on_hang && !watchdog_.is_disarmed_within(kSecondsToThrow)) on_hang(message);
          },
          [this] { return heartbeat_.take(); }) {}

void StallGuard::run(Wait wait, int64_t step, const std::function<void()>& action) {
  const std::optional<Wait> outer = running_;
  const auto running = set_for_now(running_, std::optional(wait));
  renew(wait, step);
  try {
    action();
  } catch (const std::exception&) {
    watchdog_.disarm();
    world_.abandon();
    watchdog_.check();  // A stall explains the failure better than the aborted collective does.
    throw;
  }
  outer ? renew(*outer, step) : watchdog_.disarm();
}

void StallGuard::renew(Wait wait, int64_t step) {
  constexpr double kGrace = 1;  // Lets the rendezvous, which can name the missing rank, speak first.
  if (world_.launch().world_size == 1 || !running_) return;
  auto [limit, key] = std::pair(options_.comm.train_timeout_seconds, "comm.train_timeout_seconds");
  if (wait == Wait::kForStart)
    std::tie(limit, key) = std::pair(options_.comm.init_timeout_seconds, "comm.init_timeout_seconds");
  if (wait == Wait::kForDisk)
    std::tie(limit, key) = std::pair(options_.checkpoint.timeout_seconds, "checkpoint.timeout_seconds");
  watchdog_.arm({limit + kGrace,
                 str("no progress for ", limit, " s (", key, ") after step ", step, ": a rank has died or stalled")},
                /*may_hurry=*/wait == Wait::kForStep);
}

void StallGuard::hurry(double slowest_step_seconds) {
  constexpr double kLeast = 10;
  if (std::isnan(slowest_step_seconds)) return;
  watchdog_.hurry({std::max(kLeast, 3 * slowest_step_seconds),
                   "asked to stop, but another rank has died or stalled, so this step cannot be saved"});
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
  flush();
  std::exception_ptr failure = errors.take();
  bool has_failed = false;
  guarded([&] {
    if (!failure) failure = data_failure(progress.step + 1);
    has_failed = is_true_on_any_rank(failure != nullptr, dims.world, device);
  });
  if (!has_failed) return;
  const auto save_last = [&] {
    checkpoints->wait();  // Only one thread at a time may talk to the other ranks.
    try {
      world->agree([&] {
        if (failure) std::rethrow_exception(failure);
      });
    } catch (const Error& error) {
      if (!failure) failure = std::current_exception();
      const int64_t last_good_step = progress.step - (has_diverged ? skips_in_a_row : 0);
      if (!options.checkpoint.saves() || progress.step == resumed_at ||
          (has_diverged && last_good_step <= checkpoints->saved_step()))
        return;
      logger->warn("step ", progress.step, " is the last, because of this error: ", error.what());
    }
    errors.take();  // An earlier save's failure no longer matters, but this one's does.
    checkpoints->save(progress, {.was_skipped = skips_in_a_row > 0});
    checkpoints->wait();
    if (const std::exception_ptr unsaved = errors.take()) failure = unsaved;
  };
  guarded(save_last, Wait::kForDisk);
  std::rethrow_exception(failure);
}

/// An error need not wait for a vote if there is only one rank, or if all have found it in the same step.
void Trainer::Loop::throw_if_failed_everywhere() {
  if (late_reports || !errors.is_pending()) return;
  if (dims.world.size() == 1 || (has_diverged && progress.step == stop_vote.last_step())) save_and_throw_if_failed();
}

void Trainer::Loop::telling_of_failure(const std::function<void()>& action) {
  try {
    action();
  } catch (const std::exception&) {
    for (const auto& callback : callbacks) callback->on_failure();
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
    throw Error(memory_advice(options, plan, device_info(device)));
  }
}

/// Before anything else, a resumed run does the validation that a stop has cut short.
void Trainer::Loop::catch_up(Trainer& trainer) {
  if (std::exchange(is_caught_up, true) || !owes_validation) return;
  logger->info("Validating step ", progress.step, ", which was stopped before that was done");
  guarded([&] { run_callbacks(trainer, /*is_catching_up=*/true); });
}

void Trainer::Loop::step(Trainer& trainer) {
  const bool was_caught_up = is_caught_up;
  catch_up(trainer);
  if (!was_caught_up && owes_validation) return;  // The run has been stopped again.
  if (progress.step >= options.training.steps)
    logger->warn("step ", progress.step + 1, " is past training.steps, where the learning rate has decayed");
  const std::chrono::duration<double, std::ratio<60>> minutes = std::chrono::steady_clock::now() - started;
  if (minutes.count() >= options.job.time_limit_minutes.value_or(INFINITY) && !stop_vote.is_requested()) {
    logger->info("Stopping, because job.time_limit_minutes has passed");
    stop_vote.request();
  }
  // No vote can have come in time for the first two steps.
  if (progress.step < resumed_at + 2 || progress.step == stop_vote.last_step()) save_and_throw_if_failed();
  if (const int64_t count = micro_batches_at(progress.step + 1); count != train_step->batch_plan().micro_batches)
    change_batch_size(count);
  guarded([&] {
    const DeterministicAlgorithms deterministic(options.debug.deterministic);
    if (!has_writers) add_writers();
    checkpoints->poll();
    queue_step();
    run_callbacks(trainer);

    // Leave this step running on a GPU, unless the capture that follows, or a callback, waits for it anyway.
    const bool leave_running = device.is_cuda() && progress.step > graph_started_at + 1 && readback.size() > 0 &&
                               readback.newest().extra.empty();
    while (readback.size() > (leave_running ? 1 : 0)) deliver_oldest();
  });
  throw_if_failed_everywhere();
  if (options.checkpoint.is_due(progress.step)) save();
}

/// The step is captured anew, and on new communicators if the old graph has used any.
void Trainer::Loop::change_batch_size(int64_t micro_batches) {
  flush();  // The old graph must have ended.
  logger->info("From step ", progress.step + 1, " on, a step has ", samples_at(progress.step + 1), " sequences");
  const auto change = [&] {
    const bool was_captured = graph->is_captured();
    start_graph();
    train_step->set_micro_batches(micro_batches);
    if (!was_captured) return;
    for (const auto& communicator : communicators) communicator->disconnect();
    world->retire_communicators();
  };
  guarded(change, Wait::kForStart);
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
  readback.start_clock();
  StepInputs inputs{};
  inputs.lr_factor = static_cast<float>(factors.lr);
  inputs.decay_factor = static_cast<float>(factors.weight_decay);
  inputs.keep_update = options.metrics.norms.is_due(step) ? 1 : 0;
  inputs.step = static_cast<float>(step % (1 << 24));  // A float holds no larger integer exactly.
  // A vote makes the next step the last, so the data must be known two steps ahead.
  inputs.stop = stop_vote.is_requested() || data_failure(step + 2) ? 1 : 0;
  train_step->set_inputs(loader->load(first_sample, micro_batches_at(step)), inputs, first_sample);
  const SeededGenerator generator = seeded("", step);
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

void Trainer::Loop::run_callbacks(Trainer& trainer, bool is_catching_up) {
  const StepMetrics::Values& late = late_reports.emplace();
  const auto close = c10::make_scope_exit([&] { late_reports.reset(); });
  {
    const auto measuring = set_for_now(is_measuring, true);
    if (!is_catching_up) norm_tracker.after_step(trainer);
    if (validator && options.validation.is_due(progress.step, options.training.steps)) {
      const SeededGenerator generator = seeded("the validation of ", progress.step);
      owes_validation = !validator->validate(trainer);
    } else {
      owes_validation = false;
    }
  }
  for (size_t i = 0; !is_catching_up && i < callbacks.size(); ++i) callbacks[i]->after_step(trainer);
  if (!late.empty()) {
    const StepMetrics& metrics = meter.log(late);
    for (const auto& callback : callbacks) callback->on_metrics(metrics);
  }
  if (options.profiling.enable_profiling && !is_catching_up) profiler.after_step(trainer);  // Last: it flushes.
}

void Trainer::Loop::deliver_oldest() {
  const StepMetrics m = readback.pop();
  stall_guard.check();
  stop_vote.count(m);
  meter.count(m);
  skips_in_a_row = m.consecutive_skips;
  const bool is_hopeless = skips_in_a_row >= options.grad_scaler.max_consecutive_skips;
  const bool is_last = m.step == std::min(options.training.steps, stop_vote.last_step());
  if (m.step == 1 || m.step % options.metrics.log_freq == 0 || is_last || !m.extra.empty() || is_hopeless ||
      errors.is_pending()) {
    const StepMetrics logged = meter.log();
    for (const auto& callback : callbacks) callback->on_metrics(logged);
  }
  if (!is_hopeless) return;
  has_diverged = true;
  stop_vote.stop_for(m);
  errors.catch_from([&] { throw divergence(m.step, skips_in_a_row); });
}

Error Trainer::Loop::divergence(int64_t step, int64_t skips) const {
  return Error(
      "the loss or gradient was not finite in ", skips, skips == 1 ? " step" : " steps in a row", ", up to step ", step,
      skips < options.grad_scaler.max_consecutive_skips ? ", the last" : " (grad_scaler.max_consecutive_skips)",
      ". The weights were then still those of step ", step - skips,
      ". Start from earlier ones (checkpoint.load_step), with a lower optimizer.lr or a longer warm-up",
      dtype == at::kHalf ? ", or bfloat16." : ".");
}

void Trainer::Loop::flush() {
  guarded([&] {
    while (readback.size() > 0) deliver_oldest();
  });
}

void Trainer::Loop::save() {
  flush();
  if (!has_writers && !is_complete()) guarded([&] { add_writers(); });
  const Checkpoints::Occasion occasion{skips_in_a_row > 0, is_complete() && progress.step == options.training.steps};
  guarded([&] { checkpoints->save(progress, occasion); }, Wait::kForDisk);
}

void Trainer::Loop::finish(Trainer& trainer) {
  catch_up(trainer);
  flush();
  if (has_diverged) save_and_throw_if_failed();
  save();
  guarded([&] { checkpoints->wait(); }, Wait::kForDisk);
  save_and_throw_if_failed();

  // A loss scale is meant to overflow now and then, so with one, a single skipped step says nothing.
  const auto skips = train_step->scaler().consecutive_skips().item<int64_t>();
  const int64_t usual = train_step->scaler().is_enabled() ? 1 : 0;
  if (progress.step >= options.training.steps && skips > usual) throw divergence(progress.step, skips);
  if (!is_complete()) return;
  if (options.checkpoint.last_save_in_hf) guarded([&] { checkpoints->export_step(progress.step); }, Wait::kForDisk);
  const auto mark = [&] {
    if (!fs::exists(finished_mark)) write_durably(finished_mark, "");
  };
  guarded([&] { world->on_rank_0(mark); }, Wait::kForDisk);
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

void Trainer::Loop::require_free_name(const std::string& key) const {
  if (logged_names.contains(key) || (options.metrics.norms.log_norm_freq > 0 && NormTracker::may_log(key)))
    throw InputError("this run logs ", key, " itself, so give your metric another name");
}

}  // namespace rhea
