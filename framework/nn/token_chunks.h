// Tensor parallelism's gathers and reduce-scatters, hidden behind the products that they serve.
#pragma once

#include "rhea/framework/nn/context.h"

namespace rhea {

/// Which tokens a TP rank has the rows of.
enum class Tokens : uint8_t { kShare, kAll };

/// Gives what scatter_tokens(f(gather_tokens(x))) does, without the gather if x has all tokens, and without the scatter
/// if the result is to have them. `f` must treat each row by itself, and read its input only in the products of
/// Linear::product(), as an MLP does.
///
/// The tokens go through `f` in chunks, and the next chunk is gathered, and the last one scattered, while `f` runs. In
/// the backward pass, a chunk's gradient travels while its weight gradients are computed. Only `x` is kept for that
/// pass, which gathers it again.
///
/// Without `wants_values`, the result is not scattered and holds anything; see LastLayer.
Tensor over_all_tokens(Context& context, const Tensor& x, Tokens from, Tokens to,
                       const std::function<Tensor(const Tensor&)>& f, bool wants_values = true);

}  // namespace rhea
