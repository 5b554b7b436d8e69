#include "rhea/framework/train/fit_to_memory.h"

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

/// A fourth pass would need no more memory than the third.
Options with_few_passes(Options options, int world_size) {
  if (const ParallelDims dims(options.parallelism, world_size, 0); dims.pp.size() == 1) {
    const BatchPlan passes = options.batch_plan(dims);
    options.training.global_batch_size = std::min<int64_t>(passes.micro_batches, 3) * passes.size * dims.batch.size();
  }
  return options;
}

std::optional<MemoryChoice> fit_expert_dispatch(Options& options, int world_size, at::ScalarType dtype, double limit) {
  using Dispatch = ExpertDispatchOptions::Mode;
  ExpertDispatchOptions& chosen = options.parallelism.dispatch;
  const bool wants_fixed = chosen.capacity_factor || options.compile.cuda_graph == Toggle::kOn;
  if (chosen.mode != Dispatch::kAuto || wants_fixed || ParallelDims(options.parallelism, world_size, 0).ep.size() == 1)
    return {};
  Options trial = with_few_passes(options, world_size);
  if (trial.activation_checkpoint.mode == Mode::kAuto) trial.activation_checkpoint = {};
  const double usual = make_plan(trial, world_size, dtype).peak_bytes;
  if (usual <= limit) return {};
  trial.parallelism.dispatch.mode = Dispatch::kExact;
  const double exact = make_plan(trial, world_size, dtype).peak_bytes;
  if (exact >= usual) return {};
  chosen.mode = Dispatch::kExact;
  return MemoryChoice{"Expert dispatch: exact, without a graph, as fixed messages would not fit", exact, limit};
}

std::optional<MemoryChoice> fit_recomputation(Options& options, int world_size, at::ScalarType dtype, double limit) {
  RecomputeOptions& chosen = options.activation_checkpoint;
  if (chosen.mode != Mode::kAuto) return {};
  Options trial = with_few_passes(options, world_size);
  std::string obstacle;
  const auto peak_with = [&](const RecomputeOptions& recompute) {
    trial.activation_checkpoint = recompute;
    const Plan plan = make_plan(trial, world_size, dtype);
    obstacle = plan.obstacle;
    return plan.peak_bytes;
  };
  const auto choose = [&](const RecomputeOptions& recompute, const std::string& what, double peak) {
    chosen = recompute;
    return MemoryChoice{"Recomputation: " + what, peak, limit};
  };

  const double plain = peak_with({});
  if (!obstacle.empty()) {
    throw InputError(
        "activation_checkpoint.mode `auto` plans the passes without data, which this model does not allow: ", obstacle,
        ". Choose another mode.");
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
  const double limit = options.training.memory_limit(device_bytes);
  std::vector<MemoryChoice> choices;
  for (const auto fit : {fit_expert_dispatch, fit_recomputation}) {
    if (const std::optional<MemoryChoice> choice = fit(options, world_size, dtype, limit)) choices.push_back(*choice);
  }
  return choices;
}

}  // namespace rhea
