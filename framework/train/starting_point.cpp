#include "rhea/framework/train/starting_point.h"

#include "rhea/framework/hugging_face/export.h"

namespace rhea {
namespace {

/// Nothing if the manifest is damaged, which resuming will report.
std::optional<CheckpointReader> manifest_at(const fs::path& step) {
  try {
    return CheckpointReader(step, CheckpointReader::Shards::kThoseRead);
  } catch (const InputError&) {
    return std::nullopt;
  }
}

/// Under checkpoint.enable `auto`, a run leaves its last state behind without claiming the folder.
bool is_left_behind(const std::optional<CheckpointReader>& newest) {
  return newest && newest->config().at("checkpoint").at("enable").text == "auto";
}

void require_no_run_elsewhere(const Options& options) {
  const CheckpointFolder last(options.last_checkpoint_folder());
  const Shape steps = last.steps();
  if (steps.empty() || is_left_behind(manifest_at(last.of_step(steps.back())))) return;
  throw InputError("the run in ", quote(options.job.dump_folder), " has its checkpoints in ",
                   quote(last.path().string()), ". To go on with that run, keep its checkpoint.folder, or move them. ",
                   "For a new one, use another job.dump_folder.");
}

/// A run with checkpoints goes on from what is left behind if that is more than weights, or if it asks to.
Shape own_steps(const Options& options) {
  const CheckpointOptions& wanted = options.checkpoint;
  if (wanted.load_step >= 0 && !wanted.resumes()) throw InputError("checkpoint.load_step needs checkpoint.enable");
  const CheckpointFolder folder(options.checkpoint_folder());
  Shape steps = folder.steps_up_to_current(wanted.load_step);
  if (steps.empty()) {
    require_no_run_elsewhere(options);
    return {};
  }
  const std::optional<CheckpointReader> newest = manifest_at(folder.of_step(steps.back()));
  const bool asks_to_go_on = wanted.load_step >= 0 || !wanted.exclude_from_loading.empty();
  if (wanted.resumes())
    return newest && is_left_behind(newest) && !newest->holds(kScalerPrefix) && !asks_to_go_on ? Shape() : steps;
  if (is_left_behind(newest)) return {};
  throw InputError(quote(folder.path().string()), " holds the checkpoints of a run, up to step ", steps.back(),
                   ". To go on with that run, set checkpoint.enable. For a new one, use another job.dump_folder.");
}

fs::path initial_path(const CheckpointOptions& options) {
  if (options.initial_load_path.empty() || options.initial_load_in_hf) return options.initial_load_path;
  return open_checkpoint_at(options.initial_load_path, "checkpoint.initial_load_path", options.folder).folder();
}

/// RoPE's original length has no effect while nothing is scaled. An import takes it from its source all the same.
bool is_idle_rope_length(const Difference& change, const Value& config) {
  if (!change.key.ends_with(".rope_scaling.original_max_position_embeddings")) return false;
  const Value* scaling = &config;
  for (const std::string& part : split(change.key.substr(0, change.key.rfind('.')), '.')) scaling = &scaling->at(part);
  const std::string& type = scaling->at("rope_type").text;
  return type == "linear" || (std::stod(scaling->at("factor").text) == 1 && type != "dynamic" && type != "longrope");
}

}  // namespace

StartingPoint find_starting_point(const Options& options, World& world, Logger& logger) {
  const std::string found = world.decide("", [&](const Strings& /*texts*/) {
    const CheckpointFolder folder(options.checkpoint_folder());
    const Shape steps = own_steps(options);
    remove_unfinished_exports(fs::path(options.job.dump_folder) / "hf");
    if (options.checkpoint.saves()) folder.remove_unfinished();
    if (const int64_t asked = options.checkpoint.load_step; asked >= 0 && fs::exists(folder.wound_back_to(asked))) {
      logger.info("The run has already been wound back to checkpoint.load_step ", asked,
                  ", so it goes on from its newest checkpoint. To wind it back once more, remove ",
                  folder.wound_back_to(asked).string(), ".");
    }
    return str(int{!folder.steps().empty()}, Json(steps).dump(), '\n',
               steps.empty() ? initial_path(options.checkpoint).string() : "");
  });
  const size_t end = found.find('\n');
  const Shape steps = Json::parse(found.substr(1, end - 1));
  StartingPoint start{steps, found.substr(end + 1), /*displaces_a_run=*/steps.empty() && found[0] == '1'};
  start.loads_weights = !steps.empty() || !start.initial.empty();
  if (start.loads_weights && options.lora.is_on()) {
    const std::optional<CheckpointReader> saved = manifest_at(
        steps.empty() ? start.initial : CheckpointFolder(options.checkpoint_folder()).of_step(steps.back()));
    const std::optional<Manifest::Base> base = saved ? saved->manifest().base : std::nullopt;
    start.loads_weights = base ? !base->is_drawn() : steps.empty();  // A damaged manifest does not say.
  }
  return start;
}

int64_t batch_size_of(const CheckpointReader& checkpoint) {
  const auto count = [&](const char* key) { return std::stoll(checkpoint.config().at("training").at(key).text); };
  if (count("global_batch_size") > 0) return count("global_batch_size");
  const ParallelDims dims(Schema::read_known<ParallelismOptions>(checkpoint.config().at("parallelism")),
                          static_cast<int>(checkpoint.manifest().shards.size()), 0);
  return count("local_batch_size") * dims.batch.size();
}

Config with_resumed_batch(Config config, const Options& options, int world_size) {
  if (options.training.global_batch_size > 0) return config;
  std::optional<CheckpointReader> saved;
  const Shape steps = options.checkpoint.resumes() ? own_steps(options) : Shape();
  for (auto step = steps.rbegin(); step != steps.rend() && !saved; ++step)
    saved = manifest_at(CheckpointFolder(options.checkpoint_folder()).of_step(*step));
  if (const CheckpointOptions& o = options.checkpoint;
      steps.empty() && !o.initial_load_model_only && !o.initial_load_in_hf)
    saved = manifest_at(initial_path(o));
  if (!saved) return config;

  const int64_t sequences = batch_size_of(*saved);
  const int ranks = ParallelDims(options.parallelism, world_size, 0).batch.size();
  int64_t local = options.training.local_batch_size;
  if (sequences == local * ranks) return config;
  if (sequences % ranks != 0) {
    throw InputError("a step of ", saved->folder().string(), " has ", sequences, " sequences, which ", ranks,
                     " data-parallel ranks cannot share. Use a number of ranks that can, or name the new size in ",
                     "training.global_batch_size.");
  }
  for (local = std::min(local, sequences / ranks); sequences / ranks % local != 0;) --local;
  return config.set("training.global_batch_size", sequences).set("training.local_batch_size", local);
}

ConfigChanges::ConfigChanges(const CheckpointReader& checkpoint, const Options& options)
    : checkpoint_(checkpoint.folder()),
      had_adapters_(checkpoint.manifest().base.has_value()),
      has_adapters_(options.lora.is_on()),
      options_(options.checkpoint) {
  const Value now = parse_resolved(options.resolved, "config");
  all_ = differences(checkpoint.config(), now);
  std::erase_if(all_, [&](const Difference& change) {
    return is_idle_rope_length(change, now) ||
           (change.key == "training.global_batch_size" &&
            (change.after == "-1" || change.after == str(batch_size_of(checkpoint))));
  });
}

std::vector<Difference> ConfigChanges::of_training() const {
  std::vector<Difference> changes;
  std::ranges::copy_if(all_, std::back_inserter(changes), [](const Difference& change) {
    const auto is_under = [&](const Strings& keys) {
      return std::ranges::any_of(keys, [&](const std::string& key) { return change.is_under(key); });
    };
    return is_under({"model", "training", "lora", "optimizer", "lr_scheduler", "mup", "debug.seed"}) &&
           !is_under({"model.flavor", "model.hf_assets_path", "training.local_batch_size", "training.loss_chunk_tokens",
                      "training.memory_limit_gib", "lora.base_path"});
  });
  return changes;
}

void ConfigChanges::require_meant(bool is_own) const {
  if (had_adapters_ && !has_adapters_) {
    throw CheckpointMisfit(checkpoint_.string(),
                           " holds only LoRA's adapters. To go on with them, give the config the ",
                           "run's section `lora`. To train the whole model, export it, and start from the export.");
  }
  if (is_own && !had_adapters_ && has_adapters_) {
    throw CheckpointMisfit(checkpoint_.string(), " is of a run without LoRA. To train adapters on it, name it in ",
                           "checkpoint.initial_load_path, and use another job.dump_folder.");
  }
  std::vector<Difference> refused = of_training();
  std::erase_if(refused, [&](const Difference& d) {
    return !(d.is_under("model") || (d.is_under("lora") && had_adapters_)) || options_.allows_change_of(d.key);
  });
  if (!refused.empty()) {
    Strings words;
    for (const Difference& change : refused) words.push_back(change.key.substr(change.key.find('.') + 1));
    throw CheckpointMisfit(checkpoint_.string(), " holds another model (", to_string(refused), "). ",
                           is_own ? "For a new run, use another job.dump_folder" : "Give the model its options",
                           ". If the change is meant, and changes no tensor's shape, set checkpoint.allow_changes: [",
                           join(words), "].");
  }
  const auto start = std::ranges::find(all_, "checkpoint.initial_load_path", &Difference::key);
  if (!is_own || start == all_.end() || options_.initial_load_path.empty() || options_.allows_change_of(start->key))
    return;
  throw CheckpointMisfit(checkpoint_.string(), " is of a run that started from other weights (", start->to_string(),
                         "). To start from the new ones, use another job.dump_folder. To go on with this run, set ",
                         "checkpoint.allow_changes: [initial_load_path].");
}

std::string to_string(const std::vector<Difference>& changes) {
  Strings lines;
  for (const Difference& change : changes) lines.push_back(change.to_string());
  return join(lines, "; ");
}

}  // namespace rhea
