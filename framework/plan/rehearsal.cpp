#include "rhea/framework/plan/rehearsal.h"

#include <ATen/ATen.h>

#include "rhea/framework/parallel/schedules/simulation.h"
#include "rhea/framework/plan/dry_run.h"
#include "rhea/framework/plan/fit_to_memory.h"
#include "rhea/framework/plan/ways_to_fit.h"
#include "rhea/framework/runtime/step_graph.h"
#include "rhea/framework/runtime/torch_settings.h"
#include "rhea/framework/runtime/trace.h"
#include "rhea/kernels/common/slow_path.h"
#include "rhea/kernels/link/link.h"

namespace rhea {
namespace {

using Breakdown = RehearsalOptions::Breakdown;

// A variant of the job is named by the kind of collective that is free in it, or by one of these.
const std::string kAsModelled = "none", kAllFree = "all";

struct RankTiming {
  double step_seconds = 0;
  double other_seconds = 0;  // Outside the stages' passes: the last reductions, and the optimizer.
  std::map<int, StageCost> stages;
};

struct RankResult {
  std::map<std::string, RankTiming> variants;
  std::map<std::string, ModelledLinks::Use> uses;
  PeakMemory peak{};
};

class RehearsedRank {
 public:
  RehearsedRank(const Options& options, const RehearsalOptions& how, ParallelDims dims, at::Device device,
                ModelledLinks::Messages messages, Logger& logger)
      : options_(options), how_(how), device_(device), logger_(logger), links_(how.links, device, std::move(messages)) {
    dims.connect([&](const Mesh& mesh) { return links_.communicator(mesh); });
    step_ = std::make_unique<TrainStep>(options, dims, device, options.training.compute_dtype(device.is_cuda()),
                                        FirstWeights::kAny);
    const int64_t vocab_size = step_->model().head().vocab_size();
    const Tensor batch = at::randint(vocab_size, step_->batch_plan().shape(), at::kLong);
    // Only this rank's rows of the embedding are real. A token of zeros would make the norms' gradients overflow.
    batch[0].remainder_(std::max<int64_t>(1, vocab_size / dims.model.size()));
    step_->set_inputs(batch,
                      {});  // The gradients mean nothing, so the learning rate is 0. The optimizer works as ever.
    step_->optimizer().before_step(1);
    if (step_->optimizer().refreshes() && dims.pp.rank() == 0)
      logger.warn("the times leave out the optimizer's refreshes, which run between some steps");
    if (dims.pp.size() == 1) return;
    clock_ = at::zeros({std::ssize(step_->pipeline().schedule()) + 1}, at::device(device).dtype(at::kLong));
    step_->pipeline().on_action = [this](int64_t place) { kernels::read_clock_into(clock_[place]); };
  }

  RankResult run() {
    constexpr double kWorthTiming = 0.005;  // Of the step.
    RankResult result{.variants = {{kAsModelled, time(kAsModelled)}}};
    result.uses = links_.uses;
    result.peak = peak_memory(device_);
    if (how_.breakdown == Breakdown::kNone || result.uses.empty()) return result;
    for (const auto& [kind, use] : result.uses) {
      if (how_.breakdown == Breakdown::kEach && use.seconds > kWorthTiming * result.variants[kAsModelled].step_seconds)
        result.variants[kind] = time(kind);
    }
    result.variants[kAllFree] = time(kAllFree);
    return result;
  }

 private:
  /// A GPU runs faster until its power limit takes hold, so this takes the median over windows that fill seconds.
  RankTiming time(const std::string& variant) {
    constexpr int kWindows = 5;
    links_.is_free = [&](const std::string& kind) { return variant == kAllFree || variant == kind; };
    const auto counted_step = [&] {
      links_.uses.clear();
      step_->run();
    };
    StepGraph graph(counted_step, options_.compile.cuda_graph, device_, logger_);
    seconds_per_step(graph, 1);
    if (World alone{Launch()}; variant == kAsModelled) tune_after_first_step(*step_, options_, alone, logger_);
    seconds_per_step(graph, 1);
    std::vector<double> windows{seconds_per_step(graph, 1)};
    const int64_t steps = std::max<int64_t>(1, std::llround(how_.seconds / kWindows / windows[0]));
    while (windows.size() < (windows[0] * kWindows > how_.seconds ? 3 : kWindows))
      windows.push_back(seconds_per_step(graph, steps));
    const double last = windows.back();
    std::ranges::sort(windows);
    RankTiming timing{.step_seconds = windows[windows.size() / 2]};
    if (clock_.defined()) split_into_stages(timing, last);
    if (options_.profiling.enable_profiling && variant == kAsModelled) trace(graph);
    return timing;
  }

