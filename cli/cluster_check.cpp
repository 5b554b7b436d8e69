// rhea check --cluster: what to run first on a cluster. Every rank of the job runs it, under any launcher.
#include <ATen/ATen.h>

#include <iomanip>
#include <iostream>
#include <numeric>

#include "commands.h"
#include "failure.h"
#include "rhea/framework/runtime/step_graph.h"
#include "rhea/framework/train/trainer.h"
#include "rhea/version.h"

namespace rhea::cli {
namespace {

/// The user's own model may not fit one rank. This one fits every mesh below, and is in fp32, so that meshes agree
/// closely.
constexpr std::string_view kSmallJob = R"(
model: {dim: 128, n_layers: 4, n_heads: 16, n_kv_heads: 8, vocab_size: 2048}
training: {dataset: random, seq_len: 64, local_batch_size: 2, steps: 4, mixed_precision_param: float32}
optimizer: {lr: 1e-3}
lr_scheduler: {warmup_steps: 1}
parallelism: {tensor_parallel_chunks: 2}
)";

/// Real jobs use other kernels, larger messages and many replays. This one has two layers of a 1B Llama's size. Its
/// rate is so low that rounding does not take two runs apart, and a race or a bad link shows in a step's loss or norm.
const Strings kRealSize{"model.dim=2048",
                        "model.n_layers=2",
                        "model.ffn_dim=8192",
                        "model.vocab_size=32768",
                        "training.seq_len=2048",
                        "training.mixed_precision_param=bfloat16",
                        "parallelism.tensor_parallel_chunks=0",
                        "optimizer.lr=1e-6"};

struct Trial {
  std::string title;
  Strings mesh, model;  // Overrides. Those of the model hold for the run on one rank too.
};

/// All data-parallel ranks read the same samples. The mean gradient is then that of one rank alone, so the reference
/// costs the same for any number of ranks.
class RepeatedSamples final : public DataSource {
 public:
  RepeatedSamples(int64_t per_step, int64_t per_rank, int64_t vocab_size)
      : per_step_(per_step),
        per_rank_(per_rank),
        random_(open_data({.kind = DataOptions::Kind::kRandom}, 0, vocab_size, 0)) {}

  void read(int64_t sample, std::span<int64_t> tokens, std::span<int64_t> labels) const override {
    random_->read(sample / per_step_ * per_rank_ + sample % per_rank_, tokens, labels);
  }

 private:
  int64_t per_step_, per_rank_;
  std::shared_ptr<DataSource> random_;
};

struct MetricsRecorder final : Callback {
  void on_metrics(const StepMetrics& metrics) override {
    values.insert(values.end(), {metrics.loss, metrics.grad_norm});
  }
  std::vector<double> values;
};

std::vector<Trial> trials_for(int ranks) {
  const auto degree = [](const char* name, int value) { return str("parallelism.", name, "_degree=", value); };
  const int inner = std::gcd(ranks, 8);
  std::vector<Trial> trials{{str("shard ", ranks)},
                            {str("shard ", ranks, ", Muon"), {}, {"optimizer.name=muon"}},
                            {str("replicate ", ranks), {degree("data_parallel_replicate", ranks)}}};
  if (ranks % 3 == 0) trials.push_back({"pipeline 3", {degree("pipeline_parallel", 3)}});
  if (inner == 1) return trials;
  if (ranks > 2) trials.push_back({"replicate 2 x shard", {degree("data_parallel_replicate", 2)}});
  trials.push_back(
      {str("TP ", inner, ", recomputed"), {degree("tensor_parallel", inner), "activation_checkpoint.mode=full"}});
  trials.push_back({str("context ", inner), {degree("context_parallel", inner)}});
  trials.push_back({str("EP ", inner),
                    {degree("expert_parallel", inner), "parallelism.expert_dispatch=fixed"},
                    {"model.name=moe", "model.num_experts=8"}});
  trials.push_back({"pipeline 2", {degree("pipeline_parallel", 2)}});
  if (inner == 8) {
    trials.push_back({"pipeline 2 x context 2 x TP 2",
                      {degree("pipeline_parallel", 2), degree("context_parallel", 2), degree("tensor_parallel", 2)}});
  }
  return trials;
}

class ClusterCheck {
 public:
  explicit ClusterCheck(const Options& options)
      : options_(options),
        world_(std::make_shared<World>()),
        launch_(world_->launch()),
        device_(choose_device(options.job.device, launch_.local_rank)) {}

