// rhea check: short runs of one config that must agree, each in processes of its own.
#include <ATen/ATen.h>

#include <iostream>

#include "commands.h"
#include "job.h"
#include "rhea/framework/base/json.h"
#include "rhea/framework/checkpoint/reader.h"
#include "rhea/framework/inference/trained_model.h"
#include "rhea/framework/plan/plan.h"

namespace rhea::cli {
namespace {

constexpr int kHalfway = 3, kSteps = 6;

/// Sums are taken in another order on another mesh, and optimizers amplify the difference where a gradient is near
/// zero.
constexpr double kMeshTolerance = 0.02;

Tensor read_whole(CheckpointReader& checkpoint, const std::string& name) {
  const Shape& shape = checkpoint.manifest().tensors.at(name).type.shape;
  Tensor tensor = at::empty(shape, at::kDouble);
  checkpoint.read(name, Box::whole(shape), tensor);
  return tensor;
}

/// Stochastic rounding would magnify the last bits, in which meshes differ.
Value with_fp32_state(Value config) {
  if (config.key == "state_dtype" || config.key == "gradient_dtype") config.text = "float32";
  if (config.key == "master_bits") config.text = "32";
  for (Value& item : config.items) item = with_fp32_state(std::move(item));
  return config;
}

class Checker {
 public:
  explicit Checker(const Options& options)
      : options_(options),
        scratch_(next_numbered(fs::path(options.job.dump_folder) / "check")),
        context_{.device = at::kMeta, .max_length = options.training.seq_len},
        outline_(options.model.build(context_)) {
    fs::create_directories(scratch_);
    write_durably(scratch_ / "config.yaml", options.resolved);
    write_durably(scratch_ / "fp32.yaml", to_yaml(with_fp32_state(parse_yaml(options.resolved, "config"))));
  }

  bool run() {
    const Strings fp32{"--job.config_file=" + (scratch_ / "fp32.yaml").string(),
                       "--training.local_batch_size=1",
                       "--training.mixed_precision_param=float32",
                       "--training.float8=false",
                       "--training.float8_head=false",
                       "--activation_checkpoint.mode=none",
                       "--activation_checkpoint.offload_inputs=false"};
    train_reference("alone", fp32);
    const auto compare = [&](const std::string& title, const std::string& run, int ranks, Strings overrides) {
      overrides.insert(overrides.begin(), fp32.begin(), fp32.end());
      if (const std::string obstacle = why_not(run, ranks, overrides); !obstacle.empty()) {
        skip(title, obstacle);
      } else {
        judge(title, "alone", run, ranks, overrides, kMeshTolerance);
      }
    };
    for (const std::string degree : {"data_parallel_shard", "tensor_parallel", "context_parallel", "expert_parallel"})
      compare(str("sharded as on one rank (", degree, "_degree 2)"), degree, 2,
              {str("--parallelism.", degree, "_degree=2")});
    Strings pipeline{"--parallelism.pipeline_parallel_degree=2"};
    Strings plain = fp32;
    plain.push_back(pipeline[0]);
    if (!why_not("", 2, plain).empty())  // The config's own schedule may need more layers than there are.
      pipeline.emplace_back("--parallelism.pipeline_parallel_schedule=1F1B");
    compare("pipelined as in one stage (pipeline_parallel_degree 2)", "pipeline", 2, pipeline);
    compare(
        "recomputed as kept (whole blocks)", "recomputed_blocks", 1,
        {"--activation_checkpoint.mode=full", str("--activation_checkpoint.offload_inputs=",
                                                  options_.activation_checkpoint.offload_inputs ? "true" : "false")});
    compare("recomputed as kept (selective_ac_option op)", "recomputed_ops", 1,
            {"--activation_checkpoint.mode=selective", "--activation_checkpoint.selective_ac_option=op"});

    train_reference("eager", {});
    if (choose_device(options_.job.device, 0).is_cuda()) {
      judge("captured as eager", "eager", "captured", 1, {"--compile.cuda_graph=true"}, 0);
    } else {
      skip("captured as eager", "it needs a GPU");
    }
    fs::create_directories(scratch_ / "resumed/checkpoint");
    fs::copy(step_of("eager", kHalfway), step_of("resumed", kHalfway));
    judge("resumed as unbroken", "eager", "resumed", 1, {}, 0);
    judge_documents(fp32);

    if (passed_) fs::remove_all(scratch_);
    if (!passed_) std::cout << "The runs and their logs are in " << scratch_.string() << '\n';
    return passed_;
  }