  void trace(StepGraph& graph) {
    const int rank = step_->model().context().dims.world.rank();
    const fs::path file = fs::path(options_.job.dump_folder) / "profile" / "rehearsal" / str("rank-", rank, ".json");
    Trace recording(device_);
    seconds_per_step(graph, 1);
    recording.save(file);
    logger_.info("A trace of one step is in ", file.string());
  }

  double seconds_per_step(StepGraph& graph, int64_t steps) {
    const auto start = std::chrono::steady_clock::now();
    for (int64_t i = 0; i < steps; ++i) graph.run();
    const Tensor results = copy_to_host(step_->results());
    const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
    StepMetrics metrics;
    step_->read_results({results.const_data_ptr<double>(), static_cast<size_t>(results.numel())}, metrics);
    if (metrics.consecutive_skips > 1 && !std::exchange(has_warned_, true))
      logger_.warn("the steps over modelled links are not finite and skip their update, so the time is too low");
    return elapsed.count() / static_cast<double>(steps);
  }

  /// From the clock's readings in the last step, which took `last` seconds. Each stage gets its mean times.
  void split_into_stages(RankTiming& timing, double last) const {
    const Tensor clock = copy_to_host(clock_);
    const auto* readings = clock.const_data_ptr<int64_t>();
    const Schedule& schedule = step_->pipeline().schedule();
    timing.other_seconds = timing.step_seconds;
    for (size_t i = 0; i < schedule.size(); ++i) {
      const Action& action = schedule[i];
      if (!action.computes()) continue;
      const double seconds = static_cast<double>(readings[i + 1] - readings[i]) / 1e9 * timing.step_seconds / last;
      timing.other_seconds -= seconds;
      StageCost& cost = timing.stages.try_emplace(action.stage, StageCost{0, 0, 0}).first->second;
      double& part = action.kind == Action::kForward           ? cost.forward
                     : action.kind == Action::kBackwardWeights ? cost.backward_weights
                                                               : cost.backward_input;
      part += seconds / step_->partition().micro_batches();
    }
  }