  bool run() {
    if (launch_.world_size == 1)
      throw InputError(
          "rhea check --cluster needs several ranks. Start it with scripts/launch.sh, torchrun, srun or mpirun.");
    if (launch_.rank != 0) report_.setstate(std::ios::badbit);
    world_->join(options_.comm, device_, *quiet_);
    describe_job();
    report_ << "\nEach mesh against one rank, for 4 steps of a small model" << (device_.is_cuda() ? " in a graph" : "")
            << '\n';
    bool passed = true;
    for (const Trial& trial : trials_for(launch_.world_size)) passed = judge(trial) && passed;
    passed = judge_real_size() && passed;
    world_->on_rank_0([&] { fs::remove_all(scratch_); });
    measure_links();
    return passed;
  }

 private:
  void describe_job() {
    const DeviceInfo gpu = device_info(device_);
    const auto tally = [](const Strings& of_each) {
      std::map<std::string, int> counts;
      for (const std::string& text : of_each) ++counts[text];
      Strings lines;
      for (const auto& [text, count] : counts) lines.push_back(str("  ", count, " x ", text));
      return join(lines, "\n");
    };
    per_node_ = std::stoi(
        world_->decide(host_name(), [](const Strings& hosts) { return str(std::ranges::count(hosts, hosts[0])); }));
    const std::string ranks = world_->decide(
        str(gpu.name, ", ", format_bytes(gpu.memory_bytes), "; rhea " RHEA_VERSION ", ", library_versions()), tally);
    report_ << launch_.world_size << " ranks, " << per_node_ << " of them on rank 0's node\n" << ranks << '\n';
    if (world_->ranks_per_gpu() > 1) report_ << "  The ranks share GPUs, so the speeds below mean nothing.\n";
    for (const auto& [name, value] : process_environment()) {
      if (name.starts_with("NCCL_")) report_ << "  " << name << "=" << value << '\n';
    }
  }

  Config config_of(const Strings& overrides, const fs::path& folder) const {
    Config config = Config::from_yaml(std::string(kSmallJob));
    config.set("job.device", device_.is_cuda() ? "cuda" : "cpu").set("job.dump_folder", folder);
    config.set("checkpoint.enable", false);
    config.set("compile.cuda_graph", device_.is_cuda()).set("training.global_batch_size", 4 * launch_.world_size);
    config.set("comm.init_timeout_seconds", options_.comm.init_timeout_seconds);
    config.set("comm.train_timeout_seconds", options_.comm.train_timeout_seconds);
    config.set("debug.collective_delay_ms", options_.debug.collective_delay_ms);
    for (const std::string& override : overrides) config.set(split(override, '=')[0], split(override, '=')[1]);
    return config;
  }

  /// What each parameter has moved by, and under "" the last step's loss and gradient norm.
  std::map<std::string, Tensor> train(const Config& config, const std::shared_ptr<World>& world) const {
    Trainer trainer(config,
                    {.logger = quiet_, .world = world, .on_stall = [](const std::string& why) { fail(why, 1); }});
    std::map<std::string, Tensor> results;
    for (const std::string& name : names_of(trainer.model().parameters())) results[name] = trainer.weight(name);
    reporting_errors([&] { trainer.train(); });
    for (auto& [name, weight] : results) weight = (trainer.weight(name) - weight).cpu();
    results[""] = at::tensor({trainer.metrics().loss, trainer.metrics().grad_norm});
    return results;
  }

  /// Every rank trains the reference itself, so a GPU that computes wrongly shows too.
  const std::map<std::string, Tensor>& reference(Strings model) {
    auto& results = references_[join(model)];
    if (!results.empty()) return results;
    model.push_back(str("training.local_batch_size=", 4 * std::gcd(launch_.world_size, 64)));
    const fs::path folder = scratch_ / str("alone-", launch_.rank);
    results = train(config_of(model, folder), std::make_shared<World>(Launch{.local_rank = launch_.local_rank}));
    fs::remove_all(folder);
    return results;
  }

