#include "rhea/framework/job/options.h"

#include <regex>

#include "rhea/framework/base/plugin.h"
#include "rhea/framework/hugging_face/export.h"
#include "rhea/framework/hugging_face/peft.h"
#include "rhea/framework/nn/matmul/float8.h"
#include "rhea/framework/torchtitan/translate.h"

namespace rhea {
namespace {

constexpr int64_t kMostTokensPerStep = INT32_MAX;  // On one rank.

constexpr std::string_view kMicrobatchKey = "parallelism.pipeline_parallel_microbatch_size";

/// `size_key` is the option that gives the `sequences`.
void check_divisible(std::string_view size_key, int64_t sequences, std::string_view section, int64_t length,
                     const ParallelDims& dims) {
  const int cp = dims.cp.size();
  if (cp > 1 && length % (int64_t{2} * cp) != 0) {
    throw InputError("parallelism.context_parallel_degree ", cp, " cuts a sequence into ", 2 * cp, " chunks, so ",
                     section, ".seq_len ", length, " must be a multiple of ", 2 * cp);
  }
  if (sequences * length / cp % dims.tp.size() == 0) return;
  throw InputError("parallelism.tensor_parallel_degree ", dims.tp.size(),
                   " must divide the tokens of a pass: ", size_key, " ", sequences, " x ", section, ".seq_len ", length,
                   cp > 1 ? str(" / context_parallel_degree ", cp) : "");
}

/// Reads a section ahead of the others, which depend on it. job.callbacks must wait until the plugins are loaded.
template <class Section>
Section read_ahead(const Value& root, const fs::path& folder, const std::string& name) {
  Section section;
  const Value* found = root.find(name);
  if (found == nullptr) return section;
  Value given = *found;
  if (name == "job") std::erase_if(given.items, [](const Value& item) { return item.key == "callbacks"; });
  Schema::read(given, [&](Schema& s) { section.describe(s); }, name, folder);
  return section;
}

/// Only job.plugins is read here, since the rest of the section may still have torchtitan's keys.
void load_plugins(const Config& config) {
  const Value* job = config.root().find("job");
  if (job == nullptr) return;
  Strings plugins;
  const auto describe = [&](Schema& s) {
    s.inherit(*job);
    s.path("plugins", plugins, "");
  };
  Schema::read({}, describe, "job", config.folder());
  for (const std::string& plugin : plugins) load_plugin(plugin);
}

std::string text_of(const Value& root, const char* section, const char* key) {
  const Value* value = root.find(section) == nullptr ? nullptr : root.find(section)->find(key);
  return value == nullptr ? "" : value->text;
}

/// A plugin's model, optimizer or back end may use any word that torchtitan does.
bool is_a_plugins(const Value& root, const std::string& key) {
  const std::string model = lowercase(text_of(root, "model", "name"));
  return (key.starts_with("model.") && (model_registry().is_users(model) || model == kAnyFamily)) ||
         (key.starts_with("optimizer.") && optimizer_registry().is_users(text_of(root, "optimizer", "name"))) ||
         (key == "compile.backend" && compile_backends().is_users(text_of(root, "compile", "backend")));
}

/// Replaces a name on the Hugging Face Hub, OWNER/MODEL, by its folder in the local cache. A local folder OWNER comes
/// first. If that fails, it returns the reason: a run that resumes, or that does not export, can do without.
std::string download(std::string& path, const std::string& what, bool with_weights) {
  static const std::regex name(R"(\w[\w.-]{0,95}/\w[\w.-]{0,95})");
  if (!std::regex_match(path, name) || fs::exists(fs::path(path).parent_path())) return "";
  try {
    const std::optional<PythonHooks>& hooks = python_hooks();
    if (!hooks) throw InputError(needs_python("A name on the Hub"));
    path = hooks->download(path, with_weights);
    return "";
  } catch (const InputError& error) {
    return str(what, " ", quote(path), " is not a folder. ", error.what());
  }
}

std::string download(Value& root, const char* section, const char* key, bool with_weights) {
  Value* value = root.find(section) == nullptr ? nullptr : root.find(section)->find(key);
  return value == nullptr ? "" : download(value->text, str(section, ".", key), with_weights);
}

/// The folder of the model under peft's adapters: lora.base_path, or else the one that they name.
std::string base_under(const fs::path& adapters, const Value& root, const fs::path& folder) {
  std::string base;
  const auto describe = [&](Schema& s) {
    if (const Value* lora = root.find("lora")) s.inherit(*lora);
    s.path("base_path", base, "");
  };
  Schema::read({}, describe, "lora", folder);
  if (base.empty()) base = peft_base(adapters);
  const std::string what = str("the base of ", adapters.string(), ",");
  const std::string failure = download(base, what, /*with_weights=*/true);
  if (fs::is_directory(base)) return fs::absolute(base);
  throw InputError(failure.empty() ? str(what, " ", quote(base), " is not a folder.") : failure,
                   " Name its folder, or its name on the Hub, in lora.base_path.");
}

struct Imported {
  Value model;                 ///< Its options, which also displace any flavor.
  std::string adapters, base;  ///< If the folder is peft's.
  Value lora;                  ///< If the folder has gone: the run's own section, which may have come from it.
};

/// If the run starts from Hugging Face.
Imported imported_model(Value& root, const fs::path& folder, const std::string& asked) {
  if (!read_ahead<CheckpointOptions>(root, folder, "checkpoint").initial_load_in_hf) return {};
  const std::string failure = download(root, "checkpoint", "initial_load_path", /*with_weights=*/true);
  const auto checkpoint = read_ahead<CheckpointOptions>(root, folder, "checkpoint");
  if (Value* model = root.find("model"))
    std::erase_if(model->items, [](const Value& item) { return item.key == "name" || item.key == "flavor"; });
  const fs::path own = fs::path(read_ahead<JobOptions>(root, folder, "job").dump_folder) / checkpoint.folder;
  if (fs::is_directory(checkpoint.initial_load_path) || CheckpointFolder(own).steps().empty()) {
    if (!failure.empty()) throw InputError(failure);
    const std::string& source = checkpoint.initial_load_path;
    if (!is_peft_folder(source)) return {hf_model_options(source, asked)};
    const std::string base = base_under(source, root, folder);
    return {hf_model_options(base, asked), source, base};
  }
  const CheckpointReader saved = open_checkpoint_at(own, "checkpoint.folder");  // The source has gone since.
  Value model = saved.config().at("model");
  std::erase_if(model.items,
                [](const Value& item) { return item.key == "hf_assets_path" || item.key == "trust_remote_code"; });
  return {.model = model, .lora = saved.manifest().base ? saved.config().at("lora") : Value()};
}

}  // namespace

void JobOptions::describe(Schema& s) {
  s.field("dump_folder", dump_folder, "Where the run writes");
  s.require(!dump_folder.empty(), "dump_folder", "must name a folder");
  s.path("plugins", plugins,
         "Shared libraries that add models, optimizers, callbacks or compile back ends; .py files with models or "
         "optimizers");
  s.field("description", description, "Shown in the log");
  s.field("print_config", print_config, "Log the resolved config");
  s.field("time_limit_minutes", time_limit_minutes, "Save and stop this long after the start; null is never").above(0);
  s.choice("device", device,
           {{"auto", DeviceChoice::kAuto}, {"cpu", DeviceChoice::kCpu}, {"cuda", DeviceChoice::kCuda}},
           "`auto` follows the variable RHEA_DEVICE if it is set, and otherwise takes a GPU if there is one");
  const char* variable = std::getenv("RHEA_DEVICE");
  const std::string wanted = lowercase(variable != nullptr ? variable : "");
  if (device != DeviceChoice::kAuto || wanted.empty() || wanted == "auto") return;
  if (wanted != "cpu" && wanted != "cuda")
    throw InputError("RHEA_DEVICE must be auto, cpu or cuda, but is ", quote(variable));
  device = wanted == "cpu" ? DeviceChoice::kCpu : DeviceChoice::kCuda;
}

void TrainingOptions::describe(Schema& s) {
  constexpr int kMost = 1 << 24;
  data.describe(s);
  s.field("shuffle", data.shuffle, "Visit the samples in a new random order each epoch");
  s.field("data_seed", data_seed, "Decides that order; null means debug.seed").at_least(0);
  documents.describe(s);
  s.field("local_batch_size", local_batch_size, "Sequences in one forward pass of a data-parallel rank")
      .between(1, kMost);
  s.field("global_batch_size", global_batch_size,
          "Sequences in a step, accumulated over as many passes as needed; -1 means one pass")
      .between(-1, kMost);
  s.require(global_batch_size != 0, "global_batch_size", "must be -1 or at least 1, but is 0");
  s.field("batch_size_ramp", batch_size_ramp, "Up to each of these steps, a step has only that many sequences")
      .between(1, kMost);
  s.require(std::ranges::is_sorted(batch_size_ramp.points, {}, &Ramp::Point::value), "batch_size_ramp",
            "must not fall");
  s.field("seq_len", seq_len, "Tokens in a sequence").between(1, kMost);
  s.field("steps", steps, "Optimizer steps").between(1, INT32_MAX);
  s.list(
      "skip_data", "A list of `{first, last}`: at step `first`, pass over the samples of those steps",
      [&](Schema& entry) {
        DataSkip& skip = data_skips.emplace_back();
        entry.field("first", skip.first, "A step").between(0, INT32_MAX);
        entry.require(skip.first > 0, "first", "must be a step, from 1 on");
        skip.last = skip.first;
        entry.field("last", skip.last, "By default the same step").between(static_cast<double>(skip.first), INT32_MAX);
      });
  spikes.describe(s);
  s.field("freeze", freeze, "Regular expressions for the parameters that are not trained");
  s.field("max_norm", max_norm, "Clip the gradient to this global norm; 0 is off").in_fp32().at_least(0);
  s.choice("mixed_precision_param", precision,
           {{"auto", std::nullopt}, {"bfloat16", at::kBFloat16}, {"float16", at::kHalf}, {"float32", at::kFloat}},
           "Dtype of activations and of the weights in use; `auto` is bfloat16 on a GPU and float32 on the CPU");
  s.field("float8", float8, "Multiply in E4M3 in the blocks' linear layers and experts; the CPU only imitates it");
  s.require(!float8 || precision != at::kHalf, "float8", "needs mixed_precision_param bfloat16");
  s.field("float8_head", float8_head, "With `float8`, multiply in FP8 in the head too");
  s.require(!float8_head || float8, "float8_head", "needs float8");
  s.choice("gradient_dtype", gradient_dtype,
           {{"auto", std::nullopt}, {"float32", at::kFloat}, {"bfloat16", at::kBFloat16}},
           "Of the blocks' matrix gradients. `auto` is bfloat16 if nothing is added to them: on one rank, in one pass, "
           "and used once in it. `bfloat16` also keeps sums so, rounded stochastically.");
  s.choice("mixed_precision_reduce", reduce_dtype, {{"float32", at::kFloat}, {"bfloat16", at::kBFloat16}},
           "Dtype in which data-parallel ranks sum their gradients; gradient_dtype is that of the sum over passes");
  std::string fp32 = "float32";
  s.choice("dtype", fp32, {fp32}, "Dtype of the master weights; optimizer.master_bits makes them smaller");
  s.field("enable_cpu_offload", enable_cpu_offload,
          "Keep the master weights and the optimizer's state in pinned host memory");
  s.field("loss_chunk_tokens", loss_chunk_tokens,
          "Tokens whose logits exist at one time; 0 chooses by the vocabulary's size")
      .between(0, kMost);
  s.field("z_loss", z_loss, "Weight of the squared log-sum-exp of the logits, which is logged as `z_loss`")
      .in_fp32()
      .at_least(0);
  s.field(
       "memory_limit_gib", memory_limit_gib,
       "What a rank's tensors may take, for the options that are `auto`; null is 85% of the GPU, less NCCL's buffers")
      .above(0);
}

// The rest is for the CUDA context and the allocator's slack.
double TrainingOptions::memory_limit(double device_bytes, double nccl_bytes) const {
  constexpr double kUsable = 0.85;
  return memory_limit_gib ? *memory_limit_gib * 0x1p30 : kUsable * device_bytes - nccl_bytes;
}

BatchPlan TrainingOptions::batch_plan(const ParallelDims& dims) const {
  const int64_t pass = local_batch_size * dims.batch.size();
  if (global_batch_size > 0 && global_batch_size % pass != 0) {
    throw InputError("training.global_batch_size ", global_batch_size,
                     " must be a multiple of training.local_batch_size ", local_batch_size, " x ", dims.batch.size(),
                     " data-parallel ranks = ", pass);
  }
  check_divisible("training.local_batch_size", local_batch_size, "training", seq_len, dims);
  const BatchPlan plan{global_batch_size > 0 ? global_batch_size / pass : 1, local_batch_size, seq_len};
  for (const auto& [step, sequences] : batch_size_ramp.points) {
    const int64_t full = plan.micro_batches * pass;
    if (std::fmod(sequences, pass) == 0 && sequences <= static_cast<double>(full)) continue;
    throw InputError("training.batch_size_ramp has ", sequences, " sequences up to step ", step,
                     ". That must be a multiple of training.local_batch_size ", local_batch_size, " x ",
                     dims.batch.size(), " data-parallel ranks, and at most the ", full,
                     " of training.global_batch_size.");
  }
  if (plan.samples_per_rank() * seq_len > kMostTokensPerStep) {
    throw InputError("a step has ", with_commas(plan.samples_per_rank() * seq_len),
                     " tokens on each rank; the limit is ", with_commas(kMostTokensPerStep),
                     ". Reduce the batch size or training.seq_len.");
  }
  return plan;
}

void MetricsOptions::describe(Schema& s) {
  s.field("log_freq", log_freq, "Log every this many steps, and the first and last").at_least(1);
  s.field("enable_tensorboard", enable_tensorboard, "Also write TensorBoard events");
  s.field("save_tb_folder", save_tb_folder, "Where they go, inside job.dump_folder unless the path is absolute");
  s.field("enable_wandb", enable_wandb, "Also log to Weights & Biases; it needs the Python package");
  s.field("activation_rms", activation_rms, "Log the root mean square of each block's output");
  norms.describe(s);
}

void DebugOptions::describe(Schema& s) {
  s.field("seed", seed, "Decides the initial weights, and by default the order of the samples").at_least(0);
  s.field("deterministic", deterministic, "Use only kernels that repeat bit for bit; attention is then slower");
  s.field("collective_delay_ms", collective_delay_ms,
          "Start each collective up to this late, at random, to expose code that does not wait for one")
      .between(0, 1000);
}

Options::Options(const Config& config) {
  load_plugins(config);
  torchtitan::Translation translation =
      torchtitan::translate(config, [&](const std::string& key) { return is_a_plugins(config.root(), key); });
  read_with_all_errors(std::move(translation.config), std::move(translation.errors), [&](const Value& root) {
    *this = Options();  // What an earlier attempt has read must not become a default.
    read(root, config.folder());
  });
  notes.insert(notes.begin(), translation.notes.begin(), translation.notes.end());
  needs = std::move(translation.needs);
  if (metrics.enable_wandb && !python_hooks())
    needs.push_back(needs_python("metrics.enable_wandb") + " Or set that key to false.");
}

bool Options::trusts_remote_code() const { return rhea::trusts_remote_code(parse_resolved(resolved, "the config")); }

void Options::require_ready() const {
  if (!needs.empty()) throw InputError(join(needs, "\n"));
}

void Options::read(Value root, const fs::path& folder) {
  const std::string asked = lowercase(text_of(root, "model", "name"));
  if (asked == kAnyFamily && !python_hooks()) throw InputError(needs_python(str("model.name: ", kAnyFamily)));
  if (const std::string failure = download(root, "model", "hf_assets_path", /*with_weights=*/false); !failure.empty())
    notes.push_back(failure);
  if (const std::string failure = download(root, "lora", "base_path", /*with_weights=*/true); !failure.empty())
    throw InputError(failure);
  const Imported imported = imported_model(root, folder, asked);
  const auto describe = [&](Schema& s) {
    s.section("job", [&](Schema& inner) {
      job.describe(inner);
      callbacks = describe_callbacks(inner);
    });
    s.section("model", [&](Schema& inner) {
      inner.inherit(imported.model);
      model.describe(inner);
    });
    s.section("training", training);
    s.section("lora", [&](Schema& inner) {
      inner.inherit(imported.lora);
      if (!imported.adapters.empty())
        inner.inherit(peft_options(imported.adapters, imported.base, model, training.seq_len));
      lora.describe(inner);
    });
    s.section("optimizer", optimizer);
    s.section("lr_scheduler", lr_scheduler);
    s.section("mup", [&](Schema& inner) { mup.describe(inner, s.resolved().at("model")); });
    s.section("grad_scaler", grad_scaler);
    s.section("parallelism", parallelism);
    s.section("activation_checkpoint", activation_checkpoint);
    s.section("compile", compile);
    s.section("checkpoint", checkpoint);
    s.section("validation", validation);
    s.section("metrics", metrics);
    s.section("profiling", profiling);
    s.section("comm", comm);
    s.section("debug", debug);
  };
  const Schema schema = Schema::read(root, describe, "", folder);
  if (model.name == kAnyFamily && asked != kAnyFamily)
    notes.push_back(
        str("The imported family is not built in, so it runs on transformers' code (model.name: ", kAnyFamily, ")"));
  optimizer.derive_schedules(lr_scheduler, training.steps);
  if (const Value* section = root.find("checkpoint"); section != nullptr && section->find("load_step") != nullptr)
    checkpoint.is_load_step_an_override = section->at("load_step").is_override;
  if (job.time_limit_minutes && !checkpoint.resumes())
    throw InputError("job.time_limit_minutes needs checkpoint.enable, or the next launch would start afresh");
  if (optimizer.ema.horizon && training.steps >= 1 << 24)
    throw InputError("optimizer.ema needs fewer than 16,777,216 training.steps, since the device counts them in fp32");
  if (lora.is_on() && mup.base)
    throw InputError("mup.base cannot go with lora.rank, as it scales a model's first weights");
  docs = schema.docs();
  resolved = to_yaml(schema.resolved());
  if (checkpoint.last_save_in_hf) check_exportable(schema.resolved().at("model"));
}

BatchPlan Options::batch_plan(const ParallelDims& dims) const {
  const BatchPlan passes = training.batch_plan(dims);
  if (dims.pp.size() == 1) return passes;
  const int64_t size = parallelism.pipeline.microbatch_size;
  if (passes.size % size != 0)
    throw InputError(kMicrobatchKey, " ", size, " must divide training.local_batch_size ", passes.size);
  check_divisible(kMicrobatchKey, size, "training", passes.length, dims);
  return {passes.samples_per_rank() / size, size, passes.length};
}

BatchPlan Options::batch_plan_at(int64_t step, const ParallelDims& dims) const {
  BatchPlan plan = batch_plan(dims);
  const std::vector<Ramp::Point>& ramp = training.batch_size_ramp.points;
  if (const auto stage = std::ranges::lower_bound(ramp, step, {}, &Ramp::Point::step); stage != ramp.end())
    plan.micro_batches = std::llround(stage->value) / dims.batch.size() / plan.size;
  return plan;
}

int64_t Options::samples_at(int64_t step, const ParallelDims& dims) const {
  return batch_plan_at(step, dims).samples_per_rank() * dims.batch.size();
}

int64_t Options::samples_skipped_at(int64_t step, const ParallelDims& dims) const {
  int64_t samples = 0;
  for (const auto& [first, last] : training.data_skips) {
    for (int64_t skipped = first; first == step && skipped <= last; ++skipped) samples += samples_at(skipped, dims);
  }
  return samples;
}

fs::path Options::last_checkpoint_folder() const {
  const fs::path run = job.dump_folder;
  try {
    const Value config = parse_resolved(read_text(run / "config.yaml", INT64_MAX), "config.yaml");
    const Value* section = config.find("checkpoint");
    if (const Value* folder = section != nullptr ? section->find("folder") : nullptr) return run / folder->text;
  } catch (const InputError&) {  // NOLINT(bugprone-empty-catch): no run has written its config there.
  }
  return checkpoint_folder();
}

Context Options::training_context(const ParallelDims& dims, at::Device device, at::ScalarType dtype) const {
  using Dispatch = ExpertDispatchOptions::Mode;
  const BatchPlan passes = batch_plan(dims);
  LayerOptions layers{.z_loss = training.z_loss,
                      .loss_chunk_tokens = training.loss_chunk_tokens,
                      .logs_activation_rms = metrics.activation_rms,
                      .compiles_blocks = device.is_cuda() ? compile.blocks != Toggle::kOff
                                                          : device.is_cpu() && compile.blocks == Toggle::kOn,
                      .pass_tokens = passes.size * passes.length / dims.cp.size(),
                      .tensor_chunks = parallelism.tensor_chunks,
                      .expert_dispatch = parallelism.dispatch,
                      .expert_kept_load = parallelism.expert_kept_load,
                      .master_bits = optimizer.master_bits,
                      .offloads = training.enable_cpu_offload,
                      .sums_in_bf16 = training.gradient_dtype == at::kBFloat16,
                      .reduce_dtype = training.reduce_dtype};
  if (layers.expert_dispatch.mode == Dispatch::kAuto && compile.cuda_graph == Toggle::kOn)
    layers.expert_dispatch.mode = Dispatch::kFixed;  // Only that can be captured.
  const bool is_summed = dims.world.size() > 1 || passes.micro_batches > 1;
  if (dtype == at::kBFloat16) {
    layers.matrix_gradient_dtype = training.gradient_dtype.value_or(is_summed ? at::kFloat : dtype);
  } else if (layers.sums_in_bf16 || layers.master_bits < 32) {
    throw InputError(
        layers.sums_in_bf16 ? "training.gradient_dtype bfloat16" : str("optimizer.master_bits ", layers.master_bits),
        " needs training.mixed_precision_param bfloat16, but this run computes in ", c10::getDtypeNames(dtype).first);
  }
  return {.dims = dims,
          .device = device,
          .dtype = dtype,
          .seed = static_cast<uint64_t>(debug.seed),
          .max_length = std::max(training.seq_len, validation.seq_len.value_or(0)),
          .training_length = training.seq_len,
          .watches_scores = optimizer.qk_clip.threshold.has_value(),
          .layers = layers,
          .tuning = {training.freeze, lora}};
}

std::shared_ptr<Recipe> Options::recipe(const ParallelDims& dims) const {
  if (!training.float8) return plain_recipe();
  const std::shared_ptr<Recipe> recipe = float8_recipe(training.float8_head);
  if (const BatchPlan pass = batch_plan(dims);
      pass.size * pass.length / dims.cp.size() / dims.tp.size() % recipe->token_multiple() != 0) {
    throw InputError("training.float8 needs each TP or CP rank's share of a pass to be a multiple of ",
                     recipe->token_multiple(), " tokens, but a pass has ", pass.size, " x ", pass.length);
  }
  return recipe;
}

StageOptions Options::stage_options() const {
  return {activation_checkpoint, parallelism.reshard_after_forward, compile.buckets_blocks(),
          parallelism.gathers_float8};
}

BatchPlan Options::validation_pass(const ParallelDims& dims) const {
  const BatchPlan pass{1, validation.local_batch_size.value_or(training.local_batch_size),
                       validation.seq_len.value_or(training.seq_len)};
  check_divisible("validation.local_batch_size", pass.size, "validation", pass.length, dims);
  if (dims.pp.size() > 1)
    check_divisible(kMicrobatchKey, parallelism.pipeline.microbatch_size, "validation", pass.length, dims);
  return pass;
}

}  // namespace rhea
