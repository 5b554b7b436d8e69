#include "rhea/framework/compile/fuser/group.h"

#include <ATen/ATen.h>

#include "rhea/framework/base/error.h"
#include "rhea/framework/base/text.h"
#include "rhea/framework/compile/fuser/launch.h"
#include "rhea/framework/compile/fuser/source.h"
#include "rhea/framework/runtime/autograd.h"
#include "rhea/kernels/random/counter.h"

namespace rhea::fuser {
namespace {

void interpret(const Group& group) {
  std::unordered_map<Node*, Tensor> values;
  for (const Expr& node : in_order(group.values())) {
    Tensors args;
    for (const Expr& arg : node->args) args.push_back(values.at(arg.get()));
    const Tensor value = node->op == "load"     ? node->tensor.to(node->type, false, /*copy=*/true)
                         : node->op == "scalar" ? at::scalar_tensor(node->value, node->value.type())
                                                : primitive(node->op).evaluate(args);
    values[node.get()] = value.to(node->type).expand(node->shape);
  }
  for (const auto& [value, target, sums_rows] : group.results) {
    const Tensor& result = values.at(value.get());
    target.copy_(sums_rows ? result.expand(group.domain).sum_to_size({group.domain.back()}) : result);
  }
}

/// Where a load's gradient goes. If the load is broadcast in a way that the kernel does not sum, that is left to do.
Group::Result gradient_result(const Expr& load, const Expr& grad, const Shape& domain) {
  const Tensor& tensor = load->tensor;
  Shape shape = domain;
  if (!load->is_wide()) shape.back() = 1;
  if (c10::multiply_integers(shape) == tensor.numel()) return {grad, tensor.new_empty(shape)};
  if (load->is_wide() && tensor.numel() == domain.back()) return {grad, tensor.new_empty({domain.back()}), true};
  return {grad, tensor.new_empty(shape, load->type)};
}

Tensors run_backward(const Exprs& roots, const Tensors& grads, Group group) {
  Exprs seeds;
  for (const Tensor& grad : grads) seeds.push_back(grad.defined() ? load(grad) : Expr());
  const auto totals = gradients(roots, seeds);
  const Exprs loads = loads_of(roots);
  for (const Expr& node : loads) {
    if (totals.contains(node.get()))
      group.results.push_back(gradient_result(node, totals.at(node.get()), group.domain));
  }
  for (const Expr& node : loads_of(group.values())) {
    if (node->tensor._version() != node->version)
      throw Error("a compiled function's input was changed in place, but its backward pass needs the old values");
  }
  if (!group.results.empty()) group.run();

  Tensors results(loads.size());
  for (size_t i = 0, next = 0; i < loads.size(); ++i) {
    if (!totals.contains(loads[i].get())) continue;
    const Tensor& target = group.results[next++].target;
    const Tensor& input = loads[i]->tensor;
    results[i] = target.numel() == input.numel() ? target.view(input.sizes())
                                                 : target.sum_to_size(input.sizes()).to(input.dtype());
  }
  return results;
}

}  // namespace

Exprs Group::values() const {
  Exprs all;
  for (const Result& result : results) all.push_back(result.value);
  return all;
}

bool Group::reduces() const {
  return std::ranges::any_of(results, [](const Result& result) { return result.value->width > 0; });
}

bool Group::sums_rows() const { return std::ranges::any_of(results, &Result::sums_rows); }

void Group::run() const {
  const at::NoGradGuard no_grad;
  dump_group(*this);
  results[0].target.is_cuda() ? launch(*this) : interpret(*this);
}

Tensors Group::run_differentiably() const {
  Tensors inputs;
  Tensors outputs;
  for (const Expr& node : loads_of(values())) inputs.push_back(node->tensor);
  for (const Result& result : results) outputs.push_back(result.target);
  const auto forward = [&] {
    run();
    return Forward{outputs};
  };
  if (!results[0].value->needs_grad) return forward().outputs;
  return record_derivative(
      inputs, forward,
      [roots = values(), blank = Group{domain, {}, dump_dir}](const Tensors& grads, const Tensors& /*saved*/) {
        return run_backward(roots, grads, blank);
      });
}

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
