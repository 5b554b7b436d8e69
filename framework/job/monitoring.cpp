#include "rhea/framework/job/monitoring.h"

#include <ATen/ATen.h>

#include "rhea/framework/base/name_pattern.h"
#include "rhea/framework/metrics/norms.h"

namespace rhea {

void ValidationOptions::describe(Schema& s) {
  constexpr int kMost = 1 << 24;
  s.field("enable", enable, "Log `val_loss`, and the scores of any sets and tasks");
  data.describe(s);
  bool is_random = data.kind == DataOptions::Kind::kRandom;
  s.list("sets", "Further sets, each with a `name` and the three keys above", [&](Schema& entry) {
    auto& [name, set] = sets.emplace_back("", DataOptions{.shuffle = false, .keep_tail = true});
    entry.field("name", name, "For the log");
    entry.require(!name.empty(), "name", "is not set");
    entry.require(std::ranges::count(sets, name, &decltype(sets)::value_type::first) == 1, "name",
                  "is that of another set");
    set.describe(entry);
    entry.require(set.kind == DataOptions::Kind::kRandom || !set.parts.empty(), "dataset_path", "is not set");
    is_random |= set.kind == DataOptions::Kind::kRandom;
  });
  s.path("tasks", tasks, "Files from scripts/prepare_task.py, or their folder; a task has its file's name");
  s.require(!enable || is_random || !data.parts.empty() || !sets.empty() || !tasks.empty(), "dataset_path",
            "is not set");
  s.field("local_batch_size", local_batch_size, "Sequences in one pass of a rank; null means as in training")
      .between(1, kMost);
  s.field("seq_len", seq_len, "Tokens in a sequence; null means as in training").between(1, kMost);
  s.field("freq", freq, "Validate every this many steps, and at the last").at_least(1);
  s.field("steps", steps, "Take this many of training's global batches; -1 takes every token once").between(-1, kMost);
  s.require(steps > 0 || (steps < 0 && !is_random), "steps", "must be at least 1",
            is_random ? " for random data" : ", or -1");
}

void NormOptions::describe(Schema& s) {
  s.field("log_norm_freq", log_norm_freq, "Log norms of weights and updates every this many steps; 0 is off")
      .at_least(0);
  Strings accepted{"default", "all", "rms_to_l1"};
  accepted.insert(accepted.begin() + 2, norm_names().begin(), norm_names().end());
  s.choices("norms_to_log", norms, accepted, "`default` is the first five; `rms_to_l1` is an old name of `rms_to_inf`");
  s.require(!norms.empty() || log_norm_freq == 0, "norms_to_log",
            "is empty. Name some norms, or set log_norm_freq to 0.");
  s.field("norm_parameters", patterns,
          "Regular expressions for the parameters to track; none means the embedding and the head");

  const Strings asked = std::exchange(norms, {});
  const auto has = [&](const std::string& word) { return std::ranges::count(asked, word) > 0; };
  for (int i = 0; i < std::ssize(norm_names()); ++i) {
    const std::string& name = norm_names()[i];
    if (has(name) || has("all") || (has("default") && i < kDefaultNorms) || (name == "rms_to_inf" && has("rms_to_l1")))
      norms.push_back(name);
  }
}

void NormOptions::mark_tracked(const Parameters& parameters) const {
  if (log_norm_freq == 0) return;
  const auto track = [&](const std::function<bool(const Parameter&)>& is_wanted) {
    for (Parameter* p : parameters) {
      if (is_wanted(*p)) p->update.emplace(at::zeros_like(p->master.padded(), at::kFloat), p->layout());
    }
  };
  if (patterns.empty()) track([](const Parameter& p) { return p.role == Role::kEmbedding || p.role == Role::kHead; });
  for (const std::string& text : patterns) {
    const NamePattern pattern(text, "metrics.norm_parameters");
    pattern.require_a_match(names_of(parameters));
    track([&](const Parameter& p) { return pattern.matches(p.name); });
  }
}

void ProfilingOptions::describe(Schema& s) {
  s.field("enable_profiling", enable_profiling, "Write traces for Perfetto to profile/ in the dump folder");
  s.field("profile_freq", profile_freq, "Trace every this many steps").at_least(3);
}

}  // namespace rhea
