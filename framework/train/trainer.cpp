#include "rhea/framework/train/trainer.h"

#include <ATen/ATen.h>

#include "rhea/framework/metrics/writers.h"

namespace rhea {
namespace {

constexpr double kGib = 1 << 30;

/// LibTorch's setting is global, so a trainer holds it only while it queues a step.
class DeterministicAlgorithms {
 public:
  explicit DeterministicAlgorithms(bool wanted) : changed_(wanted && !at::globalContext().deterministicAlgorithms()) {
    if (changed_) set(true, false);
  }
  ~DeterministicAlgorithms() {
    if (changed_) set(false, filled_);
  }
  DeterministicAlgorithms(const DeterministicAlgorithms&) = delete;
  DeterministicAlgorithms& operator=(const DeterministicAlgorithms&) = delete;

 private:
  static void set(bool deterministic, bool fill_new_memory) {
    at::globalContext().setDeterministicAlgorithms(deterministic, /*warn_only=*/false);
    at::globalContext().setDeterministicFillUninitializedMemory(fill_new_memory);
  }

  bool changed_;
  bool filled_ = at::globalContext().deterministicFillUninitializedMemory();
};

std::string memory_advice(const Plan& plan, const DeviceInfo& device) {
  const bool state_is_too_large = plan.persistent_bytes() > 0.9 * device.memory_bytes;
  return str("out of memory on ", device.name, " (", format_bytes(device.memory_bytes),
             " in all). Weights, gradients and optimizer state take ", format_bytes(plan.persistent_bytes()),
             " per rank. ",
             state_is_too_large
                 ? "Shard them over more ranks (NGPU), or reduce the model."
                 : "Reduce training.local_batch_size (training.global_batch_size keeps the batch, by accumulating) or "
                   "training.seq_len, set activation_checkpoint.mode=full, or use more ranks.",
             plan.has_experts && plan.dims.ep.size() > 1 ? " parallelism.expert_dispatch=exact also saves memory." : "",
             " `rhea plan` predicts the memory needed.");
}

double foreseen_peak_bytes(const Options& options, const Plan& plan, at::ScalarType dtype) {
  try {
    return make_plan(options, plan.dims.world.size(), dtype).peak_bytes;
  } catch (const c10::Error&) {
    return plan.persistent_bytes();  // The model uses an op that meta tensors lack.
  }
}

std::shared_ptr<Logger> default_logger(int rank) { return rank == 0 ? console_logger() : std::make_shared<Logger>(); }

}  // namespace

Trainer::Trainer(const Config& config, TrainerParts parts)
    : options_(config),
      world_(parts.world ? parts.world : std::make_shared<World>()),
      logger_(parts.logger ? parts.logger : default_logger(world_->launch().rank)),
      dims_(options_.parallelism, world_->launch().world_size, world_->launch().rank),
      device_(choose_device(options_.job.device, world_->launch().local_rank)),
      device_info_(device_info(device_)),
      dtype_(options_.training.compute_dtype(device_.is_cuda())),
      plan_(make_plan(options_, dims_.world.size(), dtype_, /*with_passes=*/false)),
      data_(parts.data ? parts.data
                       : open_data(options_.training.data, plan_.batch.length, plan_.vocab_size, options_.debug.seed)),
      watchdog_(parts.on_stall ? parts.on_stall : [this](const std::string& /*message*/) { world_->abandon(); }),
      graph_([this] { train_step_->run(); }, options_.compile.cuda_graph, device_, *logger_),
      readback_(device_) {
  // Linux would grant the host memory, and then kill the process without a word.
  const double needed = device_.is_cpu() ? foreseen_peak_bytes(options_, plan_, dtype_) : plan_.persistent_bytes();
  if (needed > device_info_.memory_bytes) throw Error(memory_advice(plan_, device_info_));
  connect();
  add(std::make_shared<ProgressLog>(logger_, options_.training.steps));
  if (dims_.world.rank() == 0) add(std::make_shared<RunFolder>(options_.job.dump_folder, options_.resolved));
  add(std::make_shared<NormTracker>());
  if (options_.profiling.enable_profiling) add(std::make_shared<Profiler>());
  introduce();
  loader_ = std::make_unique<Loader>(data_, plan_.batch, dims_.batch, plan_.vocab_size, device_);
  guarded([&] { train_step_ = std::make_unique<TrainStep>(options_, dims_, device_, dtype_); });
  if (const auto bytes = allocated_bytes(device_)) {
    logger_->info("Memory: ", format_bytes(*bytes), " per rank for weights, gradients and optimizer state");
  }
}

Trainer::~Trainer() = default;

void Trainer::train() {
  const auto started = std::chrono::steady_clock::now();
  while (step_ < options_.training.steps) step();
  flush();
  const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - started;
  if (latest_.consecutive_skips > 0) {
    logger_->warn("the last ", latest_.consecutive_skips,
                  " steps were not finite and were skipped, so the run may have diverged");
  }
  logger_->info("Finished in ", format_duration(elapsed.count()), "; the results are in ", options_.job.dump_folder);
}

void Trainer::step() {
  guarded([&] {
    const DeterministicAlgorithms deterministic(options_.debug.deterministic);
    const ScheduleFactors factors = options_.lr_scheduler.at(step_ + 1, options_.training.steps);
    announce_epoch();
    readback_.start_clock();
    train_step_->set_inputs(loader_->load(step_ * samples_per_step()), factors,
                            options_.metrics.norms.is_due(step_ + 1));
    graph_.run();
    ++step_;
    readback_.push({.step = step_,
                    .lr = options_.optimizer.main().step.lr * factors.lr,
                    .tokens = step_ * samples_per_step() * plan_.batch.length},
                   train_step_->results());
    for (const auto& callback : callbacks_) callback->after_step(*this);

    // Leave this step running on a GPU, unless it is the first: the capture that follows waits for it anyway.
    const size_t left_running = device_.is_cuda() && step_ > 1 ? 1 : 0;
    while (readback_.size() > left_running) deliver_oldest();
  });
}

void Trainer::flush() {
  guarded([&] {
    while (readback_.size() > 0) deliver_oldest();
  });
}

void Trainer::deliver_oldest() {
  StepMetrics m = readback_.pop();
  watchdog_.check();  // Aborted collectives leave nonsense behind.
  unlogged_ms_ += m.step_ms;
  unlogged_drops_ += m.dropped_choices;
  const bool hopeless = m.consecutive_skips >= options_.grad_scaler.max_consecutive_skips;
  if (m.step == 1 || m.step % options_.metrics.log_freq == 0 || m.step == options_.training.steps || !m.extra.empty() ||
      hopeless) {
    m.step_ms = std::exchange(unlogged_ms_, 0) / static_cast<double>(m.step - latest_.step);
    m.tokens_per_s = static_cast<double>(samples_per_step() * plan_.batch.length) / m.step_ms * 1000;
    m.mfu = m.tokens_per_s * plan_.flops_per_token / dims_.world.size() / device_info_.peak_flops.value_or(NAN);
    m.dropped_choices = std::exchange(unlogged_drops_, 0);
    m.peak_gib = peak_memory_bytes(device_) / kGib;
    latest_ = m;
    for (const auto& callback : callbacks_) callback->on_metrics(m);
  }
  if (hopeless) {
    throw Error("the loss or gradient was not finite in ", m.consecutive_skips, " steps in a row, up to step ", m.step,
                " (grad_scaler.max_consecutive_skips). Try a lower optimizer.lr or a longer warm-up",
                dtype_ == at::kHalf ? ", or bfloat16." : ".");
  }
}

/// Runs device work under the watchdog, and gives its failures a meaning.
void Trainer::guarded(const std::function<void()>& action) {
  const c10::DeviceGuard guard(device_);
  const bool starting = step_ < 2;
  const double limit = starting ? options_.comm.init_timeout_seconds : options_.comm.train_timeout_seconds;
  if (dims_.world.size() > 1) {
    constexpr double kGrace = 1;  // Lets the rendezvous, which can name the missing rank, speak first.
    watchdog_.arm(limit + kGrace, str("no progress for ", limit, " s (comm.", starting ? "init" : "train",
                                      "_timeout_seconds) after step ", latest_.step, ": a rank has died or stalled"));
  }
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
    dims_.connect([&](const Mesh& mesh) { return world_->communicator(mesh, device_); });
  });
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

void Trainer::announce_epoch() const {
  const std::optional<int64_t> size = data_->epoch_size();
  const int64_t first = step_ * samples_per_step();
  if (size && first <= *size && first + samples_per_step() > *size)
    logger_->warn("step ", step_ + 1, " starts to repeat the data");
}

}  // namespace rhea
