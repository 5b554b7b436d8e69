#include "rhea/framework/train/plan.h"

#include <ATen/ATen.h>

#include <iomanip>

#include "rhea/framework/train/step.h"

namespace rhea {
namespace {

constexpr int kAllocationUnit = 512;  // Of LibTorch's CUDA allocator.

/// Stands in for the meta device's allocator while it lives, and counts the bytes that this thread asks for.
class MemoryCounter {
 public:
  MemoryCounter() {
    static Allocator allocator;
    c10::SetAllocator(at::kMeta, &allocator, UINT8_MAX);
    live = peak = 0;
  }
  ~MemoryCounter() { c10::SetAllocator(at::kMeta, before_, UINT8_MAX); }
  MemoryCounter(const MemoryCounter&) = delete;
  MemoryCounter& operator=(const MemoryCounter&) = delete;

  static inline thread_local int64_t live = 0, peak = 0;

 private:
  struct Allocator final : c10::Allocator {
    c10::DataPtr allocate(size_t bytes) override {
      auto size = std::make_unique<int64_t>(round_up(static_cast<int64_t>(bytes), kAllocationUnit));
      peak = std::max(peak, live += *size);
      return {nullptr, size.release(),
              [](void* context) { live -= *std::unique_ptr<int64_t>(static_cast<int64_t*>(context)); }, at::kMeta};
    }
    void copy_data(void* /*to*/, const void* /*from*/, size_t /*count*/) const override {}
  };

  c10::Allocator* before_ = c10::GetAllocator(at::kMeta);
};

double bytes_of(const Tensor& tensor) { return static_cast<double>(tensor.nbytes()); }

class TrafficCounter final : public Communicator {
 public:
  TrafficCounter(const Mesh& mesh, std::vector<Plan::Traffic>& traffic)
      : mesh_(mesh.name()), ranks_(mesh.size()), traffic_(traffic) {}

  Pending all_gather(Tensors wholes, Tensors /*pieces*/) override { return count("all-gather", wholes, 1); }
  Pending reduce_scatter(Tensors /*pieces*/, Tensors wholes) override { return count("reduce-scatter", wholes, 1); }
  Pending all_reduce(Tensors tensors) override { return count("all-reduce", tensors, 2); }
  Pending all_to_all(Tensor /*received*/, Tensor sent, Shape /*receive_counts*/, Shape /*send_counts*/) override {
    return count("all-to-all", {sent}, 1);
  }

 private:
  Pending count(const std::string& collective, const Tensors& wholes, int rounds) {
    auto entry = std::ranges::find_if(
        traffic_, [&](const auto& other) { return other.mesh == mesh_ && other.collective == collective; });
    if (entry == traffic_.end()) entry = traffic_.insert(entry, {mesh_, collective, ranks_});
    entry->launches += 1;
    for (const Tensor& whole : wholes) entry->bytes += bytes_of(whole) * rounds * (ranks_ - 1) / ranks_;
    return {};
  }

  std::string mesh_;
  int ranks_;
  std::vector<Plan::Traffic>& traffic_;
};

}  // namespace

Plan make_plan(const Options& options, int world_size, at::ScalarType dtype, bool with_passes) {
  Plan plan{.dims = ParallelDims(options.parallelism, world_size, 0)};
  ParallelDims counted = plan.dims;
  counted.connect([&](const Mesh& mesh) { return std::make_shared<TrafficCounter>(mesh, plan.traffic); });
  const CompileScope as_written(make_backend({.backend = "eager"}));
  const MemoryCounter counter;
  TrainStep step(options, counted, at::kMeta, dtype);

  plan.batch = step.batch_plan();
  plan.vocab_size = step.model().head().vocab_size();
  plan.flops_per_token = step.model().flops_per_token(plan.batch.length);
  for (const Parameter* parameter : step.model().parameters()) {
    plan.parameters += parameter->layout().global_numel();
    plan.has_experts = plan.has_experts || parameter->role == Role::kExpert;
    plan.master_bytes += bytes_of(parameter->master.padded());
    plan.gradient_bytes += bytes_of(parameter->grad.padded());
    plan.compute_copy_bytes += parameter->has_compute_copy() ? bytes_of(parameter->compute.padded()) : 0;
  }
  for (const StateTensor& state : step.optimizer().state()) plan.optimizer_bytes += bytes_of(state.value.padded());
  plan.grouping = step.optimizer().grouping();
  try {
    if (with_passes) {
      step.compute_gradients();
      step.optimizer().rehearse();
    }
  } catch (const c10::Error& error) {
    plan.obstacle = error.msg().substr(0, error.msg().find(". "));
  }
  plan.peak_bytes = std::max(plan.persistent_bytes(), static_cast<double>(MemoryCounter::peak));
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

std::string memory_advice(const Plan& plan, const DeviceInfo& device) {
  const bool state_is_too_large = plan.persistent_bytes() > 0.9 * device.memory_bytes;
  return str("out of memory on ", device.name, " (", format_bytes(device.memory_bytes),
             " in all). Weights, gradients and optimizer state take ", format_bytes(plan.persistent_bytes()),
             " per rank. ",
             state_is_too_large
                 ? "Shard them over more ranks (NGPU), or reduce the model."
                 : "Reduce training.local_batch_size (training.global_batch_size keeps the batch, by accumulating) or "
                   "training.seq_len, set activation_checkpoint.mode=full, or use more ranks.",
             plan.has_experts && plan.dims.ep.size() > 1 ? " parallelism.expert_dispatch=exact also saves memory." : "",
             " `rhea plan` predicts the memory needed.");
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

std::string Plan::to_string() const {
  std::ostringstream out;
  const auto memory = [&](std::string_view kind, double bytes) {
    out << "  " << std::left << std::setw(44) << kind << std::right << std::setw(12) << format_bytes(bytes) << '\n';
  };
  const int64_t sequences = batch.samples_per_rank() * dims.batch.size();
  out << "Mesh:   " << dims.to_string() << "\nModel:  " << with_commas(parameters)
      << " parameters\nBatch:  " << with_commas(sequences * batch.length) << " tokens = " << dims.batch.size()
      << " data-parallel ranks x " << batch.micro_batches << " passes x " << batch.size << " sequences x "
      << batch.length << "\n\nMemory per rank\n";
  memory("master weights", master_bytes);
  memory("gradients", gradient_bytes);
  memory("16-bit weights", compute_copy_bytes);
  memory("optimizer state", optimizer_bytes);
  if (!obstacle.empty())
    return str(out.view(),
               "\nActivations and traffic are not known, because the passes do not run without data: ", obstacle, "\n");
  memory("activations, gathered weights and scratch", peak_bytes - persistent_bytes());
  memory("peak", peak_bytes);
  out << "\nSent per rank and step" << (traffic.empty() ? ": nothing" : "") << '\n';
  for (const Traffic& entry : traffic) {
    memory(str(entry.collective, " on ", entry.mesh, " (", entry.ranks, "), ", entry.launches, " x"), entry.bytes);
  }
  return std::move(out).str();
}

}  // namespace rhea
