#include "rhea/framework/compile/fuser/rules.h"

#include <numbers>

namespace rhea::fuser {
namespace {

using enum Rule::Result;
using Rules = std::unordered_map<std::string_view, Rule>;

Expr truth(bool value) { return scalar(value, at::kBool); }
Expr negated(const Expr& x) { return where(cast(x, at::kBool), truth(false), truth(true)); }
Expr less(const Expr& a, const Expr& b) { return combine("lt", {a, b}); }
Expr if_positive(const Expr& x, const Expr& otherwise) { return where(combine("le", {x, like(x, 0)}), otherwise, x); }
Expr scaled(const Call& c, const char* name, const char* factor) {
  return c.number(factor) == 1 ? c[name] : c[factor] * c[name];
}
double width_of(const Expr& x) { return x->shape.empty() ? 1 : static_cast<double>(x->shape.back()); }
Expr mean(const Expr& x) { return 1 / width_of(x) * reduce("sum", x); }

/// With the gradient 0 at 0, as norms have it.
Expr root(const Expr& x) { return where(is_zero(x), like(x, 0), of("sqrt", where(is_zero(x), like(x, 1), x))); }

Expr clamp(const Call& c, const char* low, const char* high) {
  Expr x = c["self"];
  if (c.has(low)) x = where(less(x, c[low]), c[low], x);
  return c.has(high) ? where(less(c[high], x), c[high], x) : x;
}

/// As in LibTorch, only a number is divided by through its reciprocal, so that x / x is 1.
Expr quotient(const Call& c) {
  if (c.has("rounding_mode")) return {};
  return c.tensors.contains("other") ? combine("div", {c["self"], c["other"]}) : c["self"] / c["other"];
}

/// From the nearer end, so that both ends are exact.
Expr lerp(const Expr& start, const Expr& end, const Expr& weight) {
  const Expr way = end - start;
  return where(less(weight, like(weight, 0.5)), start + weight * way, end - (1.0 - weight) * way);
}

Expr power(const Call& c) {
  const Expr x = c["self"];
  const double exponent = c.values.at("exponent").isScalar() ? c.number("exponent") : NAN;
  if (exponent == 2) return x * x;
  if (exponent == 3) return x * x * x;
  if (!at::isFloatingType(c.type)) return {};
  if (std::abs(exponent) == 0.5) return of(exponent > 0 ? "sqrt" : "rsqrt", x);
  return combine("pow", {x, c["exponent"]});
}

Expr gelu(const Call& c) {
  using std::numbers::inv_sqrtpi, std::numbers::sqrt2;
  const Expr x = c["self"];
  if (c.values.at("approximate").toStringView() == "tanh")  // (1 + tanh(u)) / 2 is sigmoid(2 u).
    return x * of("sigmoid", 2 * sqrt2 * inv_sqrtpi * (x + 0.044715 * x * x * x));
  return x * of("ndtr", x);
}

Expr softplus(const Expr& x, const Expr& beta, const Expr& threshold) {
  const Expr linear = less(threshold, beta * x);
  return where(linear, x, of("log1p", of("exp", where(linear, like(x, 0), beta * x))) / beta);
}

/// What is subtracted before exp. Its gradient would cancel.
Expr peak(const Expr& x) { return of("detach", reduce("amax", x)); }

Expr log_sum_exp(const Expr& x) {
  const Expr top = peak(x);
  const Expr shift = where(less(of("abs", top), like(x, INFINITY)), top, like(x, 0));
  return shift + of("log", reduce("sum", of("exp", x - shift)));
}

Expr variance(const Call& c) {
  const bool biased = c.has("unbiased") && !c.values.at("unbiased").toBool();
  const double correction = c.has("correction") ? c.number("correction") : biased ? 0 : 1;
  const Expr centred = c["self"] - mean(c["self"]);
  return 1 / std::max(width_of(centred) - correction, 0.0) * reduce("sum", centred * centred);
}

Expr norm(const Call& c) {
  const char* order = c.has("ord") ? "ord" : "p";
  const double p = c.has(order) ? c.number(order) : 2;
  if (p == 2) return root(reduce("sum", c["self"] * c["self"]));
  return p == 1 || p == INFINITY ? reduce(p == 1 ? "sum" : "amax", of("abs", c["self"])) : Expr();
}

Expr normalised(const Call& c, const Expr& x) {
  const at::IntArrayRef shape(x->shape);
  if (shape.empty() || c.values.at("normalized_shape").toIntVector() != shape.slice(shape.size() - 1)) return {};
  const double default_eps = c.type == at::kDouble ? 0x1p-52 : 0x1p-23;
  Expr y = x * of("rsqrt", (c.has("eps") ? c.number("eps") : default_eps) + mean(x * x));
  if (c.has("weight")) y = y * c["weight"];
  return c.has("bias") ? y + c["bias"] : y;
}

Expr filled(const Call& c, const Expr& value) { return expand(value, c.tensors.at("self")->shape); }

// NOLINTNEXTLINE(bugprone-macro-parentheses)
#define FORMULA(formula) [](const Call& c) -> Expr { return formula; }

Rules arithmetic() {
  const std::vector<std::string_view> one{"self"};
  const std::vector<std::string_view> two{"self", "other"};
  Rules rules{
      {"add", {kSame, two, FORMULA(c["self"] + scaled(c, "other", "alpha"))}},
      {"sub", {kSame, two, FORMULA(c["self"] - scaled(c, "other", "alpha"))}},
      {"rsub", {kSame, two, FORMULA(c["other"] - scaled(c, "self", "alpha"))}},
      {"mul", {kSame, two, FORMULA(c["self"] * c["other"])}},
      {"div", {kFloating, two, quotient}},
      {"pow", {kSame, {"self", "exponent"}, power}},
      {"square", {kSame, one, FORMULA(c["self"] * c["self"])}},
      {"reciprocal", {kFloating, one, FORMULA(scalar(1, c.type) / c["self"])}},
      {"maximum", {kSame, two, FORMULA(combine("maximum", {c["self"], c["other"]}))}},
      {"minimum", {kSame, two, FORMULA(combine("minimum", {c["self"], c["other"]}))}},
      {"lerp", {kSame, {"self", "end"}, FORMULA(lerp(c["self"], c["end"], c["weight"]))}},
      {"addcmul",
       {kSame, {"self", "tensor1", "tensor2"}, FORMULA(c["self"] + c["value"] * c["tensor1"] * c["tensor2"])}},
      {"addcdiv",
       {kSame, {"self", "tensor1", "tensor2"}, FORMULA(c["self"] + c["value"] * c["tensor1"] / c["tensor2"])}},
      {"where",
       {kSame, two,
        FORMULA(c.has("self") ? where(cast(c.tensors.at("condition"), at::kBool), c["self"], c["other"]) : Expr())}},
      {"masked_fill", {kSame, one, FORMULA(where(cast(c.tensors.at("mask"), at::kBool), c["value"], c["self"]))}},
      {"ceil", {kSame, one, FORMULA(at::isFloatingType(c.type) ? -of("floor", -c["self"]) : c["self"])}},
      {"floor", {kSame, one, FORMULA(at::isFloatingType(c.type) ? of("floor", c["self"]) : c["self"])}},
      {"round",
       {kSame, one, FORMULA(at::isFloatingType(c.type) && !c.has("decimals") ? of("round", c["self"]) : Expr())}},
      {"clone", {kSame, one, FORMULA(of("copy", c["self"]))}},
      {"_to_copy", {kSame, one, FORMULA(of("copy", c["self"]))}},
      {"copy", {kSame, one, FORMULA(filled(c, of("copy", c["src"])))}},
      {"fill", {kSame, one, FORMULA(filled(c, c["value"]))}},
      {"full_like", {kSame, one, FORMULA(filled(c, c["fill_value"]))}},
      {"ones_like", {kSame, one, FORMULA(filled(c, scalar(1, c.type)))}}};
  for (const char* op : {"zero", "zeros_like"}) rules[op] = {kSame, one, FORMULA(filled(c, scalar(0, c.type)))};
  for (const char* op : {"clamp", "clamp_min", "clamp_max"})
    rules[op] = {kSame, {"self", "min", "max"}, FORMULA(clamp(c, "min", "max"))};
  for (const char* op : {"neg", "abs", "sign"})
    rules[op] = {kSame, one, [op](const Call& c) { return of(op, c["self"]); }};
  for (const char* op : {"sqrt", "rsqrt", "exp", "expm1", "log", "log1p", "tanh", "sigmoid", "erf", "sin", "cos"})
    rules[op] = {kFloating, one, [op](const Call& c) { return of(op, c["self"]); }};
  return rules;
}

Rules logic() {
  const std::vector<std::string_view> two{"self", "other"};
  const auto on_bools = [](const std::function<Expr(const Call&)>& build) {
    return [build](const Call& c) { return c.type == at::kBool ? build(c) : Expr(); };
  };
  const auto both = FORMULA(where(cast(c["self"], at::kBool), cast(c["other"], at::kBool), truth(false)));
  const auto either = FORMULA(where(cast(c["self"], at::kBool), truth(true), cast(c["other"], at::kBool)));
  return {{"lt", {kBool, two, FORMULA(less(c["self"], c["other"]))}},
          {"gt", {kBool, two, FORMULA(less(c["other"], c["self"]))}},
          {"le", {kBool, two, FORMULA(combine("le", {c["self"], c["other"]}))}},
          {"ge", {kBool, two, FORMULA(combine("le", {c["other"], c["self"]}))}},
          {"eq", {kBool, two, FORMULA(combine("eq", {c["self"], c["other"]}))}},
          {"ne", {kBool, two, FORMULA(negated(combine("eq", {c["self"], c["other"]})))}},
          {"logical_not", {kBool, {"self"}, FORMULA(negated(c["self"]))}},
          {"logical_and", {kBool, two, both}},
          {"logical_or", {kBool, two, either}},
          {"bitwise_not", {kBool, {"self"}, on_bools(FORMULA(negated(c["self"])))}},
          {"bitwise_and", {kBool, two, on_bools(both)}},
          {"bitwise_or", {kBool, two, on_bools(either)}}};
}

Rules activations_and_reductions() {
  const std::vector<std::string_view> one{"self"};
  const auto elu = [](const Call& c) {
    const Expr x = c["self"];
    const Expr capped = where(less(like(x, 0), x), like(x, 0), x);  // The unused branch must not overflow.
    return c["scale"] * if_positive(x, c["alpha"] * of("expm1", c["input_scale"] * capped));
  };
  const auto softmax = [](const Call& c) {
    const Expr weights = of("exp", c["self"] - peak(c["self"]));
    return weights / reduce("sum", weights);
  };
  const auto log_softmax = [](const Call& c) {
    const Expr shifted = c["self"] - peak(c["self"]);
    return shifted - of("log", reduce("sum", of("exp", shifted)));
  };
  return {
      {"relu", {kSame, one, FORMULA(if_positive(c["self"], scalar(0, c.type)))}},
      {"leaky_relu", {kSame, one, FORMULA(if_positive(c["self"], c["negative_slope"] * c["self"]))}},
      {"elu", {kFloating, one, elu}},
      {"silu", {kFloating, one, FORMULA(c["self"] * of("sigmoid", c["self"]))}},
      {"gelu", {kFloating, one, gelu}},
      {"softplus", {kFloating, one, FORMULA(softplus(c["self"], c["beta"], c["threshold"]))}},
      {"mish",
       {kFloating, one, FORMULA(c["self"] * of("tanh", softplus(c["self"], scalar(1, c.type), scalar(20, c.type))))}},
      {"sum", {kWidened, one, FORMULA(reduce("sum", c["self"]))}},
      {"mean", {kFloating, one, FORMULA(mean(c["self"]))}},
      {"amax", {kSame, one, FORMULA(c.type == at::kBool ? Expr() : reduce("amax", c["self"]))}},
      {"amin", {kSame, one, FORMULA(c.type == at::kBool ? Expr() : -reduce("amax", -c["self"]))}},
      {"var", {kFloating, one, variance}},
      {"std", {kFloating, one, FORMULA(root(variance(c)))}},
      {"norm", {kFloating, one, norm}},
      {"linalg_vector_norm", {kFloating, one, norm}},
      {"logsumexp", {kFloating, one, FORMULA(log_sum_exp(c["self"]))}},
      {"softmax", {kFloating, one, softmax}},
      {"log_softmax", {kFloating, one, log_softmax}},
      {"rms_norm", {kFloating, {"input"}, FORMULA(normalised(c, c["input"]))}},
      {"layer_norm", {kFloating, {"input"}, FORMULA(normalised(c, c["input"] - mean(c["input"])))}}};
}

}  // namespace

Expr Call::operator[](std::string_view name) const {
  return tensors.contains(name) ? cast(tensors.at(name), type) : scalar(values.at(name).toScalar(), type);
}

const Rule* find_rule(std::string_view name) {
  static const Rules rules = [] {
    Rules all = arithmetic();
    all.merge(logic());
    all.merge(activations_and_reductions());
    return all;
  }();
  const auto found = rules.find(name);
  return found != rules.end() ? &found->second : nullptr;
}

}  // namespace rhea::fuser
