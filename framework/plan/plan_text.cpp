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
  const std::string on_host =
      str(host_bytes() > 0 ? "\nHost memory per rank\n" : "",
          offloaded_bytes > 0 ? memory_line("offloaded", offloaded_bytes) : "",
          async_save_bytes > 0 ? memory_line("the copy for checkpoint.async_mode", async_save_bytes) : "");
  if (!obstacle.empty())
    return str(text, on_host,
               "\nActivations and traffic are not known, because the passes do not run without data: ", obstacle, "\n");
  text += str(memory_line("activations, gathered weights and scratch", peak_bytes - persistent_bytes()),
              memory_line("peak", peak_bytes));
  if (validation_bytes > 0) text += memory_line("and for validation", validation_bytes);
  if (communicators > 0)
    text += memory_line(str("and for NCCL's ", communicators, " communicators, about"), nccl_bytes());
  text += str(on_host, "\nSent per rank and step", which, traffic.empty() ? ": nothing\n" : "\n");
  for (const Traffic& entry : traffic)
    text += memory_line(str(entry.collective, " on ", entry.mesh, " (", entry.ranks, "), ", entry.launches, " x"),
                        entry.bytes);
  return text;
}

std::string Plan::draw_schedule() const { return draw(schedules); }

}  // namespace rhea
