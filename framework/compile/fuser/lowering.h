#pragma once

#include <ATen/core/function_schema.h>

#include <span>

#include "rhea/framework/compile/fuser/rules.h"
#include "rhea/framework/compile/fuser/trace.h"

namespace rhea::fuser {

enum class Lowered : uint8_t {
  kFused,
  kLibrary,     ///< The op is known, and this call is better left to its own kernel.
  kUnsupported  ///< This form of it is not known.
};

/// Adds one call of an op to the trace. If it is fused, `result` is what the op returns.
Lowered lower(Trace& trace, const Rule& rule, const c10::FunctionSchema& schema, std::span<const c10::IValue> arguments,
              Tensor& result);

}  // namespace rhea::fuser
