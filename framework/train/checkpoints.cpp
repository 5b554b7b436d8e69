#include "rhea/framework/train/checkpoints.h"

#include "rhea/framework/hugging_face/import.h"
#include "rhea/framework/train/callbacks/run_folder.h"

namespace rhea {

Checkpoints::Checkpoints(const Options& options, TrainStep& step, std::string data_summary, World& world,
                         Logger& logger)
    : options_(options),
      model_(step.model()),
      data_summary_(std::move(data_summary)),
      world_(world),
      logger_(logger),
      folder_(options.checkpoint_folder()),
      state_(state_of(model_)) {
  for (const StateTensor& state : step.optimizer().state())
    state_.emplace(str(kOptimizerPrefix, state.rule, "/", state.name), state.value);
  add_replicated(state_, kScalerPrefix, step.scaling_state());
  if (options.checkpoint.enable) writer_.emplace(state_, folder_, world, options.checkpoint.async);
}

Progress Checkpoints::restore() {
  const std::optional<fs::path> own = own_checkpoint();
  Progress progress;
  world_.agree([&] { progress = own ? resume(*own) : start_from_initial(); });
  if (own || progress.step >= options_.training.steps) saved_step_ = progress.step;
  return progress;
}

/// As rank 0 sees the folder: another host's view of it may be stale.
std::optional<fs::path> Checkpoints::own_checkpoint() {
  std::string path;
  world_.agree([&] {
    if (world_.launch().rank != 0) return;
    if (options_.checkpoint.enable) {
      folder_.remove_unfinished();
      path = choose_own().value_or("");
    } else if (options_.checkpoint.load_step >= 0) {
      throw InputError("checkpoint.load_step needs checkpoint.enable");
    } else if (!folder_.steps().empty()) {
      logger_.warn(folder_.path().string(), " has checkpoints, which are not used because checkpoint.enable is false");
    }
  });
  path = world_.exchange(path)[0];
  return path.empty() ? std::nullopt : std::optional<fs::path>(path);
}

std::optional<fs::path> Checkpoints::choose_own() const {
  std::optional<fs::path> newest = folder_.find(-1);
  try {
    if (options_.checkpoint.load_step >= 0 && newest && is_restart_of(CheckpointReader(*newest))) {
      logger_.warn("this config has already wound the run back to checkpoint.load_step, so the run goes on");
      return newest;
    }
  } catch (const InputError& error) {
    logger_.warn(error.what());  // Damage is a good reason to wind back.
  }
  return folder_.find(options_.checkpoint.load_step);
}

Strings Checkpoints::changes_since(const CheckpointReader& checkpoint) const {
  return differences(parse_yaml(checkpoint.manifest().config, checkpoint.folder()),
                     parse_yaml(options_.resolved, "config"));
}

/// Whether this job wrote the checkpoint, perhaps on other hardware. Its load_step and exclusions are then spent.
bool Checkpoints::is_restart_of(const CheckpointReader& checkpoint) const {
  return std::ranges::all_of(changes_since(checkpoint), [](const std::string& change) {
    return std::ranges::any_of(
        std::array{"job.", "parallelism.", "comm.", "training.steps", "training.local_batch_size"},
        [&](const char* key) { return change.starts_with(key); });
  });
}

Progress Checkpoints::resume(const fs::path& path) {
  CheckpointReader reader(path);
  Progress progress = reader.manifest().progress;
  const Strings excluded = is_restart_of(reader) ? Strings() : options_.checkpoint.exclude_from_loading;
  const auto loads = [&](const char* part) { return std::ranges::count(excluded, part) == 0; };
  reader.load_model(model_);
  constexpr std::string_view kAdvice = "With checkpoint.exclude_from_loading=optimizer, the optimizer starts afresh.";
  if (loads("optimizer") && reader.holds(kScalerPrefix)) {  // Only the scaler always has state.
    reader.load(state_, kOptimizerPrefix, kAdvice);
  } else if (loads("optimizer") && progress.step < options_.training.steps) {
    throw InputError(path.string(), " holds only the model. checkpoint.load_step picks an earlier step. ", kAdvice);
  }
  for (const auto& [name, tensor] : state_) {  // What was off has no scale to hand on.
    if (loads("grad_scaler") && name.starts_with(kScalerPrefix) && reader.manifest().tensors.contains(name))
      reader.read(name, tensor.layout().box(), tensor.local());
  }
  if (!loads("dataloader")) progress.samples = 0;

  logger_.info("Resumed from ", path.string(), ", after step ", progress.step,
               excluded.empty() ? "" : "; starting afresh: " + join(excluded));
  for (const std::string& change : changes_since(reader)) {
    logger_.write(change.starts_with("model.") ? Logger::Level::kWarning : Logger::Level::kInfo,
                  "Changed since the checkpoint: " + change);
  }
  if (loads("dataloader") && reader.manifest().data != data_summary_)
    logger_.warn("the data was ", reader.manifest().data, ", so samples may now repeat or be passed over");
  return progress;
}

Progress Checkpoints::start_from_initial() {
  const CheckpointOptions& options = options_.checkpoint;
  if (options.initial_load_path.empty()) return {};
  if (options.initial_load_in_hf) {
    load_hf_weights(options.initial_load_path, options_.model.name, model_);
  } else if (options.initial_load_model_only) {
    CheckpointReader reader(options.initial_checkpoint());
    reader.load_model(model_);
    for (const std::string& change : changes_since(reader)) {
      if (change.starts_with("model.")) logger_.warn("Changed since the checkpoint: ", change);
    }
  } else {
    return resume(options.initial_checkpoint());
  }
  logger_.info("Weights: from ", options.initial_load_path);
  return {};
}

void Checkpoints::save(const Progress& progress) {
  if (!writer_ || progress.step == saved_step_) return;
  const auto started = std::chrono::steady_clock::now();
  const Manifest run{progress, options_.resolved, data_summary_};
  if (progress.step == options_.training.steps && options_.checkpoint.last_save_model_only) {
    writer_->wait();
    // No run can go on from it, so it takes no other checkpoint's place.
    CheckpointWriter(state_of(model_), folder_, world_, /*in_background=*/false).save(run, 0);
  } else {
    writer_->save(run, options_.checkpoint.keep_latest_k);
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
    logger_.info(export_to_run_folder(reader, options_.job.dump_folder, how));
  });
}

std::string export_to_run_folder(CheckpointReader& checkpoint, const fs::path& run, const ExportOptions& options) {
  return export_hf(checkpoint, run / "hf", options, [&] { set_aside(run / "hf", next_numbered(run / "previous")); });
}

}  // namespace rhea
