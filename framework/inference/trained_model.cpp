#include "rhea/framework/inference/trained_model.h"

#include <ATen/ATen.h>

#include "rhea/framework/data/tokenizer_record.h"
#include "rhea/framework/hugging_face/lora_base.h"
#include "rhea/framework/hugging_face/peft.h"
#include "rhea/framework/hugging_face/tokenizer.h"

namespace rhea {
namespace {

Shape steps_to_read(const CheckpointFolder& folder, const CheckpointOptions& options) {
  if (options.load_step < 0 || !options.is_load_step_an_override) return folder.steps_up_to_current(options.load_step);
  folder.require_step(options.load_step);
  return {options.load_step};
}

/// As in training, checkpoint.skip_damaged goes back to the newest that is sound.
CheckpointReader open_current(const CheckpointFolder& folder, const CheckpointOptions& options) {
  for (size_t skipped = 0;; ++skipped) {
    Shape steps;
    try {
      CheckpointReader reader = open_despite_pruning([&] {
        steps = steps_to_read(folder, options);
        return folder.of_step(steps.at(steps.size() - 1 - skipped));
      });
      if (options.skip_damaged) reader.verify();
      return reader;
    } catch (const CheckpointMisfit&) {
      throw;
    } catch (const InputError&) {
      if (!options.skip_damaged || skipped + 1 >= steps.size()) throw;
    }
  }
}

}  // namespace

std::optional<CheckpointReader> find_checkpoint(const Options& options) {
  const CheckpointOptions& checkpoint = options.checkpoint;
  const CheckpointFolder folder(checkpoint.is_folder_named ? options.checkpoint_folder()
                                                           : options.last_checkpoint_folder());
  if (!steps_to_read(folder, checkpoint).empty()) return open_current(folder, checkpoint);
  if (checkpoint.initial_load_in_hf) return std::nullopt;
  if (!checkpoint.initial_load_path.empty())
    return open_checkpoint_at(checkpoint.initial_load_path, "checkpoint.initial_load_path", checkpoint.folder);
  throw InputError("there is no checkpoint in ", quote(folder.path().string()),
                   ". Name the run's job.dump_folder, or a checkpoint.initial_load_path",
                   fs::exists(folder.path() / "superseded") ? ", such as an earlier run's in superseded/." : ".");
}

SavedWeights::SavedWeights(const Options& options)
    : checkpoint(find_checkpoint(options)),
      path(checkpoint ? checkpoint->folder() : fs::path(options.checkpoint.initial_load_path)),
      model(options.model),
      training(options.training),
      lora_(options.lora) {
  if (!checkpoint) return;
  const Value& run = checkpoint->config();
  const std::string& name = run.at("model").at("name").text;
  if (name == kAnyFamily && !python_hooks()) throw InputError(needs_python("the checkpoint's model"));
  if (std::ranges::count(model_registry().names(), name) == 0)
    throw InputError("the checkpoint's model ", quote(name), " is not built in. Name its library in job.plugins.");
  require_trust(run, options.trusts_remote_code());
  model = Schema::read_known<ModelOptions>(run.at("model"));
  if (!options.model.hf_assets_path.empty()) model.hf_assets_path = options.model.hf_assets_path;
  training = Schema::read_known<TrainingOptions>(run.at("training"));
  data = checkpoint->data_tokenizer();
}

void SavedWeights::prepare(Context& context) const {
  if (checkpoint) return prepare_for_inference(context, *checkpoint);
  context.tuning = Tuning::for_inference(is_peft_folder(path) ? lora_ : LoraOptions());
  context.first_weights = FirstWeights::kLoaded;
}

void SavedWeights::load_into(Model& target) {
  if (!checkpoint) {
    load_hf_or_peft(path, model.name, target);
    if (is_peft_folder(path)) base_ = peft_base_record(path, model.name, lora_.base_path);
    return;
  }
  if (checkpoint->manifest().base) base_ = load_base(*checkpoint, lora_.base_path, target);
  checkpoint->load_evaluated_model(target);
}

void SavedWeights::confirm(const Model& target) {
  if (base_) confirm_base(*base_, target);
}

fs::path SavedWeights::tokenizer_folder() const {
  const auto has_one = [](const fs::path& folder) { return !folder.empty() && fs::exists(folder / "tokenizer.json"); };
  if (has_one(model.hf_assets_path)) return model.hf_assets_path;
  return has_one(data.folder) ? data.folder : "";
}

struct TrainedModel::Loaded {
  explicit Loaded(const Options& options);

