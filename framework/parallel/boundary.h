// What crosses the edge of a block or a stage, as a flat map: the residual stream under the empty name, and each side
// tensor under its own. Gradients travel the other way under the same names.
#pragma once

#include "rhea/framework/base/text.h"
#include "rhea/framework/nn/residual.h"

namespace rhea {

using Boundary = std::map<std::string, Tensor>;

inline const std::string kStream;

/// Completes the stream's pending addition.
Boundary boundary_of(Residual x);
Residual residual_of(Boundary boundary);

/// The stream, and the side tensors that need a gradient.
Strings differentiable_names(const Boundary& boundary);

/// In the order of `names`; undefined where the boundary has none.
Tensors tensors_of(const Boundary& boundary, const Strings& names);

/// `boundary`, with each defined one of `tensors` under its name.
Boundary with_tensors(Boundary boundary, const Strings& names, const Tensors& tensors);

/// The same values without their history. Those that needed a gradient become leaves that do.
Boundary detached(Boundary boundary);

/// The stream's terms, and then the side tensors.
Tensors all_tensors(const Residual& x);

}  // namespace rhea