  bool judge(const Trial& trial) {
    // AdamW amplifies the last bits where a gradient is near zero. It also hides a wrong factor, which the norm shows.
    constexpr double kOfUpdates = 0.02;
    constexpr double kOfMetrics = 1e-3;
    report_ << "  " << std::left << std::setw(32) << trial.title;  // If it hangs, this says where.
    Strings overrides = trial.model;
    overrides.insert(overrides.end(), trial.mesh.begin(), trial.mesh.end());
    const std::map<std::string, Tensor>& expected = reference(trial.model);
    std::string problem;
    for (const auto& [name, actual] : train(config_of(overrides, scratch_ / "mesh"), world_)) {
      const Tensor& wanted = expected.at(name);
      const auto error =
          (name.empty() ? (actual / wanted - 1).norm() : (actual - wanted).norm() / wanted.norm()).item<double>();
      if (problem.empty() && !(error <= (name.empty() ? kOfMetrics : kOfUpdates))) {
        problem =
            str("on rank ", launch_.rank, " (", host_name(), "), ",
                name.empty() ? "the loss or the gradient's norm" : "the update of " + name, " differs by ", error);
      }
    }
    return conclude(problem);
  }

  bool conclude(const std::string& own_problem) {
    const std::string problem = world_->decide(
        own_problem, [](const Strings& all) { return std::ranges::max(all); });  // Any that is not empty.
    report_ << (problem.empty() ? "ok" : "FAILED: " + problem) << '\n';
    return problem.empty();
  }

