#pragma once

#include "rhea/framework/base/name_pattern.h"
#include "rhea/framework/optim/rule.h"
#include "rhea/framework/optim/schedule.h"

namespace rhea {

/// A rule with its options, and the parameters that it is for.
struct GroupOptions {
  std::string label = "optimizer";  ///< Its key in the config.
  std::vector<Role> roles;          ///< Empty means any.
  std::optional<NamePattern> pattern;
  bool must_be_used = false;

  std::string name = "adamw";
  std::shared_ptr<Rule> rule;
  StepOptions step;
  bool has_own_state_dtype = false;  ///< So that it does not follow optimizer.state_dtype.

  bool hyperball = false;
  std::vector<Schema::RampedOption> ramps;
  Value values;                        ///< The group's section, resolved.
  Value schedule_changes;              ///< Its lr_scheduler, as the user wrote it.
  std::optional<LrSchedule> schedule;  ///< If it has one of its own. That has total_steps.

  bool selects(const std::string& parameter, Role role) const;

  /// A new rule with the options of that step, and its `eps` multiplied.
  std::shared_ptr<Rule> rule_at(int64_t run_step, double eps_factor) const;
};

struct AverageOptions {
  std::optional<double> horizon;
  int64_t start_step = 1;
  double share = 1;
  std::vector<Role> excluded_roles;

  void describe(Schema& s);
};

struct QkClipOptions {
  std::optional<double> threshold;
  double query_share = 0.5;

  void describe(Schema& s);
};

struct OptimizerOptions {
  /// The user's groups, the rule's companions, and last the rule itself. A parameter joins the first that selects it.
  std::vector<GroupOptions> groups;

  int master_bits = 32;
  AverageOptions ema;
  QkClipOptions qk_clip;

  void describe(Schema& s);
  const GroupOptions& main() const { return groups.back(); }

  /// Gives each group that changes the run's schedule one of its own.
  void derive_schedules(const LrSchedule& of_run, int64_t training_steps);
};

}  // namespace rhea