 private:
  static void skip(const std::string& title, const std::string& reason) {
    std::cout << "skipped  " << title << ": " << reason << '\n';
  }

  fs::path step_of(const std::string& run, int step) const {
    return CheckpointFolder(scratch_ / run / "checkpoint").of_step(step);
  }

  /// The user's config, cut down to a few deterministic steps of two sequences.
  Strings arguments(const std::string& run, const Strings& overrides) const {
    Strings all = split(
        str("--training.steps=", kSteps, " --checkpoint.interval=", kHalfway,
            " --training.local_batch_size=", std::min<int64_t>(options_.training.local_batch_size, 2),
            " --training.global_batch_size=2 --training.batch_size_ramp=[] --lr_scheduler.warmup_steps=2"
            " --debug.deterministic --compile.cuda_graph=false --validation.enable=false "
            "--profiling.enable_profiling=false"
            " --job.time_limit_minutes=null --checkpoint.keep_every=0 --metrics.log_freq=1 "
            "--metrics.enable_tensorboard=false --metrics.enable_wandb=false --metrics.save_tb_folder=tb"
            " --checkpoint.enable --checkpoint.folder=checkpoint --checkpoint.keep_latest_k=0 --checkpoint.load_step=-1"
            " --checkpoint.initial_load_model_only --checkpoint.last_save_model_only=false "
            "--checkpoint.last_save_in_hf=false"
            " --checkpoint.exclude_from_loading=[] --parallelism.data_parallel_replicate_degree=1"
            " --parallelism.data_parallel_shard_degree=-1 --parallelism.tensor_parallel_degree=1"
            " --parallelism.context_parallel_degree=1 --training.mixed_precision_reduce=float32"
            " --parallelism.expert_parallel_degree=1 --parallelism.expert_capacity_factor=null"
            " --parallelism.pipeline_parallel_degree=1 --parallelism.pipeline_parallel_microbatch_size=1"
            " --parallelism.pipeline_parallel_layers_per_stage=null"
            " --parallelism.pipeline_parallel_first_stage_less_layers=0"
            " --parallelism.pipeline_parallel_last_stage_less_layers=0"),
        ' ');
    all.push_back("--job.config_file=" + (scratch_ / "config.yaml").string());
    all.push_back("--job.dump_folder=" + (scratch_ / run).string());
    all.insert(all.end(), overrides.begin(), overrides.end());
    return all;
  }

  std::string why_not(const std::string& run, int ranks, const Strings& overrides) const {
    try {
      const Plan plan = make_plan(Options(Config::from_arguments(arguments("", overrides))), ranks, at::kFloat,
                                  /*with_passes=*/false);
      return run == "expert_parallel" && !plan.has_experts ? "the model has no experts" : "";
    } catch (const InputError& error) {
      return error.what();
    }
  }

  void train(const std::string& run, int ranks, const Strings& overrides) const {
    run_training(arguments(run, overrides), ranks, scratch_ / (run + ".log"));
  }

  /// Runs that change no weight would all agree.
  void train_reference(const std::string& run, const Strings& overrides) const {
    train(run, 1, overrides);
    CheckpointReader earlier(step_of(run, kHalfway));
    CheckpointReader later(step_of(run, kSteps));
    const std::map<std::string, Tensor> buffers = outline_->buffers();  // They may change by themselves.
    for (const auto& [name, entry] : later.manifest().tensors) {
      if (!name.starts_with(kModelPrefix) || buffers.contains(name.substr(kModelPrefix.size()))) continue;
      if (!at::equal(read_whole(earlier, name), read_whole(later, name))) return;
    }
    const bool skipped = read_whole(later, kScalerPrefix + "skipped").item<int>() >= kSteps - kHalfway;
    throw Error("there is nothing to compare, because ", skipped ? "the steps were not finite" : "no weight changed",
                ". The run is in ", (scratch_ / run).string());
  }

