#include "rhea/framework/compile/fuser/dump.h"

#include "rhea/framework/base/text.h"
#include "rhea/framework/compile/fuser/source.h"
#include "rhea/kernels/random/counter.h"

namespace rhea::fuser {

std::string digest(std::string_view text) { return str(std::hex, random_key(0, text)); }

void dump_group(const Group& group) {
  if (group.dump_dir.empty()) return;
  const std::string source = whole_source(kernel_source(group, Axes(group)));
  const std::string stem = fs::path(group.dump_dir) / digest(source);
  if (fs::exists(stem + ".cu")) return;

  const Exprs order = in_order(group.values());
  const auto name_of = [&](const Expr& node) { return str("v", std::ranges::find(order, node) - order.begin()); };
  std::string text = str("# The first call had the domain ", at::IntArrayRef(group.domain), "\n");
  for (const Expr& node : order) {
    Strings args;
    for (const Expr& arg : node->args) args.push_back(name_of(arg));
    if (node->op == "load") args.push_back(str(node->tensor.scalar_type()));
    if (node->op == "scalar") args.push_back(str(node->value));
    text += str(name_of(node), ": ", node->type, at::IntArrayRef(node->shape), " = ", node->op, "(", join(args), ")\n");
  }
  for (const auto& [value, target, sums_rows] : group.results)
    text += str(sums_rows ? "sum the rows of " : "store ", name_of(value), " as ", target.scalar_type(), "\n");
  replace_file(stem + ".group", text);
  replace_file(stem + ".cu", source);
}

}  // namespace rhea::fuser
