// Tensor parallelism's collectives. Between matmuls, each TP rank holds its share of the tokens. The first two
// functions move between that and all tokens, and each is the other's derivative.
#pragma once

#include "rhea/framework/nn/context.h"

namespace rhea {

Tensor gather_tokens(const Tensor& share, const Mesh& tp);

/// Sums the ranks' partial results, and keeps this rank's share of the tokens.
Tensor scatter_tokens(const Tensor& partial, const Mesh& tp);

/// The sum of the ranks' `x`, on each of them. Each then goes on with its own part of the model, so the derivative is
/// such a sum too.
Tensor sum_over_ranks(const Tensor& x, const Mesh& tp);

// Tensor parallelism's gathers and reduce-scatters, hidden behind the products that they serve.

/// Which tokens a TP rank has the rows of. kUnreadShare is for a result that nobody reads: see Block::ends_with().
enum class Tokens : uint8_t { kShare, kAll, kUnreadShare };

/// Gives what scatter_tokens(f(gather_tokens(x))) does, without the gather if x has all tokens, and without the scatter
/// if the result is to have them. `f` must treat each row by itself, and read its input only in Linear::local(),
/// as an MLP does.
///
/// The tokens go through `f` in chunks, and the next chunk is gathered, and the last one scattered, while `f` runs. In
/// the backward pass, a chunk's gradient travels while its weight gradients are computed. Only `x` is kept for that
/// pass, which gathers it again.
Tensor over_all_tokens(const Context& context, const Tensor& x, Tokens from, Tokens to,
                       const std::function<Tensor(const Tensor&)>& f);

}  // namespace rhea
