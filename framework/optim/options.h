#pragma once

#include "rhea/framework/base/name_pattern.h"
#include "rhea/framework/optim/rule.h"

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

  bool selects(const std::string& parameter, Role role) const;
};

struct OptimizerOptions {
  /// The user's groups, the rule's companions, and last the rule itself. A parameter joins the first that selects it.
  std::vector<GroupOptions> groups;

  void describe(Schema& s);
  const GroupOptions& main() const { return groups.back(); }
};

}  // namespace rhea
