#include "rhea/framework/train/trainer.h"

#include <ATen/ATen.h>

#include "rhea/framework/runtime/torch_settings.h"
#include "rhea/framework/train/callbacks/progress_log.h"
#include "rhea/framework/train/callbacks/run_folder.h"
#include "rhea/framework/train/callbacks/tensorboard.h"
#include "rhea/kernels/random/counter.h"

namespace rhea {
namespace {

constexpr double kGib = 1 << 30;

std::shared_ptr<Logger> default_logger(int rank) { return rank == 0 ? console_logger() : std::make_shared<Logger>(); }

}  // namespace

Trainer::Trainer(const Config& config, TrainerParts parts)
    : options_(config),
      world_(parts.world ? parts.world : std::make_shared<World>()),
      logger_(parts.logger ? parts.logger : default_logger(world_->launch().rank)),
      compiler_(options_.compile.backend(logger_)),
      dims_(options_.parallelism, world_->launch().world_size, world_->launch().rank),
      device_(choose_device(options_.job.device, world_->launch().local_rank)),
      device_info_(device_info(device_)),
      dtype_(options_.training.compute_dtype(device_.is_cuda())),
      plan_(plan_to_run(options_, dims_.world.size(), device_, dtype_)),
      data_(parts.data ? parts.data
                       : open_data(options_.training.data, plan_.batch.length, plan_.vocab_size, options_.debug.seed)),
      watchdog_(parts.on_stall ? parts.on_stall : [this](const std::string& /*message*/) { world_->abandon(); }),
      graph_([this] { train_step_->run(); }, options_.compile.cuda_graph, device_, *logger_),
      readback_(device_) {
  add(std::make_shared<NormTracker>());
  if (options_.validation.enable) {
    add(std::make_shared<Validator>(options_.validation, options_.validation_pass(dims_), samples_per_step(),
                                    plan_.vocab_size, options_.debug.seed));
  }
  connect();
  introduce();
  loader_ = std::make_unique<Loader>(data_, plan_.batch, dims_.batch, plan_.vocab_size, device_);
  guarded([&] { train_step_ = std::make_unique<TrainStep>(options_, dims_, device_, dtype_); });
  checkpoints_ = std::make_unique<Checkpoints>(options_, *train_step_, data_->summary(), *world_, *logger_);
  guarded([&] { progress_ = checkpoints_->restore(); }, Wait::kForDisk);
  latest_.step = resumed_at_ = progress_.step;
  guarded([&] { world_->agree([&] { add_writers(); }); });
  if (const auto bytes = allocated_bytes(device_)) {
    logger_->info("Memory: ", format_bytes(*bytes), " per rank for weights, gradients and optimizer state");
  }
}

Trainer::~Trainer() = default;

void Trainer::train() {
  const auto started = std::chrono::steady_clock::now();
  if (is_done()) logger_->info("No step is left. Raise training.steps, or use another job.dump_folder.");
  while (!is_done()) step();
  finish();
  const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - started;
  if (latest_.consecutive_skips > 0) {
    logger_->warn("the last ", latest_.consecutive_skips,
                  " steps were not finite and were skipped, so the run may have diverged");
  }
  logger_->info(progress_.step < options_.training.steps ? str("Stopped on request after step ", progress_.step, ",")
                                                         : "Finished",
                " in ", format_duration(elapsed.count()), "; the results are in ", options_.job.dump_folder);
}

void Trainer::step() {
  guarded([&] {
    const DeterministicAlgorithms deterministic(options_.debug.deterministic);
    checkpoints_->poll();
    queue_step();
    for (const auto& callback : callbacks_) callback->after_step(*this);

    // Leave this step running on a GPU, unless the capture that follows, or a callback, waits for it anyway.
    const bool leave_running = device_.is_cuda() && progress_.step > resumed_at_ + 1 && readback_.size() > 0 &&
                               readback_.newest().extra.empty();
    while (readback_.size() > (leave_running ? 1 : 0)) deliver_oldest();
  });
  const CheckpointOptions& checkpoint = options_.checkpoint;
  if (checkpoint.enable && progress_.step % checkpoint.interval == 0) save();
}

void Trainer::queue_step() {
  const int64_t step = progress_.step + 1;
  const ScheduleFactors factors = options_.lr_scheduler.at(step, options_.training.steps);
  for (const std::string& name : data_->restarts(progress_.samples, progress_.samples + samples_per_step()))
    logger_->warn("step ", step, " starts to repeat ", name);
  seed_generator(device_, random_bits(random_key(options_.debug.seed, str("rank ", dims_.world.rank())), step));
  readback_.start_clock();
  train_step_->set_inputs(loader_->load(progress_.samples), factors,
                          {step, options_.metrics.norms.is_due(step), stop_requested_});
  graph_.run();
  progress_ = {step, progress_.samples + samples_per_step(),
               progress_.tokens + samples_per_step() * plan_.batch.length};
  readback_.push({.step = step, .lr = options_.optimizer.main().step.lr * factors.lr, .tokens = progress_.tokens},
                 train_step_->results());
}

Tensor Trainer::weight(const std::string& name) const {
  const Parameters parameters = model().parameters();
  const auto found = std::ranges::find(parameters, name, &Parameter::name);
  if (found == parameters.end())
    throw InputError("the model has no parameter ", quote(name), ".", suggestion(name, names_of(parameters)));
  const c10::DeviceGuard guard(device_);
  return (*found)->master.gather();
}

void Trainer::save() {
  if (!options_.checkpoint.enable) throw InputError("saving needs checkpoint.enable");
  flush();
  guarded([&] { checkpoints_->save(progress_); }, Wait::kForDisk);
}

void Trainer::finish() {
  flush();
  if (!options_.checkpoint.enable) return;
  save();
  const bool exports = options_.checkpoint.last_save_in_hf && progress_.step >= options_.training.steps;
  guarded([&] { exports ? checkpoints_->export_step(progress_.step) : checkpoints_->wait(); }, Wait::kForDisk);
}

void Trainer::request_stop() {
  // A launcher also sends its signal when a rank has died, and then allows only 30 s.
  constexpr double kLeast = 10;
  constexpr double kWhileUnknown = 25;
  stop_requested_ = true;
  const double patience = std::isnan(step_seconds_) ? kWhileUnknown : std::max(kLeast, 3 * step_seconds_);
  watchdog_.hurry(patience, "asked to stop, but another rank has died or stalled, so this step cannot be saved");
}

bool Trainer::may_go_on() {
  arm_watchdog(Wait::kForStep);
  const Tensor votes = at::full({1}, stop_requested_ ? 1 : 0, at::TensorOptions(device_).dtype(at::kFloat));
  dims_.world.all_reduce(votes);
  if (votes.item<float>() > 0) stop_after_ = progress_.step;
  return stop_after_ != progress_.step;
}

void Trainer::flush() {
  guarded([&] {
    while (readback_.size() > 0) deliver_oldest();
  });
}

void Trainer::deliver_oldest() {
  StepMetrics m = readback_.pop();
  watchdog_.check();  // Aborted collectives leave nonsense behind.
  // Every rank has read a step's votes by the time that it has queued the next.
  if (m.stop_requested) stop_after_ = std::min(stop_after_, m.step + 1);
  step_seconds_ = m.step_ms / 1000;
  unlogged_ms_ += m.step_ms;
  unlogged_drops_ += m.dropped_choices;
  const bool hopeless = m.consecutive_skips >= options_.grad_scaler.max_consecutive_skips;
  if (m.step == 1 || m.step % options_.metrics.log_freq == 0 ||
      m.step == std::min(options_.training.steps, stop_after_) || !m.extra.empty() || hopeless) {
    m.step_ms = std::exchange(unlogged_ms_, 0) / static_cast<double>(m.step - latest_.step);
    m.tokens_per_s = static_cast<double>(samples_per_step() * plan_.batch.length) / m.step_ms * 1000;
    m.mfu = m.tokens_per_s * plan_.flops_per_token / dims_.world.size() / device_info_.peak_flops.value_or(NAN);
    m.dropped_choices = std::exchange(unlogged_drops_, 0);
    const PeakMemory peak = peak_memory(device_);
    m.peak_gib = peak.allocated_bytes / kGib;
    m.reserved_gib = peak.reserved_bytes / kGib;
    latest_ = m;
    for (const auto& callback : callbacks_) callback->on_metrics(m);
  }
  if (hopeless) {
    throw Error("the loss or gradient was not finite in ", m.consecutive_skips, " steps in a row, up to step ", m.step,
                " (grad_scaler.max_consecutive_skips). Try a lower optimizer.lr or a longer warm-up",
                dtype_ == at::kHalf ? ", or bfloat16." : ".");
  }
}

void Trainer::arm_watchdog(Wait wait) {
  constexpr double kGrace = 1;  // Lets the rendezvous, which can name the missing rank, speak first.
  if (dims_.world.size() == 1) return;
  auto [limit, key] = std::pair(options_.comm.train_timeout_seconds, "comm.train_timeout_seconds");
  if (progress_.step < resumed_at_ + 2)
    std::tie(limit, key) = std::pair(options_.comm.init_timeout_seconds, "comm.init_timeout_seconds");
  if (wait == Wait::kForDisk)
    std::tie(limit, key) = std::pair(options_.checkpoint.timeout_seconds, "checkpoint.timeout_seconds");
  watchdog_.arm(
      limit + kGrace,
      str("no progress for ", limit, " s (", key, ") after step ", latest_.step, ": a rank has died or stalled"),
      /*may_hurry=*/wait == Wait::kForStep);
}

/// Runs work under the watchdog, and gives its failures a meaning.
void Trainer::guarded(const std::function<void()>& action, Wait wait) {
  const c10::DeviceGuard guard(device_);
  const CompileScope compiling(compiler_);
  arm_watchdog(wait);
  try {
    action();
    watchdog_.disarm();
  } catch (const std::exception& error) {
    watchdog_.disarm();
    world_->abandon();
    watchdog_.check();
    if (dynamic_cast<const c10::OutOfMemoryError*>(&error) != nullptr) throw Error(memory_advice(plan_, device_info_));
    throw;
  }
}

void Trainer::connect() {
  guarded([&] {
    world_->join(options_.comm, device_, *logger_);
    world_->require_same("configs", options_.resolved);
    world_->require_same("data", data_->summary());
    world_->agree([&] { lock_folders(); });
    dims_.connect([&](const Mesh& mesh) { return world_->communicator(mesh, device_); });
  });
}

void Trainer::lock_folders() {
  if (dims_.world.rank() != 0) return;
  const fs::path run = options_.job.dump_folder;
  try {
    locks_.push_back(File::lock(run));
    std::error_code missing;
    if (options_.checkpoint.enable && !fs::equivalent(run, options_.checkpoint_folder(), missing))
      locks_.push_back(File::lock(options_.checkpoint_folder()));
  } catch (const InputError& error) {
    throw InputError(error.what(), ". Use another ", locks_.empty() ? "job.dump_folder." : "checkpoint.folder.");
  }
}

void Trainer::add_writers() {
  add(std::make_shared<ProgressLog>(logger_, options_.training.steps));
  if (options_.profiling.enable_profiling) add(std::make_shared<Profiler>());
  if (dims_.world.rank() != 0) return;
  const fs::path events = fs::path(options_.job.dump_folder) / options_.metrics.save_tb_folder;
  add(std::make_shared<RunFolder>(options_.job.dump_folder, options_.resolved, progress_.step, events));
  if (options_.metrics.enable_tensorboard)
    add(std::make_shared<TensorBoardWriter>(events, progress_.step + 1, dims_.world.size(), plan_.flops_per_token));
}

void Trainer::introduce() const {
  const BatchPlan& batch = plan_.batch;
  if (!options_.job.description.empty()) logger_->info(options_.job.description);
  if (options_.job.print_config) logger_->info("Config:\n", options_.resolved);
  logger_->info("Device: ", device_info_.name, ", ", c10::getDtypeNames(dtype_).first, "; ", dims_.to_string());
  logger_->info("Model: ", options_.model.name, ", ", with_commas(plan_.parameters), " parameters");
  for (const std::string& group : plan_.grouping) logger_->info("Optimizer: ", group);
  logger_->info("Data: ", data_->summary(), "; ", samples_per_step(), " sequences of ", batch.length, " in a step",
                batch.micro_batches > 1 ? str(", in ", batch.micro_batches, " passes") : "");
  if (dims_.ep.size() > 1 && !plan_.has_experts)
    logger_->warn("parallelism.expert_parallel_degree has no effect, because this model has no experts");
}

}  // namespace rhea
