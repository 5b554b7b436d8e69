// Each primitive's CUDA source, its value on the CPU, and its derivative, with LibTorch's choices at the kinks.
#include <ATen/ATen.h>

#include <numbers>

#include "rhea/framework/compile/fuser/expression.h"

namespace rhea::fuser {
namespace {

constexpr double kNormalPeak = std::numbers::inv_sqrtpi / std::numbers::sqrt2;

Expr only_if(const Expr& condition, const Expr& grad) { return where(condition, grad, like(grad, 0)); }

Expr of_extreme(const Expr& grad, const Expr& y, const Exprs& x, size_t i) {
  return where(combine("eq", x), 0.5 * grad, only_if(combine("eq", {x[i], y}), grad));
}

Expr of_quotient(const Expr& grad, const Expr& y, const Exprs& x, size_t i) {
  return (i == 0 ? grad : -grad * y) / x[1];
}

Expr of_power(const Expr& grad, const Expr& y, const Exprs& x, size_t i) {
  const Expr slope = i == 0 ? x[1] * combine("pow", {x[0], -1.0 + x[1]}) : y * of("log", x[0]);
  return where(is_zero(x[1 - i]), like(grad, 0), grad * slope);
}

Expr of_largest(const Expr& grad, const Expr& y, const Exprs& x, size_t /*i*/) {
  const Expr hits = cast(combine("eq", {x[0], y}), y->type);
  return grad / reduce("sum", hits) * hits;
}

// NOLINTBEGIN(bugprone-macro-parentheses)
#define VALUE(formula) [](const Tensors& x) -> Tensor { return formula; }
#define GRADIENT(formula)                                                                             \
  []([[maybe_unused]] const Expr& g, [[maybe_unused]] const Expr& y, [[maybe_unused]] const Exprs& x, \
     [[maybe_unused]] size_t i) -> Expr { return formula; }
// NOLINTEND(bugprone-macro-parentheses)

const std::unordered_map<std::string_view, Primitive> kPrimitives{
    {"copy", {"a", VALUE(x[0]), GRADIENT(g)}},
    {"detach", {"a", VALUE(x[0]), nullptr}},
    {"add", {"a + b", VALUE(x[0] + x[1]), GRADIENT(g)}},
    {"sub", {"a - b", VALUE(x[0] - x[1]), GRADIENT(i == 0 ? g : -g)}},
    {"mul", {"a * b", VALUE(x[0] * x[1]), GRADIENT(g * x[1 - i])}},
    {"div", {"a / b", VALUE(x[0] / x[1]), of_quotient}},
    {"div_by_reciprocal", {"a * (1 / b)", VALUE(x[0] / x[1]), of_quotient}},
    {"neg", {"-a", VALUE(-x[0]), GRADIENT(-g)}},
    {"abs", {"abs(a)", VALUE(x[0].abs()), GRADIENT(g * of("sign", x[0]))}},
    {"sign", {"(a > 0) - (a < 0)", VALUE(x[0].sign()), GRADIENT(like(g, 0))}},
    {"floor", {"floor(a)", VALUE(x[0].floor()), GRADIENT(like(g, 0))}},
    {"round", {"rint(a)", VALUE(x[0].round()), GRADIENT(like(g, 0))}},
    {"sqrt", {"sqrt(a)", VALUE(x[0].sqrt()), GRADIENT(0.5 * g / y)}},
    {"rsqrt", {"rsqrt(a)", VALUE(x[0].rsqrt()), GRADIENT(-0.5 * g * y * y * y)}},
    {"exp", {"exponential(a)", VALUE(x[0].exp()), GRADIENT(g * y)}},
    {"expm1", {"expm1(a)", VALUE(x[0].expm1()), GRADIENT(g * (1.0 + y))}},
    {"log", {"log(a)", VALUE(x[0].log()), GRADIENT(g / x[0])}},
    {"log1p", {"log1p(a)", VALUE(x[0].log1p()), GRADIENT(g / (1.0 + x[0]))}},
    {"tanh", {"tanh(a)", VALUE(x[0].tanh()), GRADIENT(g * (1.0 - y * y))}},
    {"sigmoid", {"sigmoid(a)", VALUE(x[0].sigmoid()), GRADIENT(g * y * (1.0 - y))}},
    {"erf", {"erf(a)", VALUE(x[0].erf()), GRADIENT(2 * std::numbers::inv_sqrtpi * g * of("exp", -(x[0] * x[0])))}},
    {"ndtr",
     {"normal_cdf(a)", VALUE(at::special_ndtr(x[0])), GRADIENT(kNormalPeak * g * of("exp", -0.5 * (x[0] * x[0])))}},
    {"sin", {"sin(a)", VALUE(x[0].sin()), GRADIENT(g * of("cos", x[0]))}},
    {"cos", {"cos(a)", VALUE(x[0].cos()), GRADIENT(-g * of("sin", x[0]))}},
    {"pow", {"pow(a, b)", VALUE(x[0].pow(x[1])), of_power}},
    {"maximum", {"larger(a, b)", VALUE(at::maximum(x[0], x[1])), of_extreme}},
    {"minimum", {"-larger(-a, -b)", VALUE(at::minimum(x[0], x[1])), of_extreme}},
    {"lt", {"a < b", VALUE(x[0] < x[1]), nullptr}},
    {"le", {"a <= b", VALUE(x[0] <= x[1]), nullptr}},
    {"eq", {"a == b", VALUE(x[0] == x[1]), nullptr}},
    {"where",
     {"a ? b : c", VALUE(at::where(x[0], x[1], x[2])),
      GRADIENT(i == 1 ? only_if(x[0], g) : where(x[0], like(g, 0), g))}},
    {"sum", {"a + b", VALUE(x[0].sum(-1, true)), GRADIENT(g)}},
    {"amax", {"larger(a, b)", VALUE(x[0].amax(-1, true)), of_largest}}};

}  // namespace

const Primitive& primitive(std::string_view name) { return kPrimitives.at(name); }

}  // namespace rhea::fuser
