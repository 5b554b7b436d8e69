// From a config to a run that can take its next step.
#include "rhea/framework/base/plugin.h"
#include "rhea/framework/distributed/modelled_links.h"
#include "rhea/framework/hugging_face/converter.h"
#include "rhea/framework/inference/data_checks.h"
#include "rhea/framework/metrics/step_metrics.h"
#include "rhea/framework/plan/fit_to_memory.h"
#include "rhea/framework/train/callbacks/progress_log.h"
#include "rhea/framework/train/callbacks/run_folder.h"
#include "rhea/framework/train/callbacks/tensorboard.h"
#include "rhea/framework/train/loop.h"

namespace rhea {
namespace {

/// The first lines of a run's log: its device, mesh, model, optimizer groups and data.
void introduce_run(Logger& logger, const Options& options, const Plan& plan, const DeviceInfo& device,
                   at::ScalarType dtype, const DataSource& data) {
  const BatchPlan& batch = plan.batch;
  if (!options.job.description.empty()) logger.info(options.job.description);
  if (options.job.print_config) logger.info("Config:\n", options.resolved);
  for (const std::string& note : options.notes) logger.info("Config: ", note);
  for (const Strings& sentences : {model_registry().replacements(), optimizer_registry().replacements(),
                                   compile_backends().replacements(), hf_converters().replacements()}) {
    for (const std::string& sentence : sentences) logger.warn(sentence);
  }
  logger.info("Device: ", device.name, ", ", c10::getDtypeNames(dtype).first, "; ", plan.dims.to_string());
  logger.info("Model: ", options.model.name, ", ", plan.count_parameters());
  for (const std::string& group : plan.grouping) logger.info("Optimizer: ", group);
  logger.info("Data: ", data.summary(), "; ", plan.samples_per_step(), " sequences of ", batch.length, " in a step",
              batch.micro_batches > 1 && !plan.pipeline ? str(", in ", batch.micro_batches, " passes") : "");
  if (plan.pipeline) {
    Strings layers;
    for (const Plan::Pipeline::Rank& rank : plan.pipeline->ranks) layers.push_back(rank.layers);
    logger.info("Pipeline: ", plan.pipeline->summary, "; the ranks run the layers ", join(layers, " | "));
  }
  if (options.optimizer.ema.horizon && options.optimizer.ema.start_step > options.training.steps)
    logger.warn("the weights are never averaged, because optimizer.ema.start_step is beyond training.steps");
  if (plan.dims.ep.size() > 1 && !plan.has_experts)
    logger.warn("parallelism.expert_parallel_degree has no effect, because this model has no experts");
}

std::shared_ptr<Logger> default_logger(int rank) { return rank == 0 ? console_logger() : std::make_shared<Logger>(); }

/// A program that brings its own data need not have prepared the config's.
Options ready_options(const Config& config, bool has_own_data, int world_size) {
  Options options(config);
  if (options.training.global_batch_size < 0 &&
      (options.checkpoint.resumes() || !options.checkpoint.initial_load_model_only))
    options = Options(with_resumed_batch(config, options, world_size));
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
  void on_failure() override {
    guard_([&] { callback_->on_failure(); });
  }

 private:
  std::shared_ptr<Callback> callback_;
  Guard guard_;
};

}  // namespace

Trainer::Loop::Loop(const Config& config, TrainerParts parts)
    : world(parts.world ? parts.world : std::make_shared<World>()),
      options(ready_options(config, parts.data != nullptr, world->launch().world_size)),
      logger(parts.logger ? parts.logger : default_logger(world->launch().rank)),
      compiler(options.compile.backend(logger)),
      dims(options.parallelism, world->launch().world_size, world->launch().rank),
      device(choose_device(options.job.device, world->launch().local_rank)),
      dtype(options.training.compute_dtype(device.is_cuda())),
      memory_choices(fit_to_memory(options, dims.world.size(), dtype, device_info(device).memory_bytes)),
      plan(plan_to_run(options, dims.world.size(), device, dtype)),
      data(parts.data ? parts.data
                      : open_data(options.training.data, plan.batch.length, plan.vocab_size, options.data_seed())),
      stall_guard(options, *world, device, parts.on_stall, parts.on_hang),
      readback(device,
               [this](std::span<const double> results, StepMetrics& m) { train_step->read_results(results, m); }),
      meter(device, plan.flops_per_token / dims.world.size()) {
  start_graph();  // It checks the options.
  options.training.documents.are_marked = data->marks_documents();
  logged_names.insert(fixed_metric_names().begin(), fixed_metric_names().end());
  if (options.validation.enable) {
    validator = std::make_shared<Validator>(options.validation, options.validation_pass(dims), plan.samples_per_step(),
                                            plan.vocab_size, options.data_seed(), options.model.hf_assets_path);
    options.training.documents.are_marked |= validator->evaluation().marks_documents();
    for (const std::string& name : validator->evaluation().metric_names()) logged_names.insert(name);
  }
  start();
  for (const auto& entry : options.callbacks) add(entry.second, /*is_of_config=*/true);
}

/// Meets the other ranks, builds the model, and resumes.
void Trainer::Loop::start() {
  const Evaluation* evaluation = validator ? &validator->evaluation() : nullptr;
  StartingPoint starting_point;
  guarded([&] {
    world->join(options.comm, device, *logger);
    world->require_same("configs", options.resolved);
    world->require_same("data", data->summary() + describe_contents(data->corpora(), evaluation));
    require_host_memory(plan, dims, *world);
    world->on_rank_0([&] {
      check_data(data->corpora(), evaluation, options, plan.vocab_size, *logger);
      locks.acquire(options);
    });
    starting_point = find_starting_point(options, *world, *logger);
    std::string chosen;
    for (const MemoryChoice& choice : memory_choices) chosen += choice.what + '\n';
    if (!chosen.empty() || dims.ep.size() > 1) world->require_same("memory (set training.memory_limit_gib)", chosen);
    dims.connect([&](const Mesh& mesh) {
      return delayed(communicators.emplace_back(world->communicator(mesh, device)), device,
                     options.debug.collective_delay_ms / 1000);
    });
    recall_product_choices(*world, device);
  });
  introduce_run(*logger, options, plan, device_info(device), dtype, *data);
  for (const MemoryChoice& choice : memory_choices) {
    const bool is_too_much = !choice.fits() && &choice == &memory_choices.back();  // A later choice may have mended it.
    logger->write(is_too_much ? Logger::Level::kWarning : Logger::Level::kInfo, choice.to_string());
  }
  loader = std::make_unique<Loader>(data, plan.batch, dims.batch, plan.vocab_size, device);
  guarded([&] {
    const SeededGenerator generator = seeded("the model of ", 0);
    train_step = std::make_unique<TrainStep>(
        options, dims, device, dtype, starting_point.loads_weights ? FirstWeights::kLoaded : FirstWeights::kDrawn);
  });
  if (dims.world.size() > 1) {
    train_step->pipeline().on_action = [this](int64_t place) {
      const Schedule& schedule = train_step->pipeline().schedule();
      if (place > 0 && schedule[place - 1].computes()) stall_guard.renew_on_device();
    };
  }
  for (const std::string& name : train_step->metric_names()) {
    require_free_name(name);
    logged_names.insert(name);
  }
  checkpoints =
      std::make_unique<Checkpoints>(options, *train_step, DataProgress(*data), locks, *world, *logger, errors);
  guarded([&] { progress = checkpoints->restore(starting_point); }, Wait::kForDisk);
  resumed_at = graph_started_at = progress.step;
  meter.resume_after({.step = progress.step, .tokens = progress.tokens});
  if (!starting_point.own_steps.empty()) guarded([&] { recall_last_step(); });
  if (!is_complete() && !starting_point.displaces_a_run) guarded([&] { add_writers(); });
  if (const auto bytes = allocated_bytes(device))
    logger->info("Memory: ", format_bytes(*bytes), " per rank for weights, gradients and optimizer state");
  if (plan.offloaded_bytes > 0)
    logger->info("Offloaded: ", format_bytes(plan.offloaded_bytes), " per rank",
                 device.is_cpu() ? ", which changes nothing on the CPU" : "");
}

/// The log of a resumed run has its results so far, and shows whether a stop has cut its last validation short.
void Trainer::Loop::recall_last_step() {
  const std::string line = world->decide("", [&](const Strings& /*texts*/) {
    return str(fs::exists(finished_mark), logged_line(options.job.dump_folder, progress.step));
  });
  if (line.size() == 1) return;
  StepMetrics last = metrics_in(line.substr(1));
  last.samples = progress.samples;
  const auto is_validations = [&](const auto& value) {
    return std::ranges::count(validator->evaluation().metric_names(), value.first) > 0;
  };
  owes_validation = line[0] == '0' && options.validation.is_due(progress.step, options.training.steps) &&
                    std::ranges::none_of(last.extra, is_validations);
  meter.resume_after(std::move(last));
}

/// They rewrite the run's folder, so where that has a run's results, a job gets them only if it does take a step.
void Trainer::Loop::add_writers() {
  has_writers = true;
  checkpoints->make_way_if_new();
  const auto add_writer = [&](std::shared_ptr<Callback> writer) {
    const auto deferring = [this](const std::function<void()>& call) { errors.catch_from(call); };
    callbacks.push_back(std::make_shared<GuardedCallback>(std::move(writer), deferring));
  };
  add_writer(std::make_shared<ProgressLog>(logger, options.training.steps, data));
  world->on_rank_0([&] {
    std::error_code ignored;  // RunFolder says why the folder cannot be written.
    fs::remove(finished_mark, ignored);
    const fs::path events = fs::path(options.job.dump_folder) / options.metrics.save_tb_folder;
    add_writer(std::make_shared<RunFolder>(options.job.dump_folder, options.resolved, progress.step, events));
    if (options.metrics.enable_tensorboard) {
      add_writer(std::make_shared<TensorBoardWriter>(events, progress.step + (owes_validation ? 0 : 1),
                                                     dims.world.size(), plan.flops_per_token));
    }
    if (const auto& python = python_hooks(); python && options.metrics.enable_wandb)
      add_writer(python->wandb(options.job.dump_folder, options.resolved, progress.step > 0));
  });
}

/// A callback's error leaves the state sound, so it is deferred. If the callback has left out a collective, the other
/// ranks stall before any of them can save.
void Trainer::Loop::add(std::shared_ptr<Callback> callback, bool is_of_config) {
  const auto guard = [this, is_of_config](const std::function<void()>& call) {
    const bool was_stopping = stop_vote.is_requested();
    const bool has_failed = errors.catch_from([&] {
      if (!is_of_config) return call();
      const SeededGenerator generator = seeded("the callbacks of ", progress.step);
      call();
    });
    if (!has_failed || dims.world.size() == 1) return;
    if (!was_stopping) logger->warn("the run will stop, because of this error: ", errors.message());
    stall_guard.hurry(meter.slowest_step_seconds());
  };
  callbacks.push_back(std::make_shared<GuardedCallback>(std::move(callback), guard));
}

}  // namespace rhea
