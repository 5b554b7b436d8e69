#include "rhea/framework/train/auto_recomputation.h"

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

}  // namespace

std::string fit_recomputation(Options& options, int world_size, at::ScalarType dtype, double device_bytes) {
  RecomputeOptions& chosen = options.activation_checkpoint;
  if (chosen.mode != Mode::kAuto) return "";
  const double limit = options.training.memory_limit(device_bytes);
  Options trial = options;
  if (const ParallelDims dims(options.parallelism, world_size, 0); dims.pp.size() == 1) {
    const BatchPlan passes = options.batch_plan(dims);  // A fourth pass would need no more memory than the third.
    trial.training.global_batch_size = std::min<int64_t>(passes.micro_batches, 3) * passes.size * dims.batch.size();
  }
  std::string obstacle;
  const auto peak_with = [&](const RecomputeOptions& recompute) {
    trial.activation_checkpoint = recompute;
    const Plan plan = make_plan(trial, world_size, dtype);
    obstacle = plan.obstacle;
    return plan.peak_bytes;
  };
  const auto choose = [&](const RecomputeOptions& recompute, const std::string& what, double peak) {
    chosen = recompute;
    return str("Recomputation: ", what, ", for a planned peak of ", format_bytes(peak),
               peak > limit ? ", which is still above" : " within", " the limit of ", format_bytes(limit));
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

}  // namespace rhea
