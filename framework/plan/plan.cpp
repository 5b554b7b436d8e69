#include "rhea/framework/plan/plan.h"

#include <ATen/ATen.h>

#include "rhea/framework/job/step.h"
#include "rhea/framework/nn/routed_experts.h"
#include "rhea/framework/parallel/schedules/simulation.h"
#include "rhea/framework/plan/dry_run.h"
#include "rhea/framework/runtime/host_memory.h"

namespace rhea {
namespace {

/// On the device, or with `anywhere` in host memory too.
double bytes_of(const ShardedTensor& tensor, bool anywhere = false) {
  const auto bytes = [&](const Tensor& part) { return anywhere || !is_offloaded(part) ? part.nbytes() : 0; };
  const OptionalTensor extra = tensor.compact().extra;
  return static_cast<double>(bytes(tensor.padded()) + (extra ? bytes(*extra) : 0));
}

void count_state(TrainStep& step, const Options& options, Plan& plan) {
  double saved_bytes = 0;
  for (Weight* weight : step.model().weights()) {
    for (const Parameter& parameter : weight->parameters()) {
      plan.parameters += parameter.layout().global_numel();
      plan.trained_parameters += parameter.is_frozen ? 0 : parameter.layout().global_numel();
      plan.has_experts = plan.has_experts || parameter.role == Role::kExpert;
      // A compact master's first 16 bits are the weight that the model computes with.
      const bool is_compact =
          !weight->is_frozen() && !parameter.has_compute_copy() && parameter.compute.local().element_size() == 2;
      const double copy_bytes = is_compact || parameter.has_compute_copy() ? bytes_of(parameter.compute) : 0;
      (weight->is_frozen() ? plan.frozen_bytes : plan.master_bytes) +=
          bytes_of(parameter.master) - (is_compact ? copy_bytes : 0);
      plan.gradient_bytes += weight->is_frozen() ? 0 : bytes_of(parameter.grad);
      plan.compute_copy_bytes += copy_bytes;
      saved_bytes += parameter.is_adapter == options.lora.is_on() ? bytes_of(parameter.master, /*anywhere=*/true) : 0;
      (weight->is_frozen() ? plan.frozen_bytes : plan.compute_copy_bytes) +=
          parameter.quantized ? static_cast<double>(parameter.compute.padded().numel()) : 0;
    }
  }
  plan.has_exact_dispatch =
      std::ranges::all_of(modules_of<RoutedExperts>(step.model()), &RoutedExperts::has_exact_dispatch);
  std::vector<ShardedTensor> states;
  for (const StateTensor& state : step.optimizer().state()) states.push_back(state.value);
  for (const auto& entry : step.optimizer().average().state()) states.push_back(entry.second);
  for (const ShardedTensor& state : states) {
    plan.optimizer_bytes += bytes_of(state);
    saved_bytes += bytes_of(state, /*anywhere=*/true);
  }
  for (const Parameter* parameter : step.optimizer().evaluated_parameters())
    saved_bytes += static_cast<double>(parameter->layout().box().numel() * sizeof(float));
  if (options.checkpoint.async && options.checkpoint.resumes()) plan.async_save_bytes = saved_bytes;
}

/// Runs only the micro-batches that it takes to reach the peak. The second stands in for the traffic of those left out.
void run_training(TrainStep& step, DryRank& rank) {
  const int64_t all = step.partition().micro_batches();
  step.set_micro_batches(step.partition().micro_batches_to_steady_state());
  const int64_t left_out = all - step.partition().micro_batches();
  step.pipeline().on_action = [&](int64_t place) {
    const Schedule& schedule = step.pipeline().schedule();
    rank.repeat_traffic(place < std::ssize(schedule) && schedule[place].micro_batch == 1 ? 1 + left_out : 1);
  };
  step.compute_gradients();
  step.pipeline().on_action = nullptr;
  step.optimizer().rehearse();
}

/// Returns the bytes that it takes on top of what persists.
double run_validation(TrainStep& step, DryRank& rank, BatchPlan pass) {
  if (const int ranks = rank.dims().pp.size(); ranks > 1) pass.size = std::min(pass.size, 3 * step.batch_plan().size);
  rank.repeat_traffic(0);
  rank.reset_peak();
  const double before = rank.peak_bytes();
  const Tensor tokens = at::empty({pass.size, pass.length}, at::device(at::kMeta).dtype(at::kLong));
  step.forward_passes().loss(tokens, tokens);
  return rank.peak_bytes() - before;
}

void run_passes(TrainStep& step, DryRank& rank, const Options& options, Plan& plan) {
  try {
    run_training(step, rank);
    plan.peak_bytes = rank.peak_bytes();
    if (options.validation.enable)
      plan.validation_bytes = run_validation(step, rank, options.validation_pass(rank.dims()));
  } catch (const c10::Error& error) {
    plan.obstacle = error.msg().substr(0, error.msg().find(". "));
  } catch (const NoMessage&) {
    return;  // Another rank has met an obstacle, or an error.
  }
}

std::string to_text(Range blocks) {
  if (blocks.end == blocks.first) return "none";
  return blocks.end == blocks.first + 1 ? str(blocks.first) : str(blocks.first, "-", blocks.end - 1);
}

Plan::Pipeline describe_pipeline(const std::string& schedule, const Partition& partition,
                                 const std::vector<Schedule>& schedules, const std::vector<Plan>& plans) {
  const Timeline timeline = simulate(schedules, partition.costs());
  Plan::Pipeline pipeline{
      .summary = str(schedule, ", ", partition.stages(), " stages, ", partition.micro_batches(), " micro-batches"),
      .even_idle_share = simulate(schedules, std::vector<StageCost>(partition.stages())).idle_share(0)};
  for (int rank = 0; rank < std::ssize(plans); ++rank) {
    Strings stages;
    Strings layers;
    for (int stage = 0; stage < partition.stages(); ++stage) {
      if (partition.rank_of(stage) != rank) continue;
      stages.push_back(str(stage));
      layers.push_back(to_text(partition.blocks_of(stage)));
    }
    pipeline.ranks.push_back({join(stages), join(layers), plans[rank].persistent_bytes(), plans[rank].peak_bytes,
                              timeline.idle_share(rank)});
  }
  return pipeline;
}

}  // namespace

Plan make_plan(const Options& options, int world_size, at::ScalarType dtype, bool with_passes) {
  std::vector<Plan> plans(options.parallelism.pipeline.degree);
  std::shared_ptr<const Partition> partition;
  dry_run(options.parallelism, world_size, [&](DryRank& rank) {
    const CompileScope as_written(make_backend({.backend = "eager"}));
    const int64_t offloaded_before = offloaded_bytes();
    TrainStep step(options, rank.dims(), at::kMeta, dtype);
    if (options.validation.enable) options.validation_pass(rank.dims());  // It checks the sizes.
    rank.reset_peak();
    Plan& plan = plans[rank.dims().pp.rank()];
    plan.batch = step.batch_plan();
    partition = std::make_shared<Partition>(step.partition());
    if (with_passes) run_passes(step, rank, options, plan);
    count_state(step, options, plan);
    plan.dtype = dtype;
    plan.has_passes = with_passes;
    plan.offloaded_bytes = static_cast<double>(offloaded_bytes() - offloaded_before);
    plan.dims = ParallelDims(options.parallelism, world_size, rank.dims().world.rank());
    plan.vocab_size = step.model().head().vocab_size();
    plan.flops_per_token = step.model().flops_per_token(plan.batch.length);
    plan.grouping = step.optimizer().grouping();
    plan.peak_bytes = std::max(plan.persistent_bytes(), plan.peak_bytes);
    if (options.compile.cuda_graph == Toggle::kOff || options.job.device == DeviceChoice::kCpu)
      plan.validation_bytes = std::max(0.0, plan.persistent_bytes() + plan.validation_bytes - plan.peak_bytes);
    plan.communicators = options.job.device == DeviceChoice::kCpu ? 0 : rank.communicators();
    plan.traffic = rank.traffic();
  });

  Plan plan = std::ranges::max(plans, {}, &Plan::tensor_bytes);
  plan.obstacle = std::ranges::max(plans, {}, &Plan::obstacle).obstacle;  // Any that is not empty.
  plan.offloaded_bytes = std::ranges::max(plans, {}, &Plan::offloaded_bytes).offloaded_bytes;
  plan.async_save_bytes = std::ranges::max(plans, {}, &Plan::async_save_bytes).async_save_bytes;
  plan.schedules = partition->training_schedules();
  if (plans.size() > 1)
    plan.pipeline = describe_pipeline(options.parallelism.pipeline.schedule_name(), *partition, plan.schedules, plans);
  return plan;
}

std::string compare_expert_dispatch(Options options, const Plan& plan, at::ScalarType dtype) {
  using Mode = ExpertDispatchOptions::Mode;
  if (!plan.has_experts || plan.dims.ep.size() == 1) return "";
  const auto sent = [](const Plan& any) {
    const auto found = std::ranges::find(any.traffic, "ep", &Plan::Traffic::mesh);
    return found == any.traffic.end() ? 0 : found->bytes;
  };
  const auto plan_with = [&](Mode mode) {
    options.parallelism.dispatch.mode = mode;
    if (mode == Mode::kExact) options.parallelism.dispatch.capacity_factor.reset();
    return make_plan(options, plan.dims.world.size(), dtype);
  };
  const Plan fixed = plan.has_exact_dispatch ? plan_with(Mode::kFixed) : plan;
  const Plan exact = plan.has_exact_dispatch ? plan : plan_with(Mode::kExact);
  std::string text = "\nparallelism.expert_dispatch\n";
  for (const Plan* other : {&fixed, &exact}) {
    text += str(other == &exact ? "  exact, uncaptured, at even loads: " : "  fixed, in the graph: ",
                format_bytes(sent(*other)), " sent, peak ", format_bytes(other->peak_bytes),
                sent(*other) == sent(plan) ? " (as above)\n" : "\n");
  }
  return text;
}

}  // namespace rhea
