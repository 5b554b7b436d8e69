// A rehearsal in words.
#include <iomanip>

#include "rhea/framework/plan/rehearsal.h"

namespace rhea {
namespace {

std::string milliseconds(double seconds) { return fixed(1000 * seconds, 1); }

std::string table_row(const std::string& name, const Strings& cells) {
  std::string row = str("  ", std::left, std::setw(32), name);
  for (const std::string& cell : cells) row += str(std::setw(12), cell);
  return row + '\n';
}

}  // namespace

std::string Rehearsal::to_string() const {
  const LinkSpeeds& links = options.links;
  const double tokens_per_second = static_cast<double>(plan.samples_per_step() * plan.batch.length) / step_seconds;
  const double per_gpu = tokens_per_second / options.world_size;
  std::string text = str(
      "Mesh:    ", plan.dims.to_string(), "\nDevice:  ", device.name,
      "\nLinks:   modelled, not measured: ", links.inside_node, " GB/s inside a node of ", links.gpus_per_node,
      " GPUs, and ", links.between_nodes, " GB/s for each GPU between nodes\n\nStep:    ", milliseconds(step_seconds),
      " ms", free_seconds ? str(" (", milliseconds(*free_seconds), " ms with free links)") : "",
      "\nSpeed:   ", with_commas(std::llround(tokens_per_second)), " tokens/s, ", with_commas(std::llround(per_gpu)),
      " for each GPU",
      device.peak_flops ? str(", MFU ", fixed(100 * per_gpu * plan.flops_per_token / *device.peak_flops, 1), "%") : "",
      "\nMemory:  ", format_bytes(peak_bytes), " at the peak (", format_bytes(reserved_bytes),
      " reserved), without NCCL's buffers\n");
  if (plan.pipeline) {
    text += str("\nPipeline: ", plan.pipeline->summary, '\n', table_row("rank: layers", {"busy, ms", "idle", "peak"}));
    for (size_t r = 0; r < ranks.size(); ++r) {
      const double idle = std::max(0.0, 1 - ranks[r].busy_seconds / step_seconds);
      text += table_row(
          str(r, ": ", plan.pipeline->ranks[r].layers),
          {milliseconds(ranks[r].busy_seconds), fixed(100 * idle, 1) + "%", format_bytes(ranks[r].peak_bytes)});
    }
  }
  if (collectives.empty()) return text;
  text += '\n' + table_row("In a step", {"launches", "link, ms", "lost, ms"});
  for (const auto& [kind, launches, link_seconds, lost_seconds] : collectives)
    text +=
        table_row(kind, {str(launches), milliseconds(link_seconds), lost_seconds ? milliseconds(*lost_seconds) : "-"});
  if (options.breakdown != RehearsalOptions::Breakdown::kEach) return text;
  return text +
         "  Lost time is how much faster the step is when that kind alone is free. No rank waits for a slower one.\n";
}

}  // namespace rhea