  std::shared_ptr<CompileBackend> compiler;
  Context context;
  std::unique_ptr<Model> model;
  fs::path assets;
  std::set<int64_t> data_end_ids;
  std::string cache_obstacle;
};

TrainedModel::Loaded::Loaded(const Options& options) : compiler(options.compile.backend(std::make_shared<Logger>())) {
  const CompileScope compiling(compiler);
  SavedWeights weights(options);
  assets = weights.model.hf_assets_path;
  data_end_ids = weights.data.end_ids;
  context.device = choose_device(options.job.device, 0);
  context.dtype = options.training.compute_dtype(context.device.is_cuda());
  context.seed = options.debug.seed;
  weights.prepare(context);
  context.max_length = weights.training.seq_len;
  model = weights.model.build(context);
  weights.load_into(*model);
  weights.confirm(*model);
  if (model_registry().is_users(weights.model.name) || weights.model.name == kAnyFamily)
    cache_obstacle = try_cache(*model);
}

TrainedModel::TrainedModel(const Options& options) : loaded_(std::make_shared<Loaded>(options)) {}

int64_t TrainedModel::vocab_size() const { return loaded_->model->head().vocab_size(); }

Shape TrainedModel::end_ids() const {
  std::set<int64_t> ids = loaded_->data_end_ids;
  if (HfTokenizer::is_in(loaded_->assets)) ids.merge(HfTokenizer(loaded_->assets).end_ids());
  return {ids.begin(), ids.end()};
}

const std::string& TrainedModel::cache_obstacle() const { return loaded_->cache_obstacle; }

double TrainedModel::leak_between_documents() const {
  const int64_t length = std::min<int64_t>(loaded_->context.max_length, 48), cut = (length - 1) / 2;
  const Tensor places = at::arange(length, loaded_->context.options().dtype(at::kLong)).unsqueeze(0);
  const at::NoGradGuard no_grad;
  const CompileScope compiling(loaded_->compiler);
  const auto after = [&](int64_t other_start) {
    PassState evaluation{.is_training = false};
    const PassState::Scope running(evaluation);
    const Tensor tokens = (places * 37 + 1 + (places < cut) * other_start) % vocab_size();
    return loaded_->model->forward({.tokens = tokens, .documents = DocumentBounds(places == cut)})
        .slice(0, cut, length);
  };
  const Tensor first = after(0), second = after(1);
  return ((first - second).norm(2, 1).max() / first.norm(2, 1).max().clamp_min(1e-30)).item<double>();
}

Tensor TrainedModel::logits(std::span<const int64_t> ids) const {
  const CompileScope compiling(loaded_->compiler);
  return loaded_->model->head().logits(hidden_states(*loaded_->model, ids)).cpu();
}

void TrainedModel::generate(Shape ids, const SamplingOptions& sampling, int64_t limit,
                            const std::function<void(int64_t)>& emit) const {
  generate(std::vector<Shape>{std::move(ids)}, sampling, limit, [&](size_t /*prompt*/, int64_t id) { emit(id); });
}

void TrainedModel::generate(const std::vector<Shape>& prompts, const SamplingOptions& sampling, int64_t limit,
                            const EmitId& emit) const {
  const CompileScope compiling(loaded_->compiler);
  sample(*loaded_->model, prompts, sampling, limit, cache_obstacle().empty(), emit);
}

}  // namespace rhea
