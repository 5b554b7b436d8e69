#include "rhea/framework/train/options.h"

namespace rhea {
namespace {

constexpr int64_t kMostTokensPerStep = INT32_MAX;  // On one rank.

void make_absolute(Strings& paths, const std::filesystem::path& config_folder) {
  constexpr std::string_view kMarker = "$CONFIG_DIR";
  for (std::string& path : paths) {
    if (path.starts_with(kMarker)) path = config_folder.string() + path.substr(kMarker.size());
    if (const char* home = std::getenv("HOME"); home != nullptr && path.starts_with("~/")) path = home + path.substr(1);
    std::error_code ignored;  // Opening the file will report what is wrong with it.
    const std::filesystem::path full =
        std::filesystem::weakly_canonical(std::filesystem::absolute(path, ignored), ignored);
    if (!full.empty()) path = full;
  }
}

}  // namespace

void JobOptions::describe(Schema& s) {
  s.field("dump_folder", dump_folder, "Where the run writes");
  s.require(!dump_folder.empty(), "dump_folder", "must name a folder");
  s.field("description", description, "Shown in the log");
  s.field("print_config", print_config, "Log the resolved config");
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
  s.field("local_batch_size", local_batch_size, "Sequences in one forward pass of a data-parallel rank")
      .between(1, kMost);
  s.field("global_batch_size", global_batch_size,
          "Sequences in a step, accumulated over as many passes as needed; -1 means one pass")
      .between(-1, kMost);
  s.require(global_batch_size != 0, "global_batch_size", "must be -1 or at least 1, but is 0");
  s.field("seq_len", seq_len, "Tokens in a sequence").between(1, kMost);
  s.field("steps", steps, "Optimizer steps").between(1, INT32_MAX);
  s.field("max_norm", max_norm, "Clip the gradient to this global norm; 0 is off").at_least(0);
  s.choice("mixed_precision_param", precision,
           {{"auto", std::nullopt}, {"bfloat16", at::kBFloat16}, {"float16", at::kHalf}, {"float32", at::kFloat}},
           "Dtype of activations and of the weights in use; `auto` is bfloat16 on a GPU and float32 on the CPU");
  std::string fp32 = "float32";
  s.choice("mixed_precision_reduce", fp32, {fp32}, "Dtype in which gradients are accumulated and reduced");
  s.choice("dtype", fp32, {fp32}, "Dtype of the master weights");
  s.field("loss_chunk_tokens", loss_chunk_tokens,
          "Tokens whose logits exist at one time; 0 chooses by the vocabulary's size")
      .between(0, kMost);
}

BatchPlan TrainingOptions::batch_plan(const ParallelDims& dims) const {
  const int64_t pass = local_batch_size * dims.batch.size();
  if (global_batch_size > 0 && global_batch_size % pass != 0) {
    throw InputError("training.global_batch_size ", global_batch_size,
                     " must be a multiple of training.local_batch_size ", local_batch_size, " x ", dims.batch.size(),
                     " data-parallel ranks = ", pass);
  }
  if (local_batch_size * seq_len % dims.tp.size() != 0) {
    throw InputError("parallelism.tensor_parallel_degree ", dims.tp.size(),
                     " must divide the tokens of a pass: ", "training.local_batch_size ", local_batch_size,
                     " x training.seq_len ", seq_len);
  }
  const BatchPlan plan{global_batch_size > 0 ? global_batch_size / pass : 1, local_batch_size, seq_len};
  if (plan.samples_per_rank() * seq_len > kMostTokensPerStep) {
    throw InputError("a step has ", with_commas(plan.samples_per_rank() * seq_len),
                     " tokens on each rank; the limit is ", with_commas(kMostTokensPerStep),
                     ". Reduce the batch size or training.seq_len.");
  }
  return plan;
}

void MetricsOptions::describe(Schema& s) {
  s.field("log_freq", log_freq, "Log every this many steps, and the first and last").at_least(1);
  norms.describe(s);
}

void DebugOptions::describe(Schema& s) {
  s.field("seed", seed, "Decides the initial weights and the order of the samples").at_least(0);
  s.field("deterministic", deterministic, "Use only kernels that repeat bit for bit; attention is then slower");
}

Options::Options(const Config& config) {
  const Schema schema = Schema::read(config.root(), [&](Schema& s) {
    s.section("job", job);
    s.section("model", model);
    s.section("training", training);
    s.section("optimizer", optimizer);
    s.section("lr_scheduler", lr_scheduler);
    s.section("grad_scaler", grad_scaler);
    s.section("parallelism", parallelism);
    s.section("activation_checkpoint", activation_checkpoint);
    s.section("compile", compile);
    s.section("metrics", metrics);
    s.section("profiling", profiling);
    s.section("comm", comm);
    s.section("debug", debug);
  });
  docs = schema.docs();

  // The saved config lies in another folder, and may be run from anywhere.
  make_absolute(training.data.paths, config.folder());
  Value values = schema.resolved();
  std::vector<Value>& paths = values.find("training")->find("dataset_path")->items;
  for (size_t i = 0; i < paths.size(); ++i) paths[i].text = training.data.paths[i];
  resolved = to_yaml(values);
}

}  // namespace rhea
