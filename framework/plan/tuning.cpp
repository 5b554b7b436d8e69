#include "rhea/framework/plan/tuning.h"

#include "rhea/framework/base/json.h"
#include "rhea/framework/plan/plan.h"
#include "rhea/kernels/gemm/dense/cublas_lt.h"
#include "rhea/version.h"

namespace rhea {
namespace {

using kernels::ProductChoices;

/// Empty if there is no cache. Each release has a file of its own, since it may have other candidates.
fs::path choices_file() {
  const fs::path folder = cache_folder();
  return folder.empty() ? folder : folder / "products-" RHEA_VERSION ".json";
}

/// A file that is missing or damaged only costs the time to choose again.
ProductChoices cached_choices() {
  try {
    return parse_json(read_text(choices_file(), 1 << 26)).get<ProductChoices>();
  } catch (const std::exception&) {
    return {};
  }
}

/// Where ranks have timed the same product, the lowest one's choice holds.
void share_product_choices(World& world) {
  const auto merge = [&](const Strings& of_each) {
    ProductChoices all;
    for (const std::string& text : of_each) all.merge(Json::parse(text).get<ProductChoices>());
    return Json(all).dump();
  };
  auto choices = Json::parse(world.decide(Json(kernels::product_choices()).dump(), merge)).get<ProductChoices>();
  kernels::adopt_product_choices(choices);

  // Ranks that share a GPU disturb each other's timings.
  if (world.launch().rank != 0 || world.ranks_per_gpu() > 1 || choices_file().empty()) return;
  const ProductChoices cached = cached_choices();
  choices.insert(cached.begin(), cached.end());
  try {
    if (choices != cached) replace_file(choices_file(), Json(choices).dump(1));
  } catch (const std::runtime_error&) {
    return;  // A cache that cannot be written only costs time.
  }
}

void keep_what_fits(TrainStep& step, const Options& options, World& world, Logger& logger) {
  using enum ParallelismOptions::Keep;
  const at::Device device = step.model().context().device;
  Pipeline& pipeline = step.pipeline();
  if (options.parallelism.keep || options.parallelism.reshard_after_forward == ParallelismOptions::Reshard::kAlways ||
      pipeline.bytes_to_keep(kWeights) == 0 || (device.is_cpu() && !options.training.memory_limit_gib))
    return;
  const Context& context = step.model().context();
  const int ranks = context.dims.world.size();
  const double nccl_bytes = device.is_cuda() ? world.communicators() * kCommunicatorBytes : 0;
  const double spare =
      options.training.memory_limit(device_info(device).memory_bytes / world.ranks_per_gpu(), nccl_bytes) -
      peak_memory(device).allocated_bytes -
      (options.validation.enable ? make_plan(options, ranks, context.dtype).validation_bytes : 0);
  auto own = pipeline.bytes_to_keep(kWeights) <= spare ? kWeights : kNothing;
  // One reduction adds in another order than several do, so a resumed run's first step would differ in its last bits.
  if (pipeline.bytes_to_keep(kWeightsAndGradients) <= spare && !options.debug.deterministic) own = kWeightsAndGradients;
  const auto keep = static_cast<ParallelismOptions::Keep>(
      std::stoi(world.decide(str(static_cast<int>(own)), [](const Strings& all) { return std::ranges::min(all); })));
  if (keep == kNothing) return;
  logger.info("FSDP: gathering ", keep == kWeights ? "" : "and reducing ", "once a step from now on, for up to ",
              format_bytes(pipeline.bytes_to_keep(keep)), " more (parallelism.fsdp_keep_between_passes)");
  pipeline.keep_between_passes(keep);
}

}  // namespace

void recall_product_choices(World& world, at::Device device) {
  if (!device.is_cuda()) return;
  const std::string cached = world.decide("", [](const Strings& /*texts*/) { return Json(cached_choices()).dump(); });
  kernels::adopt_product_choices(Json::parse(cached).get<ProductChoices>());
}

void tune_after_first_step(TrainStep& step, const Options& options, World& world, Logger& logger) {
  if (step.model().context().device.is_cuda()) share_product_choices(world);
  keep_what_fits(step, options, world, logger);
}

}  // namespace rhea
