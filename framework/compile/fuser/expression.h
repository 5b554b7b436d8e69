// The fuser's graph: pointwise primitives, and sums and maxima over the last axis, on tensors that broadcast.
#pragma once

#include <functional>
#include <memory>
#include <unordered_map>

#include "rhea/kernels/common/tensor.h"

namespace rhea::fuser {

struct Node;

/// A shared node. The operators are in its namespace, so that rules read as formulas.
struct Expr : std::shared_ptr<Node> {};
using Exprs = std::vector<Expr>;

struct Primitive {
  std::string_view source;  ///< CUDA, with a, b and c for its arguments.
  Tensor (*evaluate)(const Tensors& x);

  /// The gradient of x[i], given the result y and its gradient. Null where there is none.
  Expr (*derivative)(const Expr& grad, const Expr& y, const Exprs& x, size_t i);
};

const Primitive& primitive(std::string_view name);

struct Node {
  std::string_view op;  ///< A primitive's name, "load" or "scalar".
  Exprs args;
  at::ScalarType type;  ///< What it is computed in: float, double, long or bool.
  Shape shape;
  int64_t width = 0;  ///< Of the reductions at or below it; 0 without any.
  int depth = 0;
  bool needs_grad = false;

  Tensor tensor;  ///< Of a load.
  uint32_t version = 0;
  at::Scalar value;  ///< Of a scalar.

  bool is_reduction() const { return op == "sum" || op == "amax"; }

  /// Whether it varies along the last axis, and not only from row to row.
  bool is_wide() const { return !shape.empty() && shape.back() != 1; }

  /// What a kernel iterates over to compute it.
  Shape domain() const;
};

at::ScalarType compute_type(at::ScalarType dtype);

Expr load(const Tensor& tensor);
Expr scalar(const at::Scalar& value, at::ScalarType type);

/// The arguments broadcast, and share a type apart from a condition.
Expr combine(std::string_view op, const Exprs& args);
inline Expr of(std::string_view op, const Expr& x) { return combine(op, {x}); }
Expr cast(const Expr& x, at::ScalarType type);
Expr expand(const Expr& x, const Shape& shape);

/// "sum" or "amax", keeping the last axis with size 1.
Expr reduce(std::string_view op, const Expr& x);

inline Expr like(const Expr& x, double value) { return scalar(value, x->type); }
inline Expr where(const Expr& condition, const Expr& a, const Expr& b) { return combine("where", {condition, a, b}); }
inline Expr operator+(const Expr& a, const Expr& b) { return combine("add", {a, b}); }
inline Expr operator-(const Expr& a, const Expr& b) { return combine("sub", {a, b}); }
inline Expr operator*(const Expr& a, const Expr& b) { return combine("mul", {a, b}); }
Expr operator/(const Expr& a, const Expr& b);
inline Expr operator-(const Expr& a) { return combine("neg", {a}); }
inline Expr operator+(double a, const Expr& b) { return like(b, a) + b; }
inline Expr operator-(double a, const Expr& b) { return like(b, a) - b; }
inline Expr operator*(double a, const Expr& b) { return like(b, a) * b; }
inline Expr is_zero(const Expr& x) { return combine("eq", {x, like(x, 0)}); }

/// Every node at or below the roots, once, with arguments first.
Exprs in_order(const Exprs& roots);

/// The loads at or below the roots.
Exprs loads_of(const Exprs& roots);

/// The same expression over other tensors, which all have one shape.
Expr with_tensors(const Expr& root, const std::function<Tensor(const Tensor&)>& replace);

/// Each load's gradient, given those of the roots; a root's may be null. Sums over the last axis are in the
/// expressions, but those over the axes before it, where a load is broadcast, are left to the caller.
std::unordered_map<Node*, Expr> gradients(const Exprs& roots, const Exprs& grads);

}  // namespace rhea::fuser
