#include "rhea/framework/optim/options.h"

#include <algorithm>

#include "rhea/framework/config/convert.h"
#include "rhea/framework/optim/matrix_rule.h"

namespace rhea {
namespace {

template <class Kind>
bool is_a(const Rule& rule) {
  return dynamic_cast<const Kind*>(&rule) != nullptr;
}

std::vector<Role> describe_roles(Schema& s, std::string_view name, std::string_view help) {
  Strings names;
  s.choices(name, names, {kRoleNames.begin(), kRoleNames.end()}, help);
  std::vector<Role> roles;
  for (const std::string& role : names)
    roles.push_back(static_cast<Role>(std::ranges::find(kRoleNames, role) - kRoleNames.begin()));
  return roles;
}

bool may_have_matrices(const GroupOptions& group) {
  return group.roles.empty() ||
         std::ranges::count(group.roles, Role::kMatrix) + std::ranges::count(group.roles, Role::kExpert) > 0;
}

bool gives_new_weight(const Rule& rule) {
  const auto* elementwise = dynamic_cast<const ElementwiseRule*>(&rule);
  return elementwise != nullptr && elementwise->traits().gives_new_weight;
}

/// Refuses what this rule cannot be combined with.
void check_rule(Schema& s, const GroupOptions& group) {
  const auto* elementwise = dynamic_cast<const ElementwiseRule*>(group.rule.get());
  const ElementwiseRule::Traits traits = elementwise != nullptr ? elementwise->traits() : ElementwiseRule::Traits();
  for (const Schema::RampedOption& option : group.ramps) {
    s.require(elementwise != nullptr ? !traits.options.empty() : option.is_tunable, option.name,
              "cannot follow a ramp, because ", group.name,
              " does not read it from the device. Of a matrix rule's options, --help ",
              "shows which can. In a plugin they have the type Tunable.");
  }
  s.require(!group.hyperball || may_have_matrices(group), "hyperball", "is only for the roles matrix and expert");
  if (!gives_new_weight(*group.rule)) return;
  s.require(!group.step.cautious_wd, "cautious_wd", "needs a direction, and ", group.name, " gives new weights");
  s.require(!group.hyperball, "hyperball", "needs a direction, and ", group.name, " gives new weights");
}

void describe_own_rate(Schema& s, GroupOptions& group) {
  double scale = 1;
  s.field("lr_scale", scale, "Multiplies this group's lr, which by default is the main one").in_fp32().between(0, 1e9);
  group.step.lr *= scale;
  group.schedule_changes = s.changes("lr_scheduler", "Keys of the section lr_scheduler that differ for this group");
}

/// A group shares the main learning rate, weight decay, state dtype and Hyperball, and with the same rule all its other
/// options too.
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
    Value inherited = main_values;
    std::erase_if(inherited.items,
                  [&](const Value& item) { return item.key == "hyperball" && !may_have_matrices(group); });
    if (group.name == main->name) s.inherit(inherited);
    group.step.lr = main->step.lr;
    group.step.weight_decay = main->step.weight_decay;
    group.step.state = main->step.state;
  }
  s.field("lr", group.step.lr, "Peak learning rate").in_fp32().between(0, 1e9);
  s.field("weight_decay", group.step.weight_decay, "Each step shrinks the weights by lr x weight_decay")
      .in_fp32()
      .at_least(0);
  s.field("cautious_wd", group.step.cautious_wd, "Decay a weight only where the update also moves it towards zero");
  using enum kernels::Storage;
  s.choice("state_dtype", group.step.state, {{"float32", kFloat32}, {"bfloat16", kBFloat16}, {"int8", kInt8}},
           "Dtype of the state that is kept for each weight; bfloat16 and int8 are rounded stochastically");
  group.has_own_state_dtype = main != nullptr && s.is_set("state_dtype");
  group.ramps = s.with_ramps(1, [&](Schema& own) { group.rule->describe(own); });
  group.rule->settle(s, group.step);
  if (main != nullptr) group.hyperball = main->hyperball && may_have_matrices(group) && !gives_new_weight(*group.rule);
  s.field("hyperball", group.hyperball,
          "Keep each of the blocks' matrices at its first norm, without weight decay; lr is then its relative step");
  if (main != nullptr) describe_own_rate(s, group);
  check_rule(s, group);
  group.values = s.resolved();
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
  std::optional<std::string> pattern;
  group.roles = describe_roles(s, "roles", "Selects parameters with one of these roles");
  s.field("pattern", pattern, "Selects parameters in whose name this regular expression is found");
  s.require(pattern || !group.roles.empty(), "pattern", "or roles must say which parameters the group is for");
  if (pattern) group.pattern.emplace(*pattern, group.label);
}

}  // namespace

