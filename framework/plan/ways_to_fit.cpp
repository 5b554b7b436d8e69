#include "rhea/framework/plan/ways_to_fit.h"

#include <map>

namespace rhea {
namespace {

using Mode = RecomputeOptions::Mode;

/// A change to a job, and how a user would write it.
struct Change {
  Strings overrides;
  std::function<void(Options&)> apply = [](Options& /*options*/) {};
  double rounding = 0;  // If it rounds more: the share of a step's time that it must save to be worth that.
};

Change operator+(const Change& first, const Change& second) {
  Change both{first.overrides,
              [first, second](Options& options) {
                first.apply(options);
                second.apply(options);
              },
              first.rounding + second.rounding};
  std::ranges::copy(second.overrides, std::back_inserter(both.overrides));
  return both;
}

/// What persists between steps. Each compact setting comes on top of those that cost less precision.
std::vector<Change> storages(const Options& given, at::ScalarType dtype,
                             const std::function<bool(const Change&)>& is_allowed) {
  constexpr double kMild = 0.01, kWithoutMaster = 1;
  const auto states = [](const char* name, kernels::Storage storage) {
    const auto apply = [storage](Options& options) {
      for (GroupOptions& group : options.optimizer.groups) {
        if (!group.has_own_state_dtype) group.step.state = storage;
      }
    };
    return Change{{str("--optimizer.state_dtype=", name)}, apply, kMild};
  };
  std::vector<Change> all(1);
  const kernels::Storage state = given.optimizer.main().step.state;
  if (const Change int8 = states("int8", kernels::Storage::kInt8);
      state != kernels::Storage::kInt8 && is_allowed(int8)) {
    all.push_back(int8);
  } else if (state == kernels::Storage::kFloat32) {
    all.push_back(states("bfloat16", kernels::Storage::kBFloat16));
  }
  const auto masters = [](int bits) {
    return Change{{str("--optimizer.master_bits=", bits)},
                  [bits](Options& options) { options.optimizer.master_bits = bits; },
                  bits == 16 ? kWithoutMaster : kMild};
  };
  if (dtype == at::kBFloat16) {
    Change so_far = all.back();
    const bool has_full_masters = given.optimizer.master_bits > 24;
    if (has_full_masters) all.push_back(so_far + masters(24));
    if (given.training.gradient_dtype != at::kBFloat16) {
      so_far = so_far + Change{{"--training.gradient_dtype=bfloat16"},
                               [](Options& options) { options.training.gradient_dtype = at::kBFloat16; },
                               kMild};
      all.push_back(has_full_masters ? so_far + masters(24) : so_far);
    }
    if (given.optimizer.master_bits > 16) all.push_back(so_far + masters(16));
  }
  if (given.training.enable_cpu_offload || given.job.device == DeviceChoice::kCpu) return all;
  const Change offload{{"--training.enable_cpu_offload=true"},
                       [](Options& options) { options.training.enable_cpu_offload = true; }};
  for (const Change& change : std::vector(all)) all.push_back(change + offload);
  return all;
}

struct PassSize {
  Change change;
  int64_t sequences;
};

/// Smaller passes for the same step, from the job's own on. Each has the largest size within half of the one before.
std::vector<PassSize> pass_sizes(const Options& given, const Plan& plan) {
  const int64_t first = plan.batch.size;
  std::vector<PassSize> all{{Change(), first}};
  for (int64_t size = first / 2; size > 0; size /= 2) {
    while (first % size != 0) --size;
    Change& change = all.emplace_back(PassSize{Change(), size}).change;
    if (plan.pipeline) {
      change = {{str("--parallelism.pipeline_parallel_microbatch_size=", size)},
                [size](Options& options) { options.parallelism.pipeline.microbatch_size = size; }};
      continue;
    }
    change = {{str("--training.local_batch_size=", size)}, [size, samples = plan.samples_per_step()](Options& options) {
                options.training.local_batch_size = size;
                options.training.global_batch_size = samples;
              }};
    if (given.training.global_batch_size < 0)
      change.overrides.push_back(str("--training.global_batch_size=", plan.samples_per_step()));
  }
  return all;
}

struct Recomputation {
  Change change;
  double extra_time;  // As a share of the passes' time. A block's forward pass is a third of it.
};

/// From the least to the most.
std::vector<Recomputation> recomputations(const Options& given) {
  const auto with = [&](const RecomputeOptions& wanted, Strings overrides) {
    const RecomputeOptions& own = given.activation_checkpoint;
    if (wanted.offload_inputs != own.offload_inputs)
      overrides.push_back(str("--activation_checkpoint.offload_inputs=", wanted.offload_inputs ? "true" : "false"));
    const bool is_own = wanted.mode == own.mode && wanted.offload_inputs == own.offload_inputs &&
                        (wanted.mode != Mode::kSelective || wanted.selective_option == own.selective_option);
    return Change{is_own ? Strings() : overrides,
                  [wanted](Options& options) { options.activation_checkpoint = wanted; }};
  };
  const auto selective = [&](const std::string& option) {
    return with({Mode::kSelective, option},
                {"--activation_checkpoint.mode=selective", "--activation_checkpoint.selective_ac_option=" + option});
  };
  const Strings full{"--activation_checkpoint.mode=full"};
  std::vector<Recomputation> all{{with({}, {"--activation_checkpoint.mode=none"}), 0},
                                 {selective("op"), 0.02},
                                 {selective("2"), 0.15},
                                 {with({Mode::kFull}, full), 0.3}};
  if (given.job.device != DeviceChoice::kCpu)
    all.push_back({with({.mode = Mode::kFull, .offload_inputs = true}, full), 0.32});
  return all;
}

/// A step on an H100, only to rank the ways. `state` is the job's plan without its passes.
double estimated_seconds(const Plan& state, int64_t micro_batches, double extra_time) {
  constexpr double kFlops = 5e14, kDeviceBytes = 3e12, kHostBytes = 29e9;  // A second; the last one each way at once.
  const auto tokens = static_cast<double>(state.samples_per_step() * state.batch.length) / state.dims.world.size();
  // Whatever its size, a pass reads the gathered weights twice, and adds to the gradients.
  const double each_pass =
      2 * (state.frozen_bytes + state.compute_copy_bytes) * state.dims.dp_shard.size() + 3 * state.gradient_bytes;
  return (1 + extra_time) * state.flops_per_token * tokens / kFlops +
         (static_cast<double>(micro_batches) * each_pass + 2 * state.persistent_bytes()) / kDeviceBytes +
         state.offloaded_bytes / kHostBytes;
}

/// Plans take time, so the search takes a peak as the sum of two parts, and plans each part once: what persists, by the
/// storage and by whether passes are summed; and what the passes add, by their size and the recomputation. The way that
/// it settles on is planned whole.
class Search {
 public:
  Search(const Options& options, const Plan& plan, double limit) : options_(options), plan_(plan), limit_(limit) {}

