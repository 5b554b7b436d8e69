#include "rhea/framework/hugging_face/lora_base.h"

#include <ATen/ATen.h>

namespace rhea {
namespace {

constexpr std::string_view kAdvice = "Name the folder of the right one in lora.base_path.";

Manifest::Base record_of(const CheckpointReader& checkpoint, const std::string& moved_to) {
  Manifest::Base base = checkpoint.manifest().base.value_or(Manifest::Base());
  if (!moved_to.empty() && !base.is_drawn()) base.path = moved_to;
  return base;
}

void require_present(const Manifest::Base& base) {
  if (fs::is_directory(base.path)) return;
  throw InputError("the checkpoint holds only LoRA's adapters, and their base ", quote(base.path), " is not a folder. ",
                   kAdvice);
}

CheckpointReader open_saved(const Manifest::Base& base) {
  CheckpointReader saved = open_checkpoint_at(base.path, "the adapters' base");
  if (saved.manifest().base) throw InputError(base.path, " holds adapters, and not their base. ", kAdvice);
  return saved;
}

/// A GPU and a CPU draw numbers that differ in their last bits, so between the two only the seed can be compared.
void settle(Manifest::Base& base, int64_t fingerprint, const Context& context) {
  const bool is_drawn_anew = base.is_drawn() && base.seed == context.seed && base.on_gpu != context.device.is_cuda();
  if (base.fingerprint && base.fingerprint != fingerprint && !is_drawn_anew) {
    throw CheckpointMisfit("the adapters were trained on another base than ",
                           base.is_drawn() ? str("the model's first weights. They had debug.seed ", base.seed, ".")
                                           : str(base.path, " holds. ", kAdvice));
  }
  base = {base.path, base.in_hf, context.seed, context.device.is_cuda(), fingerprint};
}

}  // namespace

void prepare_for_inference(Context& context, const CheckpointReader& checkpoint) {
  const std::optional<Manifest::Base>& base = checkpoint.manifest().base;
  context.tuning =
      Tuning::for_inference(base ? Schema::read_known<LoraOptions>(checkpoint.config().at("lora")) : LoraOptions());
  context.first_weights = base && base->is_drawn() ? FirstWeights::kDrawn : FirstWeights::kLoaded;
  if (base) context.seed = base->seed;
}

Manifest::Base load_base(const CheckpointReader& checkpoint, const std::string& moved_to, const Module& model) {
  Manifest::Base base = record_of(checkpoint, moved_to);
  if (base.is_drawn()) return base;
  try {
    require_present(base);
    if (base.in_hf) {
      load_hf_weights(base.path, checkpoint.config().at("model").at("name").text, model);
    } else {
      open_saved(base).load_model(model);
    }
  } catch (const InputError& error) {
    throw CheckpointMisfit(checkpoint.folder().string(), ": ", error.what());
  }
  return base;
}

void confirm_base(Manifest::Base& base, const Module& model) {
  const Context& context = model.context();
  Fingerprint fingerprint(context.device);
  for (const Parameter* parameter : model.parameters()) {
    if (!parameter->is_adapter) fingerprint.add(parameter->name, parameter->master, context.dims.world);
  }
  settle(base, fingerprint.total(context.dims.world), context);
}

// Only the model's own code can draw a base again, so that one is built whole.
BaseReader::BaseReader(const CheckpointReader& checkpoint, const std::string& moved_to, bool may_run_code)
    : record_(record_of(checkpoint, moved_to)) {
  const Value& config = checkpoint.config();
  require_trust(config, may_run_code);
  const auto options = Schema::read_known<ModelOptions>(config.at("model"));
  model_name_ = options.name;
  prepare_for_inference(context_, checkpoint);
  context_.device = record_.is_drawn() ? at::kCPU : at::kMeta;
  context_.max_length = std::stoll(config.at("training").at("seq_len").text);
  model_ = options.build(context_);
}

const Tensor& BaseReader::read(const Parameter& parameter) {
  if (last_ == &parameter) return values_;
  const Shape& shape = parameter.layout().global_shape();
  values_.reset();
  Parameter whole = parameter;
  if (!record_.is_drawn()) {
    require_present(record_);
    whole.master = whole.compute = ShardedTensor::replicated(at::zeros(shape));
    if (record_.in_hf) {
      if (!parameter.init.is_random()) whole.initialise(context_.seed);  // The folder need not have it.
      (imported_ ? *imported_ : imported_.emplace(record_.path, model_name_, *model_)).load(whole);
    } else {
      const std::string name = kModelPrefix + parameter.name;
      (saved_ ? *saved_ : saved_.emplace(open_saved(record_))).load_one(name, whole.master, kAdvice);
    }
  }
  fingerprint_.add(parameter.name, whole.master);
  last_ = &parameter;
  return values_ = whole.master.local();
}

void BaseReader::confirm() { settle(record_, fingerprint_.total(), context_); }

}  // namespace rhea