  const Options& options_;
  const RehearsalOptions& how_;
  at::Device device_;
  Logger& logger_;
  ModelledLinks links_;
  std::unique_ptr<TrainStep> step_;
  Tensor clock_;
  bool has_warned_ = false;
};

/// A rank learns the shapes of its messages from its neighbours, which here run on meta tensors.
DryMessages pipeline_messages(const Options& options, int world_size, at::ScalarType dtype) {
  if (options.parallelism.pipeline.degree == 1) return {};
  return dry_run(options.parallelism, world_size, [&](DryRank& rank) {
    const CompileScope as_written(make_backend({.backend = "eager"}));
    try {
      TrainStep(options, rank.dims(), at::kMeta, dtype).compute_gradients();
    } catch (const c10::Error& error) {
      throw InputError("to rehearse a pipeline, its model must run without data, as in `rhea plan`: ", error.msg());
    } catch (const NoMessage&) {
      return;  // Another rank has met that error.
    }
  });
}

/// The step of the whole job: in a pipeline, the schedule with the measured times, and then the slowest rank's rest.
double job_seconds(const std::vector<RankResult>& ranks, const Plan& plan, const std::string& variant) {
  std::vector<StageCost> costs(ranks_of_stages(plan.schedules).size());
  double other = 0;
  double message = 0;
  for (const RankResult& rank : ranks) {
    const RankTiming& timing = rank.variants.at(rank.variants.contains(variant) ? variant : kAsModelled);
    if (ranks.size() == 1) return timing.step_seconds;
    for (const auto& [stage, cost] : timing.stages) costs[stage] = cost;
    other = std::max(other, timing.other_seconds);
    if (const std::string kind = "message on pp"; variant != kAllFree && variant != kind)
      message = std::max(message, rank.uses.at(kind).longest);
  }
  return simulate(plan.schedules, costs, message).duration + other;
}

void summarise(const std::vector<RankResult>& ranks, Rehearsal& rehearsal) {
  rehearsal.step_seconds = job_seconds(ranks, rehearsal.plan, kAsModelled);
  if (ranks[0].variants.contains(kAllFree)) rehearsal.free_seconds = job_seconds(ranks, rehearsal.plan, kAllFree);
  std::map<std::string, Rehearsal::Collective> collectives;
  for (const RankResult& rank : ranks) {
    rehearsal.peak_bytes = std::max(rehearsal.peak_bytes, rank.peak.allocated_bytes);
    rehearsal.reserved_bytes = std::max(rehearsal.reserved_bytes, rank.peak.reserved_bytes);
    if (ranks.size() > 1)
      rehearsal.ranks.push_back({rank.variants.at(kAsModelled).step_seconds, rank.peak.allocated_bytes});
    for (const auto& [kind, use] : rank.uses) {
      Rehearsal::Collective& known = collectives[kind];
      if (use.seconds > known.link_seconds) known = {kind, use.launches, use.seconds, known.lost_seconds};
      if (rank.variants.contains(kind))
        known.lost_seconds = rehearsal.step_seconds - job_seconds(ranks, rehearsal.plan, kind);
    }
  }
  for (const auto& entry : collectives) rehearsal.collectives.push_back(entry.second);
  std::ranges::sort(rehearsal.collectives, std::greater(), &Rehearsal::Collective::link_seconds);
}

}  // namespace

void RehearsalOptions::describe(Schema& s) {
  constexpr double kSlowest = 0.01, kFastest = 1e6;
  s.field("world_size", world_size, "Ranks").between(1, 1 << 24);
  s.field("gpus_per_node", links.gpus_per_node, "Ranks on one node").between(1, 1 << 24);
  s.field("node_bandwidth", links.inside_node, "GB/s for one GPU inside a node").between(kSlowest, kFastest);
  s.field("network_bandwidth", links.between_nodes, "GB/s for one GPU between nodes").between(kSlowest, kFastest);
  s.field("seconds", seconds, "How long each timing runs").above(0).at_most(3600);
  s.choice("breakdown", breakdown,
           {{"each", Breakdown::kEach}, {"total", Breakdown::kTotal}, {"none", Breakdown::kNone}},
           "Which timings with free links follow");
}

Rehearsal rehearse(Options options, const RehearsalOptions& how, const std::shared_ptr<Logger>& logger) {
  const at::Device device = choose_device(options.job.device, 0);
  if (device.is_cpu() && options.job.device != DeviceChoice::kCpu)
    throw InputError("a rehearsal needs one GPU, and none is visible. `rhea plan` gives memory and traffic without.");
  const at::ScalarType dtype = options.training.compute_dtype(device.is_cuda());
  for (const MemoryChoice& choice : fit_to_memory(options, how.world_size, dtype, device_info(device).memory_bytes))
    logger->info(choice.to_string());
  options.checkpoint.async = false;  // A rehearsal saves nothing, so it needs no host memory for that.
  World alone{Launch()};
  recall_product_choices(alone, device);
  Rehearsal rehearsal{how, plan_to_run(options, how.world_size, device, dtype), device_info(device)};
  require_host_memory(rehearsal.plan, rehearsal.plan.dims, alone);
  DryMessages messages = pipeline_messages(options, how.world_size, dtype);

  const CompileScope compiling(options.compile.backend(logger));
  const DeterministicAlgorithms deterministic(options.debug.deterministic);
  kernels::SlowPathLog slow_paths([&](const std::string& message) { logger->warn(message); });
  const kernels::SlowPathLog::Scope reporting(slow_paths);
  const Mesh pp = ParallelDims(options.parallelism, how.world_size, 0).pp;
  std::vector<RankResult> ranks;
  for (int member = 0; member < pp.size(); ++member) {
    if (pp.size() > 1) logger->info("Timing pipeline rank ", member, " of ", pp.size());
    const ParallelDims dims(options.parallelism, how.world_size, pp.world_rank_of(member));
    const MemoryLease memory(device);
    reset_peak_memory(device);
    try {
      ranks.push_back(RehearsedRank(options, how, dims, device, messages[member], *logger).run());
    } catch (const c10::OutOfMemoryError&) {
      throw Error(memory_advice(options, rehearsal.plan, rehearsal.device));
    }
  }
  summarise(ranks, rehearsal);
  return rehearsal;
}

}  // namespace rhea
