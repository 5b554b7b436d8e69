#include "rhea/framework/plan/fit_to_memory.h"

#include "rhea/framework/base/json.h"
#include "rhea/framework/nn/blocks.h"
#include "rhea/framework/plan/ways_to_fit.h"
#include "rhea/framework/runtime/host_memory.h"
#include "rhea/kernels/gemm/dense/cublas_lt.h"
#include "rhea/version.h"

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
  const bool offloads = chosen.offload_inputs;
  Options trial = options;
  const auto peak_with = [&](const RecomputeOptions& recompute) {
    trial.activation_checkpoint = recompute;
    trial.activation_checkpoint.offload_inputs = offloads;
    return budget.peak_of(trial);
  };
  const auto choose = [&](const RecomputeOptions& recompute, const std::string& what, double peak) {
    chosen = recompute;
    chosen.offload_inputs = offloads;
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

Plan plan_to_run(const Options& options, int world_size, at::Device device, at::ScalarType dtype) {
  const DeviceInfo info = device_info(device);
  if (options.training.float8 && device.is_cuda()) require_float8(info, dtype);
  // A GPU says when it is full. Linux would grant the host memory, and then kill the process without a word.
  Plan plan = make_plan(options, world_size, dtype, device.is_cpu() || options.activation_checkpoint.offload_inputs);
  if ((device.is_cpu() ? plan.tensor_bytes() : plan.persistent_bytes()) > info.memory_bytes) {
    Options on_device = options;
    if (device.is_cpu()) on_device.job.device = DeviceChoice::kCpu;  // There is nowhere to offload to.
    throw Error(memory_advice(on_device, plan, info));
  }
  return plan;
}

void require_host_memory(const Plan& plan, const ParallelDims& dims, World& world) {
  if (plan.host_bytes() == 0) return;
  struct Host {
    int ranks = 0;
    double offloaded = 0, saving = 0, available = INFINITY;
  };
  const auto judge = [](const Strings& reports) {
    std::map<std::string, Host> hosts;
    for (const std::string& report : reports) {
      const Strings words = split(report, '\n');
      Host& host = hosts[words[0]];
      host = {host.ranks + 1, host.offloaded + std::stod(words[1]), host.saving + std::stod(words[2]),
              std::min(host.available, std::stod(words[3]))};
    }
    for (const auto& [name, host] : hosts) {
      if (host.offloaded + host.saving <= host.available) continue;
      throw InputError(
          "too little host memory on ", name, ": ", format_bytes(host.available), " are available, and its ",
          host.ranks, host.ranks == 1 ? " rank needs " : " ranks need ", format_bytes(host.offloaded + host.saving),
          host.offloaded <= host.available
              ? str(". checkpoint.async_mode=disabled saves ", format_bytes(host.saving), " of that.")
              : ". Under training.enable_cpu_offload, optimizer.state_dtype=int8 and master_bits=24 take less; "
                "under offload_inputs, a smaller pass does. Frozen weights are there under training.float8.");
    }
    return "";
  };
  const double saving = dims.dp_replicate.rank() == 0 ? plan.async_save_bytes : 0;  // Only the first replica writes.
  world.decide(str(host_name(), '\n', plan.offloaded_bytes, '\n', saving, '\n', available_host_bytes()), judge);
}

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
