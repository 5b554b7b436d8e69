#include "rhea/framework/plan/fit_to_memory.h"

#include "rhea/framework/nn/blocks.h"

namespace rhea {
namespace {

using Mode = RecomputeOptions::Mode;

size_t count_blocks(const Options& options) {
  Context context{.device = at::kMeta, .max_length = options.training.seq_len};
  const std::unique_ptr<Model> outline = options.model.build(context);
  return std::ranges::count_if(outline->modules(),
                               [](const Module* module) { return dynamic_cast<const Block*>(module) != nullptr; });
}

/// Plans a job, and holds that against the memory limit.
struct Budget {
  int world_size;
  at::ScalarType dtype;
  double device_bytes;
  double limit = 0;  // For the last plan, whose communicators take a part of the device.
  std::string obstacle;

  double peak_of(const Options& options) {
    const Plan plan = make_plan(options, world_size, dtype);
    limit = options.training.memory_limit(device_bytes, plan.nccl_bytes());
    obstacle = plan.obstacle;
    return plan.tensor_bytes();
  }
};

std::optional<MemoryChoice> fit_expert_dispatch(Options& options, Budget& budget) {
  const double& limit = budget.limit;
  using Dispatch = ExpertDispatchOptions::Mode;
  ExpertDispatchOptions& chosen = options.parallelism.dispatch;
  const bool wants_fixed = chosen.capacity_factor || options.compile.cuda_graph == Toggle::kOn;
  if (chosen.mode != Dispatch::kAuto || wants_fixed ||
      ParallelDims(options.parallelism, budget.world_size, 0).ep.size() == 1)
    return {};
  if (make_plan(options, budget.world_size, budget.dtype, /*with_passes=*/false).has_exact_dispatch) return {};
  Options trial = options;
  if (trial.activation_checkpoint.mode == Mode::kAuto) trial.activation_checkpoint = {};
  const double usual = budget.peak_of(trial);
  if (usual <= limit) return {};
  trial.parallelism.dispatch.mode = Dispatch::kExact;
  const double exact = budget.peak_of(trial);
  if (exact >= usual) return {};
  chosen.mode = Dispatch::kExact;
  return MemoryChoice{"Expert dispatch: exact, without a graph, as fixed messages would not fit", exact, limit};
}

std::optional<MemoryChoice> fit_recomputation(Options& options, Budget& budget) {
  const double& limit = budget.limit;
  RecomputeOptions& chosen = options.activation_checkpoint;
  if (chosen.mode != Mode::kAuto) return {};
  Options trial = options;
  const auto peak_with = [&](const RecomputeOptions& recompute) {
    trial.activation_checkpoint = recompute;
    return budget.peak_of(trial);
  };
  const auto choose = [&](const RecomputeOptions& recompute, const std::string& what, double peak) {
    chosen = recompute;
    return MemoryChoice{"Recomputation: " + what, peak, limit};
  };

  const double plain = peak_with({});
  if (!budget.obstacle.empty()) {
    throw InputError(
        "activation_checkpoint.mode `auto` plans the passes without data, which this model does not allow: ",
        budget.obstacle, ". Choose another mode.");
  }
  if (plain <= limit) return choose({}, "none", plain);

  // The peak falls almost in proportion to the blocks, so each guess lies on the line between the two that enclose it.
  const size_t blocks = std::max<size_t>(1, count_blocks(options));
  const auto with_blocks = [&](size_t count) {
    return RecomputeOptions{.mode = Mode::kAuto, .auto_blocks = count, .auto_of = blocks};
  };
  std::pair<size_t, double> over{0, peak_with(with_blocks(0))};
  if (over.second <= limit) return choose(with_blocks(0), "norms and activations", over.second);
  std::pair<size_t, double> within{blocks, peak_with(with_blocks(blocks))};
  while (within.second <= limit && within.first - over.first > 1) {
    const double share = (over.second - limit) / (over.second - within.second);
    const auto step = static_cast<size_t>(std::ceil(share * static_cast<double>(within.first - over.first)));
    const size_t guess = std::clamp(over.first + step, over.first + 1, within.first - 1);
    const double peak = peak_with(with_blocks(guess));
    (peak <= limit ? within : over) = {guess, peak};
  }
  return choose(with_blocks(within.first), str("norms and activations, and ", within.first, " of ", blocks, " blocks"),
                within.second);
}

}  // namespace

std::string MemoryChoice::to_string() const {
  return str(what, ", for a planned peak of ", format_bytes(peak_bytes), fits() ? " within" : ", which is still above",
             " the limit of ", format_bytes(limit_bytes));
}

std::vector<MemoryChoice> fit_to_memory(Options& options, int world_size, at::ScalarType dtype, double device_bytes) {
  Budget budget{world_size, dtype, device_bytes};
  std::vector<MemoryChoice> choices;
  for (const auto fit : {fit_expert_dispatch, fit_recomputation}) {
    if (const std::optional<MemoryChoice> choice = fit(options, budget)) choices.push_back(*choice);
  }
  return choices;
}

}  // namespace rhea