  /// Each step's loss and gradient norm, [steps, 2].
  Tensor train_real_size(Strings overrides, const std::shared_ptr<World>& world, int data_ranks) const {
    constexpr int64_t kPerRank = 2;
    overrides.insert(overrides.begin(), kRealSize.begin(), kRealSize.end());
    overrides.push_back(str("training.global_batch_size=", kPerRank * data_ranks));
    const bool is_alone = world != world_;
    const fs::path folder = scratch_ / (is_alone ? str("alone-", launch_.rank) : "mesh");
    const auto recorder = std::make_shared<MetricsRecorder>();
    {
      Trainer trainer(config_of(overrides, folder),
                      {.logger = quiet_,
                       .data = std::make_shared<RepeatedSamples>(kPerRank * data_ranks, kPerRank, 32'768),
                       .world = world,
                       .on_stall = [](const std::string& why) { fail(why, 1); }});
      trainer.add(recorder);
      reporting_errors([&] { trainer.train(); });
    }
    if (is_alone) fs::remove_all(folder);
    return at::tensor(recorder->values).view({-1, 2});
  }

  bool judge_real_size() {
    constexpr double kTolerance = 0.01;
    if (!device_.is_cuda()) return true;
    report_ << "\nThe same at a real size, with each step's loss and gradient norm, for " << real_steps() << " steps\n";
    const int ranks = launch_.world_size;
    const int tp = std::gcd(per_node_, std::gcd(ranks, 8));
    bool passed = true;
    for (const bool is_float8 : {false, true}) {
      if (is_float8 && !device_info(device_).has_float8) continue;
      const Strings model{str("training.float8=", is_float8), str("training.steps=", real_steps())};
      const Tensor expected =
          train_real_size(model, std::make_shared<World>(Launch{.local_rank = launch_.local_rank}), 1);
      for (const int degree : std::set{1, tp}) {
        report_ << "  " << std::left << std::setw(32)
                << str(is_float8 ? "FP8" : "bf16", ", shard ", ranks / degree, degree > 1 ? str(" x TP ", degree) : "");
        Strings overrides = model;
        overrides.push_back(str("parallelism.tensor_parallel_degree=", degree));
        const Tensor errors = (train_real_size(overrides, world_, ranks / degree) / expected - 1).abs().amax(1);
        const auto worst = errors.nan_to_num(INFINITY).argmax().item<int64_t>();
        const auto error = errors[worst].item<double>();
        passed &= conclude(error <= kTolerance ? ""
                                               : str("on rank ", launch_.rank, " (", host_name(), "), step ", worst + 1,
                                                     " differs by ", error));
      }
    }
    return passed;
  }

  /// Ranks that share a GPU take turns, and talk through sockets.
  int real_steps() const { return world_->ranks_per_gpu() > 1 ? 10 : 300; }

  /// Of the slowest rank.
  double seconds_for(const std::function<void()>& collective, const Tensor& result) {
    constexpr int kRuns = 5;
    const auto run = [&](int count) {
      for (int i = 0; i < count; ++i) collective();
      copy_to_host(result.slice(0, 0, 1));
    };
    run(2);
    const auto start = std::chrono::steady_clock::now();
    run(kRuns);
    const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
    return std::stod(world_->decide(str(elapsed.count() / kRuns), [](const Strings& all) {
      return std::ranges::max(all, {}, [](const std::string& seconds) { return std::stod(seconds); });
    }));
  }

  /// Prints a row of the table, and returns the all-gather's bus bandwidth: the GB/s that each rank sends.
  double measure(Mesh mesh) {
    const int64_t elements = int64_t{1} << (device_.is_cuda() && world_->ranks_per_gpu() == 1 ? 27 : 19);
    mesh.attach(world_->communicator(mesh, device_));
    const Tensor piece = at::zeros({ceil_div(elements, mesh.size())}, device_);
    const Tensor whole = at::zeros({piece.numel() * mesh.size()}, device_);
    const double sent = static_cast<double>(whole.nbytes() - piece.nbytes()) / 1e9;
    const double gather = sent / seconds_for([&] { mesh.start_all_gather({whole}, {piece}).wait(); }, whole);
    const double scatter = sent / seconds_for([&] { mesh.start_reduce_scatter({piece}, {whole}).wait(); }, piece);
    const double latency = seconds_for([&] { mesh.all_reduce(piece.slice(0, 0, 1)); }, piece);
    report_ << "  " << std::left << std::setw(32) << str(mesh.name(), " (", mesh.size(), " ranks)") << std::right
            << std::setw(12) << fixed(gather, 1) << std::setw(16) << fixed(scatter, 1) << std::setw(14)
            << fixed(1e6 * latency, 0) << '\n';
    return gather;
  }

  void measure_links() {
    world_->join(options_.comm, device_, *quiet_);  // For new communicators: the trainers' have been in graphs.
    report_ << "\nLinks: bus bandwidth in GB/s        all-gather  reduce-scatter  latency, us\n";
    const int ranks = launch_.world_size;
    std::string flags = str("--world_size=", ranks, " --gpus_per_node=", per_node_);
    if (ranks % per_node_ == 0) {
      const auto flag = [](const char* name, double speed) {
        return str(" --", name, "=", fixed(std::max(speed, 0.1), 1));
      };
      if (per_node_ > 1) flags += flag("node_bandwidth", measure({"inside a node", per_node_, 1, launch_.rank}));
      if (per_node_ < ranks)
        flags +=
            flag("network_bandwidth", measure({"one rank of each node", ranks / per_node_, per_node_, launch_.rank}));
    }
    if (per_node_ > 1 && per_node_ < ranks) measure({"all", ranks, 1, launch_.rank});
    report_ << "\nTo rehearse a job for these links: rhea rehearse " << flags << '\n';
  }

  const Options& options_;
  std::shared_ptr<World> world_;
  Launch launch_;
  at::Device device_;
  fs::path scratch_ = fs::path(options_.job.dump_folder) / "check-cluster";
  std::shared_ptr<Logger> quiet_ = std::make_shared<Logger>();
  std::ostream report_{std::cout.rdbuf()};  // Only rank 0's prints.
  int per_node_ = 1;
  std::map<std::string, std::map<std::string, Tensor>> references_;
};

}  // namespace

void check_cluster(const Config& config) {
  std::setvbuf(stdout, nullptr, _IONBF, 0);
  if (const Launch launch = Launch::detect(); launch.world_size > 1) name_rank_in_errors(launch.rank);
  for (const Value& section : config.root().items) {
    if (section.key != "job" && section.key != "comm" && section.key != "debug") {
      throw InputError(
          "rhea check --cluster trains a model of its own, so it takes only the sections job, comm and debug, and not ",
          quote(section.key), ". To test your config, leave out --cluster.");
    }
  }
  const Options options(config);
  if (!ClusterCheck(options).run()) throw Error("the check failed");
}

}  // namespace rhea::cli
