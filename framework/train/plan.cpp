#include "rhea/framework/train/plan.h"

#include <ATen/ATen.h>

#include "rhea/framework/parallel/schedules/simulation.h"
#include "rhea/framework/train/dry_run.h"
#include "rhea/framework/train/step.h"

namespace rhea {
namespace {

double bytes_of(const Tensor& tensor) { return static_cast<double>(tensor.nbytes()); }

void count_state(TrainStep& step, Plan& plan) {
  for (const Parameter* parameter : step.model().parameters()) {
    plan.parameters += parameter->layout().global_numel();
    plan.has_experts = plan.has_experts || parameter->role == Role::kExpert;
    plan.master_bytes += bytes_of(parameter->master.padded());
    plan.gradient_bytes += bytes_of(parameter->grad.padded());
    plan.compute_copy_bytes += parameter->has_compute_copy() ? bytes_of(parameter->compute.padded()) : 0;
    plan.compute_copy_bytes += parameter->codes ? static_cast<double>(parameter->compute.padded().numel()) : 0;
  }
  for (const StateTensor& state : step.optimizer().state()) plan.optimizer_bytes += bytes_of(state.value.padded());
}

void run_passes(TrainStep& step, Plan& plan) {
  try {
    step.compute_gradients();
    step.optimizer().rehearse();
  } catch (const c10::Error& error) {
    plan.obstacle = error.msg().substr(0, error.msg().find(". "));
  } catch (const NoMessage&) {
    return;  // Another rank has met an obstacle, or an error.
  }
}

std::string to_text(parallel::Range blocks) {
  if (blocks.end == blocks.first) return "none";
  return blocks.end == blocks.first + 1 ? str(blocks.first) : str(blocks.first, "-", blocks.end - 1);
}

Plan::Pipeline describe_pipeline(const std::string& schedule, const parallel::Partition& partition,
                                 const std::vector<Plan>& plans) {
  const std::vector<parallel::Schedule> schedules = partition.training_schedules();
  const parallel::Timeline timeline = simulate(schedules, partition.costs());
  Plan::Pipeline pipeline{
      .summary = str(schedule, ", ", partition.stages(), " stages, ", partition.micro_batches(), " micro-batches"),
      .even_idle_share = simulate(schedules, std::vector<parallel::StageCost>(partition.stages())).idle_share(0)};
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
  std::shared_ptr<const parallel::Partition> partition;
  dry_run(options.parallelism, world_size, [&](DryRank& rank) {
    const CompileScope as_written(make_backend({.backend = "eager"}));
    TrainStep step(options, rank.dims(), at::kMeta, dtype);
    if (options.validation.enable) options.validation_pass(rank.dims());  // It checks the sizes.
    rank.reset_peak();
    Plan& plan = plans[rank.dims().pp.rank()];
    if (with_passes) run_passes(step, plan);
    count_state(step, plan);
    plan.dims = ParallelDims(options.parallelism, world_size, rank.dims().world.rank());
    plan.batch = step.batch_plan();
    plan.vocab_size = step.model().head().vocab_size();
    plan.flops_per_token = step.model().flops_per_token(plan.batch.length);
    plan.grouping = step.optimizer().grouping();
    plan.peak_bytes = std::max(plan.persistent_bytes(), rank.peak_bytes());
    plan.traffic = rank.traffic();
    partition = std::make_shared<parallel::Partition>(step.partition());
  });

  Plan plan = std::ranges::max(plans, {}, &Plan::peak_bytes);
  plan.obstacle = std::ranges::max(plans, {}, &Plan::obstacle).obstacle;  // Any that is not empty.
  plan.schedules = partition->training_schedules();
  if (plans.size() > 1)
    plan.pipeline = describe_pipeline(options.parallelism.pipeline.schedule_name(), *partition, plans);
  return plan;
}

Plan plan_to_run(const Options& options, int world_size, at::Device device, at::ScalarType dtype) {
  const DeviceInfo info = device_info(device);
  if (options.training.float8 && device.is_cuda()) require_float8(info, dtype);
  // A GPU says when it is full. Linux would grant the host memory, and then kill the process without a word.
  Plan plan = make_plan(options, world_size, dtype, /*with_passes=*/device.is_cpu());
  if ((device.is_cpu() ? plan.peak_bytes : plan.persistent_bytes()) > info.memory_bytes)
    throw Error(memory_advice(plan, info));
  return plan;
}

std::string compare_expert_dispatch(Options options, const Plan& plan, at::ScalarType dtype) {
  using Mode = ExpertDispatchOptions::Mode;
  if (!plan.has_experts || plan.dims.ep.size() == 1) return "";
  const auto sent = [](const Plan& any) {
    const auto found = std::ranges::find(any.traffic, "ep", &Plan::Traffic::mesh);
    return found == any.traffic.end() ? 0 : found->bytes;
  };
  std::string text = "\nparallelism.expert_dispatch\n";
  for (const bool exact : {false, true}) {
    options.parallelism.dispatch.mode = exact ? Mode::kExact : Mode::kFixed;
    if (exact) options.parallelism.dispatch.capacity_factor.reset();
    const Plan other = make_plan(options, plan.dims.world.size(), dtype);
    text += str(exact ? "  exact, uncaptured, at even loads: " : "  fixed, in the graph: ", format_bytes(sent(other)),
                " sent, peak ", format_bytes(other.peak_bytes), sent(other) == sent(plan) ? " (as above)\n" : "\n");
  }
  return text;
}

}  // namespace rhea
