// ATen ops as formulas of primitives.
#pragma once

#include <ATen/core/ivalue.h>

#include <map>

#include "rhea/framework/compile/fuser/expression.h"

namespace rhea::fuser {

/// One call of an op, with its arguments by the names in its schema.
struct Call {
  std::map<std::string_view, c10::IValue> values;  ///< Those that are not None.
  std::map<std::string_view, Expr> tensors;
  at::ScalarType type;  ///< To compute in.

  bool has(std::string_view name) const { return values.contains(name); }
  double number(std::string_view name) const { return values.at(name).toScalar().toDouble(); }

  /// A tensor or a number, in `type`.
  Expr operator[](std::string_view name) const;
};

struct Rule {
  /// The result's dtype, given the common one of the operands.
  enum class Result : uint8_t { kSame, kFloating, kWidened, kBool };

  Result result;
  std::vector<std::string_view> operands;  ///< Those that decide the dtype.

  /// Returns null for a case that it does not cover.
  std::function<Expr(const Call&)> build;
};

/// By the op's name, without "aten::", an overload, or the underscore of an in-place form. Null if there is none.
const Rule* find_rule(std::string_view name);

}  // namespace rhea::fuser
