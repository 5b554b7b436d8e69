#include "rhea/framework/compile/fuser/expression.h"

#include <ATen/ExpandUtils.h>

#include <ranges>
#include <unordered_set>

namespace rhea::fuser {
namespace {

Expr share(Node node) { return {std::make_shared<Node>(std::move(node))}; }

Expr derive(std::string_view op, const Exprs& args, at::ScalarType type, Shape shape) {
  Node node{op, args, type, std::move(shape)};
  for (const Expr& arg : args) {
    node.shape = at::infer_size(node.shape, arg->shape);
    node.width = std::max(node.width, arg->width);
    node.depth = std::max(node.depth, arg->depth + 1);
    node.needs_grad = node.needs_grad || arg->needs_grad;
  }
  node.needs_grad = node.needs_grad && at::isFloatingType(type) && primitive(op).derivative != nullptr;
  return share(std::move(node));
}

}  // namespace

Shape Node::domain() const {
  Shape sizes = shape.empty() ? Shape{1} : shape;
  if (width > 0) sizes.back() = width;
  return sizes;
}

at::ScalarType compute_type(at::ScalarType dtype) {
  if (dtype == at::kDouble || dtype == at::kBool) return dtype;
  return at::isFloatingType(dtype) ? at::kFloat : at::kLong;
}

Expr load(const Tensor& tensor) {
  return share({.op = "load",
                .type = compute_type(tensor.scalar_type()),
                .shape = tensor.sizes().vec(),
                .needs_grad = tensor.requires_grad(),
                .tensor = tensor,
                .version = tensor.is_inference() ? 0 : static_cast<uint32_t>(tensor._version())});
}

Expr scalar(const at::Scalar& value, at::ScalarType type) {
  return share({.op = "scalar", .type = type, .value = value});
}

Expr combine(std::string_view op, const Exprs& args) {
  const bool compares = op == "lt" || op == "le" || op == "eq";
  return derive(op, args, compares ? at::kBool : args.back()->type, {});
}

Expr cast(const Expr& x, at::ScalarType type) { return x->type == type ? x : derive("copy", {x}, type, {}); }

Expr expand(const Expr& x, const Shape& shape) { return x->shape == shape ? x : derive("copy", {x}, x->type, shape); }

Expr reduce(std::string_view op, const Expr& x) {
  if (!x->is_wide()) return x;
  Expr result = derive(op, {x}, x->type, {});
  result->width = std::exchange(result->shape.back(), 1);
  return result;
}

Expr operator/(const Expr& a, const Expr& b) {
  const bool once_for_each_row = a->is_wide() && !b->is_wide() && a->type == at::kFloat;
  return combine(once_for_each_row ? "div_by_reciprocal" : "div", {a, b});
}

Exprs in_order(const Exprs& roots) {
  Exprs order;
  std::unordered_set<Node*> seen;
  const auto visit = [&](const auto& self, const Expr& node) -> void {
    if (!seen.insert(node.get()).second) return;
    for (const Expr& arg : node->args) self(self, arg);
    order.push_back(node);
  };
  for (const Expr& root : roots) visit(visit, root);
  return order;
}

Exprs loads_of(const Exprs& roots) {
  Exprs loads = in_order(roots);
  std::erase_if(loads, [](const Expr& node) { return node->op != "load"; });
  return loads;
}

Expr with_tensors(const Expr& root, const std::function<Tensor(const Tensor&)>& replace) {
  std::unordered_map<Node*, Expr> copies;
  for (const Expr& node : in_order({root})) {
    Exprs args;
    for (const Expr& arg : node->args) args.push_back(copies.at(arg.get()));
    copies[node.get()] = node->op == "load"     ? load(replace(node->tensor))
                         : node->op == "scalar" ? node
                                                : derive(node->op, args, node->type, {});
  }
  return copies.at(root.get());
}

std::unordered_map<Node*, Expr> gradients(const Exprs& roots, const Exprs& grads) {
  std::unordered_map<Node*, Expr> totals;
  const auto add = [&](const Expr& node, const Expr& grad) {
    Expr& total = totals[node.get()];
    total = total ? total + grad : grad;
  };
  for (size_t i = 0; i < roots.size(); ++i) {
    if (grads[i] && roots[i]->needs_grad) add(roots[i], cast(grads[i], roots[i]->type));
  }
  for (const Exprs order = in_order(roots); const Expr& node : std::views::reverse(order)) {
    for (size_t i = 0; i < node->args.size() && totals.contains(node.get()); ++i) {
      const Expr& arg = node->args[i];
      if (!arg->needs_grad) continue;
      const Expr grad = cast(primitive(node->op).derivative(totals.at(node.get()), node, node->args, i), arg->type);
      add(arg, node->is_wide() && !arg->is_wide() ? reduce("sum", expand(grad, node->shape)) : grad);
    }
  }
  return totals;
}

}  // namespace rhea::fuser