  /// The first tensor that differs. A weight's difference is measured against how far it moved in the later steps.
  std::string difference(const std::string& reference, const std::string& run, double tolerance) const {
    CheckpointReader earlier(step_of(reference, kHalfway));
    CheckpointReader expected(step_of(reference, kSteps));
    CheckpointReader actual(step_of(run, kSteps));
    for (const auto& [name, entry] : expected.manifest().tensors) {
      const Tensor wanted = read_whole(expected, name);
      const bool is_weight = name.starts_with(kModelPrefix);
      const auto error = (read_whole(actual, name) - wanted).norm().item<double>();
      const auto size = (is_weight ? wanted - read_whole(earlier, name) : wanted).norm().item<double>();
      if (!(error <= tolerance * size))
        return str(name, " differs by ", error / size, " of its ", is_weight ? "update" : "size");
    }
    return "";
  }

  Json logged_at(const std::string& run, int step) const {
    for (const std::string& line : split(read_text(scratch_ / run / "metrics.jsonl", INT32_MAX), '\n')) {
      if (Json values = Json::parse(line, nullptr, false); values.is_object() && values["step"] == step) return values;
    }
    throw Error("the run logged no step ", step);
  }

  /// The first of the model's losses and metrics that differs. Runs that may drift apart are compared at step 1.
  std::string logged_difference(const std::string& reference, const std::string& run, double tolerance) const {
    const int step = tolerance > 0 ? 1 : kSteps;
    const Json expected = logged_at(reference, step);
    const Json actual = logged_at(run, step);
    Strings names{"loss"};
    for (const ModelMetric* metric : outline_->metrics()) names.push_back(metric->name());
    for (const std::string& name : names) {
      const Json wanted = expected.value(name, Json());
      const Json found = actual.value(name, Json());
      if (found == wanted) continue;
      constexpr double kNoise = 1e-6;  // For a mean that is near zero.
      if (found.is_number() && wanted.is_number() &&
          std::abs(found.get<double>() - wanted.get<double>()) <= tolerance * (std::abs(wanted.get<double>()) + kNoise))
        continue;
      return str("the logged ", name, " of step ", step, " is ", found.dump(), " in place of ", wanted.dump());
    }
    return "";
  }

  void judge(const std::string& title, const std::string& reference, const std::string& run, int ranks,
             const Strings& overrides, double tolerance) {
    std::string problem;
    try {
      train(run, ranks, overrides);
      problem = difference(reference, run, tolerance);
      if (problem.empty()) problem = logged_difference(reference, run, tolerance);
    } catch (const Error& error) {
      problem = error.what();
      // A model may be written for whole sequences, unless its own config shares them.
      if (run == "context_parallel" && options_.parallelism.context == 1) return skip(title, problem);
    }
    report(title, problem);
  }

  /// On the weights of the first run, since some start at zero. A model need not know documents if its data has none.
  void judge_documents(const Strings& fp32) {
    constexpr double kRounding = 1e-5;
    const std::string title = "a document after one as after another";
    std::string problem;
    try {
      const double leak =
          TrainedModel(Options(Config::from_arguments(arguments("alone", fp32)))).leak_between_documents();
      if (!(leak <= kRounding))
        problem = str("its hidden states differ by ", leak, " of their size, so a layer ignores Batch::documents");
    } catch (const std::exception& error) {
      problem = error.what();
    }
    if (!problem.empty() && !has_documents()) return skip(title, "this data has no documents. With them: " + problem);
    report(title, problem);
  }

  bool has_documents() const {
    const TrainingOptions& training = options_.training;
    return training.documents.separator ||
           open_data(training.data, training.seq_len, outline_->head().vocab_size(), /*seed=*/0)->marks_documents();
  }

  void report(const std::string& title, const std::string& problem) {
    passed_ = passed_ && problem.empty();
    std::cout << (problem.empty() ? "ok       " + title : str("FAILED   ", title, ": ", problem)) << '\n';
  }

  const Options& options_;
  fs::path scratch_;
  Context context_;
  std::unique_ptr<Model> outline_;  // It has the names, and no values.
  bool passed_ = true;
};

}  // namespace

void check(Config config) {
  bool is_of_cluster = false;
  take_arguments(config, [&](Schema& s) { s.field("cluster", is_of_cluster, "Test the job's ranks and their links"); });
  if (is_of_cluster) return check_cluster(config);
  std::cout << std::unitbuf;
  const Options options(config);
  options.require_ready();
  if (!Checker(options).run()) throw Error("the check failed");
}

}  // namespace rhea::cli
