#include "rhea/framework/parallel/schedules/simulation.h"

#include <algorithm>
#include <iomanip>
#include <map>
#include <optional>
#include <utility>

#include "rhea/framework/base/error.h"

namespace rhea {
namespace {

double time_for(const Action& action, const StageCost& cost) {
  if (action.kind == Action::kForward) return cost.forward;
  return (action.kind != Action::kBackwardWeights ? cost.backward_input : 0) +
         (action.kind != Action::kBackwardInput ? cost.backward_weights : 0);
}

/// The computation whose result this one needs. kBackwardInput also stands for a whole backward pass.
std::optional<Action> input_of(const Action& action, int stages) {
  const auto [kind, stage, micro_batch] = action;
  if (kind == Action::kForward) return stage > 0 ? std::optional(Action{kind, stage - 1, micro_batch}) : std::nullopt;
  if (kind == Action::kBackwardWeights) return Action{Action::kBackwardInput, stage, micro_batch};
  if (stage == stages - 1) return Action{Action::kForward, stage, micro_batch};
  return Action{Action::kBackwardInput, stage + 1, micro_batch};
}

std::string label_of(const Action& action) { return str(action.stage, "FBIW"[action.kind], action.micro_batch); }

}  // namespace

double Timeline::idle_share(int rank) const {
  double busy = 0;
  for (const Entry& entry : ranks.at(rank)) busy += entry.end - entry.start;
  return std::max(0.0, 1 - busy / duration);
}

Timeline simulate(const std::vector<Schedule>& schedules, const std::vector<StageCost>& costs, double message_time) {
  const std::vector<int> rank_of = ranks_of_stages(schedules);
  Timeline timeline;
  timeline.ranks.resize(schedules.size());
  std::map<Action, double> finished;
  std::vector<size_t> next(schedules.size());
  for (bool moved = true; std::exchange(moved, false);) {
    for (size_t rank = 0; rank < schedules.size(); ++rank) {
      for (auto& entries = timeline.ranks[rank]; next[rank] < schedules[rank].size(); ++next[rank]) {
        Action action = schedules[rank][next[rank]];
        if (!action.computes()) continue;
        const std::optional<Action> input = input_of(action, static_cast<int>(costs.size()));
        if (input && !finished.contains(*input)) break;
        const bool is_sent = input && std::cmp_not_equal(rank_of[input->stage], rank);
        const double ready = input ? finished[*input] + (is_sent ? message_time : 0) : 0;
        const double start = std::max(ready, entries.empty() ? 0 : entries.back().end);
        const double end = start + time_for(action, costs.at(action.stage));
        entries.push_back({action, start, end});
        if (action.kind == Action::kBackward) action.kind = Action::kBackwardInput;
        finished[action] = end;
        timeline.duration = std::max(timeline.duration, end);
        moved = true;
      }
    }
  }
  for (size_t rank = 0; rank < schedules.size(); ++rank) {
    if (next[rank] < schedules[rank].size())
      throw Error("the schedule deadlocks: rank ", rank, " can never start ", label_of(schedules[rank][next[rank]]));
  }
  return timeline;
}

std::string draw(const std::vector<Schedule>& schedules) {
  constexpr size_t kColumns = 108;
  const Timeline timeline = simulate(schedules, std::vector<StageCost>(ranks_of_stages(schedules).size()));
  size_t cell = 0;  // The columns of one unit of time.
  for (const auto& entries : timeline.ranks) {
    for (const Timeline::Entry& entry : entries) cell = std::max(cell, label_of(entry.action).size() + 1);
  }
  Strings rows;
  for (const auto& entries : timeline.ranks) {
    std::string& row = rows.emplace_back();
    while (row.size() < cell * static_cast<size_t>(timeline.duration)) row += "." + std::string(cell - 1, ' ');
    for (const auto& [action, start, end] : entries) {
      std::string label = label_of(action);
      label.resize(cell * static_cast<size_t>(end - start) - 1, action.kind == Action::kBackward ? '-' : ' ');
      row.replace(cell * static_cast<size_t>(start), label.size(), label);
    }
  }
  std::string text =
      "2F5 is stage 2's forward pass of micro-batch 5. B is a backward pass, I and W are its halves for the input and "
      "the weights,\nand a dot is idle time. All stages are drawn equally long.\n";
  const size_t width = kColumns / cell * cell;
  for (size_t first = 0; first < rows[0].size(); first += width) {
    text += '\n';
    for (size_t rank = 0; rank < rows.size(); ++rank) {
      const std::string part = rows[rank].substr(first, width);
      text += str("  rank ", std::left, std::setw(4), rank, part.substr(0, part.find_last_not_of(' ') + 1), '\n');
    }
  }
  return text;
}

}  // namespace rhea
