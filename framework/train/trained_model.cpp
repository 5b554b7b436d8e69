#include "rhea/framework/train/trained_model.h"

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>

#include "rhea/framework/hugging_face/import.h"

namespace rhea {

std::optional<CheckpointReader> find_checkpoint(const Options& options) {
  const CheckpointOptions& checkpoint = options.checkpoint;
  const CheckpointFolder folder(options.checkpoint_folder());
  if (const auto own = folder.find(checkpoint.load_step)) return CheckpointReader(*own);
  if (checkpoint.initial_load_in_hf) return std::nullopt;
  if (!checkpoint.initial_load_path.empty()) return CheckpointReader(checkpoint.initial_checkpoint());
  throw InputError("there is no checkpoint in ", quote(folder.path().string()),
                   ". Train with --checkpoint.enable, or set job.dump_folder or checkpoint.initial_load_path.");
}

void SamplingOptions::describe(Schema& s) {
  s.field("max_new_tokens", max_new_tokens, "Tokens to generate").at_least(0);
  s.field("temperature", temperature, "Divides the logits; 0 takes the likeliest token").at_least(0);
  s.field("top_k", top_k, "Draw from this many of the likeliest tokens; 0 means all").at_least(0);
}

struct TrainedModel::Loaded {
  explicit Loaded(const Options& options);

  Tensor hidden_states(std::span<const int64_t> ids) const;

  std::shared_ptr<CompileBackend> compiler;
  Context context;
  std::unique_ptr<Model> model;
};

TrainedModel::Loaded::Loaded(const Options& options) : compiler(options.compile.backend(std::make_shared<Logger>())) {
  const CompileScope compiling(compiler);
  context.device = choose_device(options.job.device, 0);
  context.dtype = options.training.compute_dtype(context.device.is_cuda());
  context.is_training = false;
  context.seed = options.debug.seed;
  std::optional<CheckpointReader> checkpoint = find_checkpoint(options);
  if (!checkpoint) {
    context.max_length = options.training.seq_len;
    model = options.model.build(context);
    load_hf_weights(options.checkpoint.initial_load_path, options.model.name, *model);
    return;
  }
  const Value run = checkpoint->config();
  context.max_length = Schema::read_known<TrainingOptions>(run.at("training")).seq_len;
  if (const std::string& name = run.at("model").at("name").text;
      std::ranges::count(model_registry().names(), name) == 0)
    throw InputError("the checkpoint's model ", quote(name), " is not built in. Name its library in job.plugins.");
  model = Schema::read_known<ModelOptions>(run.at("model")).build(context);
  checkpoint->load_evaluated_model(*model);
}

Tensor TrainedModel::Loaded::hidden_states(std::span<const int64_t> ids) const {
  const int64_t count = std::ssize(ids);
  if (count == 0 || count > context.max_length)
    throw InputError("the prompt has ", count, " tokens, and the model takes 1 to ", context.max_length);
  if (std::ranges::min(ids) < 0 || std::ranges::max(ids) >= model->head().vocab_size())
    throw InputError("the prompt has an id outside model.vocab_size ", model->head().vocab_size());
  // cuDNN plans each new length, so a GPU sees only a few. The causal mask hides the padding.
  const int64_t length = context.device.is_cuda() ? std::min(round_up(count, 256), context.max_length) : count;
  const Tensor tokens = at::zeros({1, length}, at::kLong);
  std::ranges::copy(ids, tokens.data_ptr<int64_t>());
  const at::NoGradGuard no_grad;
  const CompileScope compiling(compiler);
  return model->forward({tokens.to(context.device)}).narrow(0, 0, count);
}

TrainedModel::TrainedModel(const Options& options) : loaded_(std::make_shared<Loaded>(options)) {}

int64_t TrainedModel::vocab_size() const { return loaded_->model->head().vocab_size(); }

Tensor TrainedModel::logits(std::span<const int64_t> ids) const {
  return loaded_->model->head().logits(loaded_->hidden_states(ids)).cpu();
}

void TrainedModel::generate(Shape ids, const SamplingOptions& sampling, int64_t limit,
                            const std::function<void(int64_t)>& emit) const {
  const at::Generator generator = at::detail::createCPUGenerator(loaded_->context.seed);
  limit = std::min(limit, vocab_size());
  for (int64_t i = 0; i < sampling.max_new_tokens; ++i) {
    const Tensor last =
        loaded_->hidden_states(std::span(ids).last(std::min(std::ssize(ids), loaded_->context.max_length)))
            .slice(0, -1);
    const Tensor scores = loaded_->model->head().logits(last)[0].slice(0, 0, limit).to(at::kCPU, at::kDouble);
    if (!scores.isfinite().all().item<bool>()) throw Error("the model's logits are not finite");
    const auto [best, candidates] = scores.topk(sampling.top_k > 0 ? std::min(sampling.top_k, limit) : limit);
    const int64_t place =
        sampling.temperature == 0
            ? 0
            : ((best - best[0]) / sampling.temperature).exp().multinomial(1, false, generator).item<int64_t>();
    emit(ids.emplace_back(candidates[place].item<int64_t>()));
  }
}

}  // namespace rhea