  std::vector<WayToFit> run() {
    std::vector<WayToFit> ways;
    for (const Candidate& candidate : candidates()) {
      const Change change = *candidate.storage + candidate.size->change + candidate.recomputation->change;
      if (change.overrides.empty() || (!ways.empty() && change.rounding > 0)) continue;
      const auto known = added_by_passes_.find({candidate.size, candidate.recomputation});
      if (known != added_by_passes_.end() && candidate.persistent_bytes + known->second > limit_) continue;
      const std::optional<Plan> whole = plan_with(change, /*with_passes=*/true);
      added_by_passes_[{candidate.size, candidate.recomputation}] =
          whole ? whole->tensor_bytes() - whole->persistent_bytes() : INFINITY;
      if (!whole || whole->tensor_bytes() > limit_) continue;
      ways.push_back({change.overrides, change.rounding > 0, whole->tensor_bytes(), whole->host_bytes()});
      if (change.rounding == 0) break;
    }
    return ways;
  }

 private:
  struct Candidate {
    const Change* storage;
    const PassSize* size;
    const Recomputation* recomputation;
    double persistent_bytes, seconds;
  };

  /// Nothing if the mesh or the model rules the change out.
  std::optional<Plan> plan_with(const Change& change, bool with_passes) const {
    Options changed = options_;
    change.apply(changed);
    try {
      Plan plan = make_plan(changed, plan_.dims.world.size(), plan_.dtype, with_passes);
      return plan.obstacle.empty() ? std::optional(std::move(plan)) : std::nullopt;
    } catch (const InputError&) {
      return std::nullopt;
    }
  }

