#include "rhea/framework/train/checkpoints.h"

#include <ATen/ATen.h>
#include <c10/util/ScopeExit.h>

#include "rhea/framework/hugging_face/lora_base.h"
#include "rhea/framework/hugging_face/peft.h"
#include "rhea/framework/runtime/autograd.h"
#include "rhea/framework/train/callbacks/run_folder.h"

namespace rhea {

void RunLocks::acquire(const Options& options) {
  const fs::path run = options.job.dump_folder;
  try {
    locks_.emplace_back(run);
    std::error_code missing;
    if (options.checkpoint.saves() && !fs::equivalent(run, options.checkpoint_folder(), missing))
      locks_.emplace_back(options.checkpoint_folder());
  } catch (const InputError& error) {
    throw InputError(error.what(), ". Use another ", locks_.empty() ? "job.dump_folder." : "checkpoint.folder.");
  }
}

void RunLocks::confirm() const {
  for (const FolderLock& lock : locks_) lock.confirm();
}

Checkpoints::Checkpoints(const Options& options, TrainStep& step, DataProgress data, const RunLocks& locks,
                         World& world, Logger& logger, DeferredError& errors)
    : options_(options),
      model_(step.model()),
      optimizer_(step.optimizer()),
      data_(std::move(data)),
      locks_(locks),
      world_(world),
      logger_(logger),
      errors_(errors),
      run_folder_(fs::absolute(options.job.dump_folder)),
      folder_(fs::absolute(options.checkpoint_folder()), options.checkpoint.keep_every),
      state_(state_of(model_, /*adapters=*/options_.lora.is_on())) {
  for (const StateTensor& state : step.optimizer().state())
    state_.emplace(str(kOptimizerPrefix, state.rule, "/", state.name), state.value);
  add_replicated(state_, kScalerPrefix, step.scaling_state());
  for (const auto& [name, tensor] : optimizer_.average().state()) state_.emplace(kAveragePrefix + name, tensor);
  for (const auto& [callback_name, callback] : options.callbacks) {
    for (const auto& [name, tensor] : callback->start(model_))
      state_.emplace(str(kCallbackPrefix, callback_name, "/", name), tensor);
  }
  if (!options.checkpoint.saves()) return;
  if (world.launch().rank == 0) tokenizer_ = data_.tokenizer(options.training.documents);
  for (const Parameter* parameter : optimizer_.evaluated_parameters()) {
    evaluated_.emplace(kEvaluatedPrefix + parameter->name,
                       ShardedTensor(at::empty_like(parameter->master.local(), at::kFloat), parameter->layout()));
  }
  state_.insert(evaluated_.begin(), evaluated_.end());
  writer_.emplace(state_, folder_, world, options.checkpoint.async && options.checkpoint.resumes());
  for (const auto& entry : evaluated_) free_storage(entry.second.local());
}

Progress Checkpoints::restore(const StartingPoint& start) {
  Progress progress;
  if (!start.own_steps.empty()) {
    progress = resume_own(start.own_steps);
    resumed_step_ = progress.step;
  } else if (!start.initial.empty()) {
    world_.agree([&] { progress = start_from(start.initial); });
  }
  if (options_.lora.is_on()) settle_base();
  if (resumed_step_ || progress.step >= options_.training.steps) saved_step_ = progress.step;
  optimizer_.start(has_optimizer_state_);
  return progress;
}

void Checkpoints::make_way_if_new() {
  if (resumed_step_ || saved_step_ >= 0) return;
  world_.on_rank_0([&] {
    if (folder_.steps().empty()) return;
    const fs::path aside = folder_.supersede_after(-1);
    logger_.info("This run starts afresh. What the one before has left is now in ", aside.string());
    // Its export goes too, unless this run reads it.
    const auto is_export = [&](const fs::path& path) {
      std::error_code missing;
      return fs::equivalent(path, run_folder_ / "hf", missing);
    };
    if (fs::exists(run_folder_ / "hf") && !is_export(options_.checkpoint.initial_load_path) &&
        !is_export(options_.model.hf_assets_path))
      set_aside(run_folder_ / "hf", next_numbered(run_folder_ / "previous"));
  });
}

/// A rank reads only its own part, so any one of them may be alone in finding damage.
Progress Checkpoints::resume_own(const Shape& candidates) {
  for (Shape earlier = candidates;;) {
    const fs::path path = folder_.of_step(earlier.back());
    earlier.pop_back();
    Progress progress;
    std::string damage;
    world_.agree([&] {
      try {
        progress = resume(path, /*is_own=*/true);
      } catch (const CheckpointMisfit&) {
        throw;
      } catch (const InputError& error) {
        damage = error.what();
      }
    });
    damage = world_.decide(damage, [](const Strings& all) { return std::ranges::max(all); });  // Any that is not empty.
    if (damage.empty()) return progress;
    if (earlier.empty()) throw InputError(damage, ". There is no earlier checkpoint.");
    if (!options_.checkpoint.skip_damaged) {
      Strings steps;
      for (const int64_t step : earlier) steps.push_back(str(step));
      throw InputError(damage, ". The earlier saved steps are ", join(steps),
                       ". Name one in checkpoint.load_step, or set ",
                       "checkpoint.skip_damaged to go on from the newest that is sound.");
    }
    logger_.warn(damage, ". Going back to step ", earlier.back(), " (checkpoint.skip_damaged); nothing is deleted.");
  }
}

/// A part that the job which wrote the checkpoint had excluded too has already started afresh. It does so again only if
/// what it belongs to has been replaced since.
Strings Checkpoints::parts_to_exclude(const CheckpointReader& checkpoint, const ConfigChanges& changes) const {
  const Value& saved = checkpoint.config();
  const auto is_spent = [&](const std::string& part) {
    const auto replaces_it = [&](const Difference& change) {
      const std::string& key = change.key;
      if (part == "dataloader") return key.starts_with("training.dataset");
      if (part == "grad_scaler") return key.starts_with("grad_scaler.") || key == "training.mixed_precision_param";
      if (key == "training.freeze") return true;
      return key.starts_with("optimizer.") && (key.ends_with(".name") || key.ends_with(".groups"));
    };
    return std::ranges::count(saved.at("checkpoint").at("exclude_from_loading").items, part, &Value::text) > 0 &&
           std::ranges::none_of(changes.all(), replaces_it);
  };
  Strings parts = options_.checkpoint.exclude_from_loading;
  std::erase_if(parts, is_spent);
  return parts;
}

CheckpointReader Checkpoints::open(const fs::path& path) const {
  using Shards = CheckpointReader::Shards;
  return CheckpointReader(path, world_.launch().rank == 0 ? Shards::kAll : Shards::kThoseRead);
}

Progress Checkpoints::resume(const fs::path& path, bool is_own) {
  CheckpointReader reader = open(path);
  const ConfigChanges changes(reader, options_);
  changes.require_meant(is_own);
  if (is_own) training_changes_ = changes.of_training();
  Progress progress = reader.manifest().progress;
  const Strings excluded = parts_to_exclude(reader, changes);
  const auto loads = [&](const char* part) { return std::ranges::count(excluded, part) == 0; };
  load_model(reader);
  constexpr std::string_view kAdvice = "With checkpoint.exclude_from_loading=optimizer, the optimizer starts afresh.";
  if (options_.lora.is_on() && !reader.manifest().base)
    throw CheckpointMisfit("adapters on ", path.string(),
                           " start a new run, so set checkpoint.initial_load_model_only");
  if (loads("optimizer") && reader.holds(kScalerPrefix)) {  // Only the scaler always has state.
    reader.load(state_, kOptimizerPrefix, kAdvice);
    has_optimizer_state_ = true;
    load_if_saved(reader, kAveragePrefix, "the weights' average");
  } else if (loads("optimizer") && progress.step < options_.training.steps) {
    throw CheckpointMisfit(path.string(), " holds only the model. checkpoint.load_step picks an earlier step. ",
                           kAdvice);
  }
  // A checkpoint that was saved without loss scaling or FP8 has no scales, so those keep their first values.
  for (const auto& [name, tensor] : state_) {
    if (loads("grad_scaler") && name.starts_with(kScalerPrefix) && reader.manifest().tensors.contains(name))
      reader.read(name, tensor.layout().box(), tensor.local());
  }
  // Older checkpoints have the scales in the model's order. If that has another length now, they are measured afresh.
  for (const auto& [name, tensor] : model_.context().recipe->state_by_position()) {
    const auto saved = reader.manifest().tensors.find(kScalerPrefix + name);
    if (loads("grad_scaler") && saved != reader.manifest().tensors.end() && saved->second.type.shape == tensor.sizes())
      reader.read(saved->first, Box::whole(saved->second.type.shape), tensor);
  }
  if (!loads("dataloader")) progress.samples = 0;
  for (const auto& callback : reader.holds(kScalerPrefix) ? options_.callbacks : PluginCallbacks())
    load_if_saved(reader, str(kCallbackPrefix, callback.first, "/"), "the callback " + callback.first);

  logger_.info("Resumed from ", path.string(), ", after step ", progress.step,
               excluded.empty() ? "" : "; starting afresh: " + join(excluded));
  for (const Difference& change : changes.all()) logger_.info("Changed since the checkpoint: ", change.to_string());
  const auto earlier_skips = Schema::read_known<TrainingOptions>(reader.config().at("training")).data_skips;
  for (const TrainingOptions::DataSkip& skip : options_.training.data_skips) {
    if (skip.first > progress.step || std::ranges::count(earlier_skips, skip) > 0) continue;
    throw CheckpointMisfit("training.skip_data starts at step ", skip.first, ", but ", path.string(),
                           " has trained on that already. Go back to an earlier step with checkpoint.load_step.");
  }
  if (loads("dataloader")) data_.resume(reader, logger_);
  return progress;
}

void Checkpoints::load_model(CheckpointReader& reader) {
  if (reader.manifest().base) {
    base_ = load_base(reader, options_.lora.base_path, model_);
  } else if (options_.lora.is_on()) {
    base_ = {.path = fs::absolute(reader.folder())};
  }
  reader.load_model(model_);
}

/// Every checkpoint will point at the base, so that must not lie where the run itself moves or removes things.
void Checkpoints::settle_base() {
  Manifest::Base& base = base_ ? *base_ : base_.emplace();
  if (!options_.lora.base_path.empty() && options_.lora.base_path != base.path)
    throw InputError(
        "lora.base_path only finds a base that has moved. Name a new run's in checkpoint.initial_load_path.");
  for (const fs::path& own : {folder_.path(), run_folder_ / "hf"}) {
    if (base.is_drawn() ||
        !(fs::weakly_canonical(base.path) / "").string().starts_with((fs::weakly_canonical(own) / "").string()))
      continue;
    throw InputError("LoRA's base ", quote(base.path), " lies in the run's own folder. Use another job.dump_folder.");
  }
  confirm_base(base, model_);
}

/// For what a run may take up or give up at any step.
void Checkpoints::load_if_saved(CheckpointReader& reader, const std::string& prefix, const std::string& what) {
  const auto first = state_.lower_bound(prefix);
  if (first == state_.end() || !first->first.starts_with(prefix)) return;
  if (!reader.holds(prefix)) return logger_.warn(what, " starts afresh, because the checkpoint has no state for it");
  reader.load(state_, prefix, str("Give ", what, " the options that it had, or resume once without it."));
}

Progress Checkpoints::start_from(const fs::path& initial) {
  const CheckpointOptions& options = options_.checkpoint;
  if (options.initial_load_in_hf) {
    const ImportNotes notes = load_hf_or_peft(initial, options_.model.name, model_);
    if (options_.lora.is_on())
      base_ = is_peft_folder(initial) ? peft_base_record(initial, options_.model.name, options_.lora.base_path)
                                      : Manifest::Base{.path = initial, .in_hf = true};
    for (const std::string& note : notes.tensors) logger_.info(note);
    for (const std::string& key : notes.ignored_keys) {
      if (options.allows_change_of(key)) continue;
      throw InputError("rhea cannot train with the ", key, " of ",
                       (initial / (is_peft_folder(initial) ? "" : "config.json")).string(),
                       ". To train without it, set checkpoint.allow_changes: [", key, "].");
    }
  } else if (options.initial_load_model_only) {
    CheckpointReader reader = open(initial);
    ConfigChanges(reader, options_).require_meant(/*is_own=*/false);
    load_model(reader);
  } else {
    return resume(initial, /*is_own=*/false);
  }
  logger_.info("Weights: from ", initial.string());
  return {};
}

/// A checkpoint that no run can go on from must not take the place of those that one can.
void Checkpoints::require_finite_state(int64_t step) const {
  Strings names;
  Tensors largest;  // NaN if any element is.
  for (const auto& [name, tensor] : state_) {
    const auto [data, extra] = tensor.compact();
    const Tensor shown = extra && extra->is_floating_point() ? *extra : data;  // Of 8-bit numbers, their scales.
    if (!shown.is_floating_point() || shown.numel() == 0 || name.starts_with(kCallbackPrefix)) continue;
    names.push_back(name);
    largest.push_back(at::linalg_vector_norm(shown, INFINITY).to(model_.context().device, at::kDouble));
  }
  const Tensor values = largest.empty() ? Tensor() : at::stack(largest).cpu();
  const std::map<std::string, Tensor> buffers = model_.buffers();
  for (size_t i = 0; i < names.size(); ++i) {
    const std::string& name = names[i];
    const double value = values.const_data_ptr<double>()[i];
    const bool is_buffer = name.starts_with(kModelPrefix) && buffers.contains(name.substr(kModelPrefix.size()));
    if (std::isfinite(value) || (is_buffer && std::isinf(value))) continue;  // A buffer may be a mask.
    throw Error("step ", step, " was not saved, because ", name, " is not finite. Earlier checkpoints are untouched.");
  }
}

/// A resumed run's first save moves the checkpoints after the resumed one to superseded/. It also protects from this
/// config's pruning the milestones of earlier configs, and the checkpoint from which a changed run has gone on.
void Checkpoints::leave_resumed_step() {
  const std::optional<int64_t> resumed = std::exchange(resumed_step_, std::nullopt);
  if (!resumed) return;
  const auto is_milestone = [&](int64_t step) {
    try {
      const CheckpointReader saved(folder_.of_step(step), CheckpointReader::Shards::kThoseRead);
      const int64_t every = Schema::read_known<CheckpointOptions>(saved.config().at("checkpoint")).keep_every;
      return every > 0 && step % every == 0;
    } catch (const InputError&) {
      return true;  // It may have been one.
    }
  };
  world_.on_rank_0([&] {
    folder_.supersede_after(*resumed);
    if (!training_changes_.empty()) folder_.keep_for_good(*resumed);
    for (const int64_t step : folder_.steps()) {
      if (!folder_.is_kept_for_good(step) && is_milestone(step)) folder_.keep_for_good(step);
    }
    const int64_t load_step = options_.checkpoint.load_step;
    if (load_step >= 0 && !fs::exists(folder_.wound_back_to(load_step)))
      write_durably(folder_.wound_back_to(load_step), "");
  });
}

void Checkpoints::save(const Progress& progress, Occasion occasion) {
  if (!writer_ || progress.step == saved_step_) return;
  CheckpointWriter& writer = *writer_;
  const auto started = std::chrono::steady_clock::now();
  wait();  // Only one thread at a time may talk to the other ranks.
  const auto release = c10::make_scope_exit([&] {
    for (const auto& entry : evaluated_) free_storage(entry.second.local());
  });
  for (const Parameter* parameter : optimizer_.evaluated_parameters()) {
    const Tensor& saved = evaluated_.at(kEvaluatedPrefix + parameter->name).local();
    allocate_storage(saved);
    saved.copy_(optimizer_.evaluated(*parameter).local());
  }
  world_.agree([&] {
    locks_.confirm();
    require_finite_state(progress.step);
  });
  leave_resumed_step();
  Manifest run{progress, options_.resolved};
  data_.record(run);
  run.tokenizer = tokenizer_;
  run.base = base_;
  const CheckpointOptions& options = options_.checkpoint;
  if (occasion.ends_run && !occasion.was_skipped && (options.last_save_model_only || !options.resumes())) {
    // No run can go on from it, so it takes no other checkpoint's place.
    State model = state_of(model_, /*adapters=*/options_.lora.is_on());
    model.insert(evaluated_.begin(), evaluated_.end());
    CheckpointWriter(model, folder_, world_, /*in_background=*/false).save(run, 0);
  } else {
    writer.save(run, occasion.was_skipped ? 0 : options.keep_latest_k);
  }
  saved_step_ = progress.step;
  const std::chrono::duration<double> stall = std::chrono::steady_clock::now() - started;
  logger_.info(options.async && options.resumes() ? "Saving " : "Saved ", folder_.of_step(progress.step).string(),
               "; training waited ", fixed(stall.count(), 2), " s");
}

void Checkpoints::poll() {
  if (writer_) errors_.catch_from([&] { writer_->poll(); });
}

void Checkpoints::wait() {
  if (writer_) errors_.catch_from([&] { writer_->wait(); });
}

void Checkpoints::export_step(int64_t step) {
  wait();
  world_.on_rank_0([&] {
    CheckpointReader reader(folder_.of_step(step));
    const ExportOptions how{.dtype = options_.checkpoint.export_dtype,
                            .assets = options_.model.hf_assets_path,
                            .base_path = options_.lora.base_path,
                            .may_run_code = options_.trusts_remote_code()};
    if (is_export_of(run_folder_ / "hf", reader, how)) return;
    logger_.info(export_to_run_folder(reader, run_folder_, how));
  });
}

std::string export_to_run_folder(CheckpointReader& checkpoint, const fs::path& run, const ExportOptions& options) {
  return export_hf(checkpoint, run / "hf", options, [&] { set_aside(run / "hf", next_numbered(run / "previous")); });
}

}  // namespace rhea
