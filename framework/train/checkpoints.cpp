#include "rhea/framework/train/checkpoints.h"

#include "rhea/framework/hugging_face/import.h"
#include "rhea/framework/metrics/run_folder.h"

namespace rhea {

Checkpoints::Checkpoints(const Options& options, TrainStep& step, World& world, Logger& logger)
    : options_(options),
      model_(step.model()),
      world_(world),
      logger_(logger),
      folder_(options.checkpoint_folder()),
      state_(state_of(model_)) {
  for (const StateTensor& state : step.optimizer().state())
    state_.emplace(str(kOptimizerPrefix, state.rule, "/", state.name), state.value);
  add_replicated(state_, kScalerPrefix, step.scaler().state());
  if (options.checkpoint.enable) writer_.emplace(state_, folder_, world, options.checkpoint.async);
}

Progress Checkpoints::restore() {
  const std::optional<fs::path> own = own_checkpoint();
  Progress progress;
  world_.agree([&] { progress = own ? resume(*own) : start_from_initial(); });
  if (own) saved_step_ = progress.step;
  return progress;
}

/// As rank 0 sees the folder: another host's view of it may be stale.
std::optional<fs::path> Checkpoints::own_checkpoint() {
  std::string path;
  world_.agree([&] {
    if (world_.launch().rank != 0) return;
    if (options_.checkpoint.enable) {
      folder_.remove_unfinished();
      path = folder_.find(options_.checkpoint.load_step).value_or("");
    } else if (options_.checkpoint.load_step >= 0) {
      throw InputError("checkpoint.load_step needs checkpoint.enable");
    } else if (!folder_.steps().empty()) {
      logger_.warn(folder_.path().string(), " has checkpoints, which are not used because checkpoint.enable is false");
    }
  });
  path = world_.exchange(path)[0];
  return path.empty() ? std::nullopt : std::optional<fs::path>(path);
}

Progress Checkpoints::resume(const fs::path& path) {
  const CheckpointOptions& options = options_.checkpoint;
  CheckpointReader reader(path);
  Progress progress = reader.manifest().progress;
  reader.load_model(model_);
  const bool is_finished = progress.step >= options_.training.steps;
  if (options.loads("optimizer") && !is_finished) {
    constexpr std::string_view kAdvice = "With checkpoint.exclude_from_loading=optimizer, the optimizer starts afresh.";
    if (!reader.holds(kOptimizerPrefix)) throw InputError(path.string(), " holds only the model. ", kAdvice);
    reader.load(state_, kOptimizerPrefix, kAdvice);
  }
  for (const auto& [name, tensor] : state_) {  // A scaler that was off has no scale to hand on.
    if (options.loads("grad_scaler") && name.starts_with(kScalerPrefix) && reader.manifest().tensors.contains(name))
      reader.read(name, tensor.layout().box(), tensor.local());
  }
  if (!options.loads("dataloader")) progress.samples = 0;

  logger_.info("Resumed from ", path.string(), ", after step ", progress.step);
  for (const std::string& change :
       differences(parse_yaml(reader.manifest().config, path), parse_yaml(options_.resolved, "config"))) {
    logger_.info("Changed since the checkpoint: ", change);
  }
  return progress;
}

Progress Checkpoints::start_from_initial() {
  const CheckpointOptions& options = options_.checkpoint;
  if (options.initial_load_path.empty()) return {};
  if (options.initial_load_in_hf) {
    load_hf_weights(options.initial_load_path, options_.model.name, model_);
  } else if (options.initial_load_model_only) {
    CheckpointReader(options.initial_checkpoint()).load_model(model_);
  } else {
    return resume(options.initial_checkpoint());
  }
  logger_.info("Weights: from ", options.initial_load_path);
  return {};
}

void Checkpoints::save(const Progress& progress) {
  if (!writer_) throw InputError("saving needs checkpoint.enable");
  if (progress.step == saved_step_) return;
  const auto started = std::chrono::steady_clock::now();
  if (progress.step == options_.training.steps && options_.checkpoint.last_save_model_only) {
    writer_->wait();
    // No run can go on from it, so it takes no other checkpoint's place.
    CheckpointWriter(state_of(model_), folder_, world_, /*in_background=*/false).save(progress, options_.resolved, 0);
  } else {
    writer_->save(progress, options_.resolved, options_.checkpoint.keep_latest_k);
  }
  saved_step_ = progress.step;
  const std::chrono::duration<double> stall = std::chrono::steady_clock::now() - started;
  logger_.info(options_.checkpoint.async ? "Saving " : "Saved ", folder_.of_step(progress.step).string(),
               "; training waited ", fixed(stall.count(), 2), " s");
}

void Checkpoints::poll() {
  if (writer_) writer_->poll();
}

void Checkpoints::wait() {
  if (writer_) writer_->wait();
}

void Checkpoints::export_step(int64_t step) {
  wait();
  world_.agree([&] {
    if (world_.launch().rank != 0) return;
    CheckpointReader reader(folder_.of_step(step));
    const ExportOptions how{options_.checkpoint.export_dtype, options_.model.hf_assets_path};
    logger_.info("Exported to ", export_to_run_folder(reader, options_.job.dump_folder, how).string());
  });
}

fs::path export_to_run_folder(CheckpointReader& checkpoint, const fs::path& run, const ExportOptions& options) {
  export_hf(checkpoint, run / "hf", options, [&] { set_aside(run / "hf", next_numbered(run / "previous")); });
  return run / "hf";
}

}  // namespace rhea