  /// Those whose state alone fits, the fastest first.
  std::vector<Candidate> candidates() const {
    std::vector<Candidate> all;
    for (const Change& storage : storages_) {
      std::optional<Plan> state;
      for (size_t i = 0; i < sizes_.size(); ++i) {
        if (i == 0 || (i == 1 && plan_.batch.micro_batches == 1)) state = plan_with(storage + sizes_[i].change, false);
        if (!state || state->persistent_bytes() > limit_) break;
        const int64_t passes = plan_.batch.samples_per_rank() / sizes_[i].sequences;
        for (const Recomputation& recomputation : recomputations_) {
          all.push_back({&storage, &sizes_[i], &recomputation, state->persistent_bytes(),
                         (1 + storage.rounding) * estimated_seconds(*state, passes, recomputation.extra_time)});
        }
      }
    }
    std::ranges::stable_sort(all, {}, &Candidate::seconds);
    return all;
  }

  const Options& options_;
  const Plan& plan_;
  double limit_;
  std::vector<Change> storages_ = storages(options_, plan_.dtype, [this](const Change& change) {
    return plan_with(change, /*with_passes=*/false).has_value();
  });
  std::vector<PassSize> sizes_ = pass_sizes(options_, plan_);
  std::vector<Recomputation> recomputations_ = recomputations(options_);
  std::map<std::pair<const PassSize*, const Recomputation*>, double> added_by_passes_;
};

}  // namespace

std::vector<WayToFit> ways_to_fit(const Options& options, const Plan& plan, double limit_bytes) {
  return Search(options, plan, limit_bytes).run();
}

std::string advice_to_fit(const Options& options, const Plan& plan, double limit_bytes) {
  if (!plan.obstacle.empty()) {
    return "This model's passes cannot be planned, so try these in turn: a smaller training.local_batch_size under the "
           "same global_batch_size, activation_checkpoint.mode=full, optimizer.state_dtype=int8 with master_bits=24, "
           "training.enable_cpu_offload, and more ranks.";
  }
  std::string text;
  for (const WayToFit& way : ways_to_fit(options, plan, limit_bytes)) {
    text += str(text.empty() ? str("The fastest settings that fit into ", format_bytes(limit_bytes))
                             : "\nThe fastest that keep the numerics",
                " (peak ", format_bytes(way.peak_bytes), options.validation.enable ? " with validation" : "",
                way.host_bytes > 0 ? ", and on the host " : "", way.host_bytes > 0 ? format_bytes(way.host_bytes) : "",
                way.changes_numerics ? "; they round more" : "", "):\n  ", join(way.overrides, " "));
  }
  if (!text.empty()) {
    const bool is_exact = plan.has_experts && plan.dims.ep.size() > 1 && plan.has_exact_dispatch;
    return text +
           (is_exact ? "\nThese peaks are for exact expert dispatch, which is not captured, at even loads." : "");
  }
  return str("No pass size, recomputation, compact state or offload is known to fit into ", format_bytes(limit_bytes),
             ". Shard the model over more ranks (NGPU)", options.lora.is_on() ? "" : ", train adapters (lora.rank)",
             plan.frozen_bytes > 0 && !options.training.float8 ? ", halve the frozen weights (training.float8)" : "",
             ", or reduce training.seq_len. With parallelism.context_parallel_degree, ranks share each sequence.");
}

// If the plan says that the job fits, something else has taken memory, and the advice aims lower.
std::string memory_advice(const Options& options, const Plan& plan, const DeviceInfo& device) {
  constexpr double kShareOfFailedPeak = 0.9;
  const Plan whole = plan.has_passes ? plan : make_plan(options, plan.dims.world.size(), plan.dtype);
  const double limit =
      std::min(options.training.memory_limit(device.memory_bytes, whole.nccl_bytes()), device.memory_bytes);
  return str(
      "out of memory on ", device.name, " (", format_bytes(device.memory_bytes),
      " in all). Weights, gradients and optimizer state take ", format_bytes(plan.persistent_bytes()),
      " per rank, and `rhea plan` has the rest. ",
      plan.has_experts && plan.dims.ep.size() > 1
          ? "A lower parallelism.expert_kept_load or expert_dispatch=exact saves memory. "
          : "",
      advice_to_fit(options, whole, whole.tensor_bytes() > limit ? limit : kShareOfFailedPeak * whole.tensor_bytes()));
}

}  // namespace rhea
