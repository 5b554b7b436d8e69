// A plan in words.
#include <iomanip>

#include "rhea/framework/parallel/schedules/simulation.h"
#include "rhea/framework/plan/plan.h"

namespace rhea {
namespace {

std::string memory_line(std::string_view kind, double bytes) {
  return str("  ", std::left, std::setw(44), kind, std::right, std::setw(12), format_bytes(bytes), '\n');
}

std::string percent(double share) { return fixed(100 * share, 1) + "%"; }

std::string pipeline_table(const Plan::Pipeline& pipeline, bool knows_activations) {
  int stages_width = 6;
  int layers_width = 6;
  for (const Plan::Pipeline::Rank& rank : pipeline.ranks) {
    stages_width = std::max(stages_width, static_cast<int>(rank.stages.size()));
    layers_width = std::max(layers_width, static_cast<int>(rank.layers.size()));
  }
  const auto row = [&](const auto& rank, const auto& stages, const auto& layers, const auto& state, const auto& peak,
                       const auto& idle) {
    return str("  ", std::left, std::setw(6), rank, std::setw(stages_width + 2), stages, std::setw(layers_width),
               layers, std::right, std::setw(12), state, std::setw(12), peak, std::setw(8), idle, '\n');
  };
  std::string text =
      str("\nPipeline: ", pipeline.summary, '\n', row("rank", "stages", "layers", "state", "peak", "idle"));
  for (size_t r = 0; r < pipeline.ranks.size(); ++r) {
    const Plan::Pipeline::Rank& rank = pipeline.ranks[r];
    text += row(r, rank.stages, rank.layers, format_bytes(rank.persistent_bytes),
                knows_activations ? format_bytes(rank.peak_bytes) : "?", percent(rank.idle_share));
  }
  return text + str("  Idle time is simulated from each stage's FLOPs, with free links. With equal stages it would be ",
                    percent(pipeline.even_idle_share), ".\n");
}

}  // namespace

std::string Plan::count_parameters() const {
  return str(
      with_commas(parameters), " parameters",
      trained_parameters < parameters ? str(", of which ", with_commas(trained_parameters), " are trained") : "");
}

std::string Plan::to_string() const {
  std::string text = str("Mesh:   ", dims.to_string(), "\nModel:  ", count_parameters(),
                         "\nBatch:  ", with_commas(samples_per_step() * batch.length), " tokens = ", dims.batch.size(),
                         " data-parallel ranks x ", batch.micro_batches, pipeline ? " micro-batches x " : " passes x ",
                         batch.size, " sequences x ", batch.length, '\n');
  if (pipeline) text += pipeline_table(*pipeline, obstacle.empty());
  const std::string which = pipeline ? str(", on pipeline rank ", dims.pp.rank(), ", the fullest") : "";
  text += str("\nMemory per rank", which, '\n', frozen_bytes > 0 ? memory_line("frozen weights", frozen_bytes) : "",
              memory_line("master weights", master_bytes), memory_line("gradients", gradient_bytes),
              memory_line("16-bit weights", compute_copy_bytes), memory_line("optimizer state", optimizer_bytes));
  if (!obstacle.empty())
    return str(text, "\nActivations and traffic are not known, because the passes do not run without data: ", obstacle,
               "\n");
  text += str(memory_line("activations, gathered weights and scratch", peak_bytes - persistent_bytes()),
              memory_line("peak", peak_bytes));
  if (validation_bytes > 0) text += memory_line("and for validation", validation_bytes);
  if (communicators > 0)
    text += memory_line(str("and for NCCL's ", communicators, " communicators, about"), nccl_bytes());
  text += str("\nSent per rank and step", which, traffic.empty() ? ": nothing\n" : "\n");
  for (const Traffic& entry : traffic)
    text += memory_line(str(entry.collective, " on ", entry.mesh, " (", entry.ranks, "), ", entry.launches, " x"),
                        entry.bytes);
  return text;
}

std::string Plan::draw_schedule() const { return draw(schedules); }

std::string memory_advice(const Plan& plan, const DeviceInfo& device) {
  const bool state_is_too_large = plan.persistent_bytes() > 0.9 * device.memory_bytes;
  return str(
      "out of memory on ", device.name, " (", format_bytes(device.memory_bytes),
      " in all). Weights, gradients and optimizer state take ", format_bytes(plan.persistent_bytes()), " per rank. ",
      state_is_too_large
          ? "Shard them over more ranks (NGPU), or reduce the model."
          : str(plan.pipeline
                    ? "Reduce parallelism.pipeline_parallel_microbatch_size"
                    : "Reduce training.local_batch_size (training.global_batch_size keeps the batch, by accumulating)",
                " or training.seq_len, set activation_checkpoint.mode=full (or auto, with a lower "
                "training.memory_limit_gib), or use more ranks. With "
                "parallelism.context_parallel_degree, ranks share each sequence."),
      plan.has_experts && plan.dims.ep.size() > 1
          ? " A lower parallelism.expert_kept_load or expert_dispatch=exact also saves memory."
          : "",
      " `rhea plan` predicts the memory needed.");
}

}  // namespace rhea