Registry<Rule>& optimizer_registry() {
  static Registry<Rule> registry("optimizer");
  return registry;
}

bool GroupOptions::selects(const std::string& parameter, Role role) const {
  return (roles.empty() || std::ranges::count(roles, role) > 0) && (!pattern || pattern->matches(parameter));
}

std::shared_ptr<Rule> GroupOptions::rule_at(int64_t run_step, double eps_factor) const {
  if (ramps.empty() && eps_factor == 1) return rule;
  Value options = values;
  const auto multiply = [&](Value& number) {
    if (double eps = 0; detail::convert(number, eps)) number.text = detail::to_value(eps * eps_factor).text;
  };
  if (Value* eps = options.find("eps")) {
    multiply(*eps);
    for (Value& point : eps->items) multiply(point.items.back());
  }
  const std::shared_ptr<Rule> made = optimizer_registry().make(name);
  const auto describe = [&](Schema& s) {
    s.inherit(options);
    s.with_ramps(run_step, [&](Schema& own) { made->describe(own); });
  };
  Schema::read({}, describe, label);
  return made;
}

void AverageOptions::describe(Schema& s) {
  s.field("horizon", horizon, "Each step moves the average 1 / horizon of the way to the weights; null is off")
      .between(1, 1e6);
  s.field("start_step", start_step, "The average starts as the weights after this step").at_least(1);
  s.field("share", share, "Of the average in what is validated, sampled and exported; the rest is the weights")
      .between(0, 1);
  excluded_roles = describe_roles(s, "exclude", "Roles that are not averaged");
  for (const char* key : {"start_step", "share", "exclude"}) {
    s.require(horizon || !s.is_set(key) || s.is_set("horizon"), key, "needs optimizer.ema.horizon");
  }
}

void QkClipOptions::describe(Schema& s) {
  s.field("threshold", threshold, "Shrink a head's queries and keys after a step with a larger score; null is off")
      .in_fp32()
      .above(0);
  s.field("query_share", query_share, "The queries take this power of the factor, and the keys the rest").between(0, 1);
}

void OptimizerOptions::derive_schedules(const LrSchedule& of_run, int64_t training_steps) {
  for (GroupOptions& group : groups) {
    if (group.schedule_changes.items.empty()) continue;
    LrSchedule own = of_run;
    const std::string key = split(group.label, ' ').back() + ".lr_scheduler";
    Schema::read(group.schedule_changes, [&](Schema& s) { own.describe(s); }, key);
    own.total_steps = own.total_steps.value_or(training_steps);
    group.schedule = own;
  }
}

void OptimizerOptions::describe(Schema& s) {
  GroupOptions own;
  describe_rule(s, own, nullptr, {});
  const Value own_values = s.resolved();
  const std::vector<Companion> companions = own.rule->companions();

  s.choice("master_bits", master_bits, {{"32", 32}, {"24", 24}, {"16", 16}},
           "Bits of a master weight; 24 is the bf16 weight and 8 more, and 16 that weight alone, both rounded "
           "stochastically");
  s.section("ema", ema);
  s.section("qk_clip", qk_clip);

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
