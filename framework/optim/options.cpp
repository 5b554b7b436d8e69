#include "rhea/framework/optim/options.h"

#include <algorithm>

#include "rhea/framework/optim/matrix_rule.h"

namespace rhea {
namespace {

template <class Kind>
bool is_a(const Rule& rule) {
  return dynamic_cast<const Kind*>(&rule) != nullptr;
}

/// A group shares the main learning rate, weight decay and state dtype, and with the same rule all its other options
/// too.
void describe_rule(Schema& s, GroupOptions& group, const GroupOptions* main, const Value& main_values) {
  if (main != nullptr) group.name = main->name;
  s.choice("name", group.name, optimizer_registry().names(), "The update rule");
  group.rule = optimizer_registry().make(group.name);
  if (!is_a<ElementwiseRule>(*group.rule) && !is_a<MatrixRule>(*group.rule)) {
    throw InputError("the optimizer ", group.name,
                     " derives from Rule alone. Derive it from MatrixRule, or register a ",
                     "struct with RHEA_REGISTER_ELEMENTWISE_OPTIMIZER.");
  }
  group.step = group.rule->defaults();
  if (main != nullptr) {
    if (group.name == main->name) s.inherit(main_values);
    group.step.lr = main->step.lr;
    group.step.weight_decay = main->step.weight_decay;
    group.step.bf16_state = main->step.bf16_state;
  }
  s.field("lr", group.step.lr, "Peak learning rate").in_fp32().between(0, 1e9);
  s.field("weight_decay", group.step.weight_decay, "Each step shrinks the weights by lr x weight_decay")
      .in_fp32()
      .at_least(0);
  s.field("cautious_wd", group.step.cautious_wd, "Decay a weight only where the update also moves it towards zero");
  s.choice("state_dtype", group.step.bf16_state, {{"float32", false}, {"bfloat16", true}},
           "Dtype of the state that is kept for each weight; bfloat16 is rounded stochastically");
  group.rule->describe(s);
  group.rule->settle(s, group.step);
}

/// What a group inherits: the main options, under the defaults of a companion that has all the group's roles.
Value values_for_roles(const std::vector<Role>& roles, const std::vector<Companion>& companions, Value values) {
  for (const Companion& companion : companions) {
    const auto covered = [&](Role role) { return std::ranges::count(companion.roles, role) > 0; };
    if (roles.empty() || !std::ranges::all_of(roles, covered)) continue;
    const Value defaults = parse_yaml(companion.defaults, companion.section);
    values.items.insert(values.items.begin(), defaults.items.begin(), defaults.items.end());
  }
  return values;
}

void describe_selection(Schema& s, GroupOptions& group) {
  Strings roles;
  std::optional<std::string> pattern;
  s.choices("roles", roles, {kRoleNames.begin(), kRoleNames.end()}, "Selects parameters with one of these roles");
  s.field("pattern", pattern, "Selects parameters in whose name this regular expression is found");
  s.require(pattern || !roles.empty(), "pattern", "or roles must say which parameters the group is for");
  for (const std::string& role : roles)
    group.roles.push_back(static_cast<Role>(std::ranges::find(kRoleNames, role) - kRoleNames.begin()));
  if (pattern) group.pattern.emplace(*pattern, group.label);
}

}  // namespace

Registry<Rule>& optimizer_registry() {
  static Registry<Rule> registry("optimizer", {"adamw", "dion2", "dion3", "disco", "lion", "muon", "normuon", "scion"});
  return registry;
}

bool GroupOptions::selects(const std::string& parameter, Role role) const {
  return (roles.empty() || std::ranges::count(roles, role) > 0) && (!pattern || pattern->matches(parameter));
}

void OptimizerOptions::describe(Schema& s) {
  GroupOptions own;
  describe_rule(s, own, nullptr, {});
  const Value own_values = s.resolved();
  const std::vector<Companion> companions = own.rule->companions();

  groups.clear();
  s.list("groups",
         "Overrides for the parameters with given `roles` or a name `pattern`; the first group that matches wins",
         [&](Schema& item) {
           GroupOptions& group = groups.emplace_back(GroupOptions{
               .label = str(item.origin(), ": optimizer.groups[", groups.size(), "]"), .must_be_used = true});
           item.require(companions.empty() || item.is_set("name"), "name", "must be given, because ", own.name,
                        " treats parameters differently by their role");
           describe_selection(item, group);
           describe_rule(item, group, &own, values_for_roles(group.roles, companions, own_values));
         });
  for (const Companion& companion : companions) {
    GroupOptions& group =
        groups.emplace_back(GroupOptions{.label = "optimizer." + companion.section, .roles = companion.roles});
    s.section(companion.section, [&](Schema& section) {
      section.inherit(parse_yaml(companion.defaults, own.name));
      describe_rule(section, group, &own, own_values);
    });
  }
  groups.push_back(std::move(own));
}

}  // namespace rhea
