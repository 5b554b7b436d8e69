// Between matrix products, each TP rank holds its share of the tokens. These two move between that and all tokens;
// each is the other's derivative.
#pragma once

#include "rhea/framework/distributed/mesh.h"

namespace rhea {

Tensor gather_tokens(const Tensor& share, const Mesh& tp);

/// Sums the ranks' partial results, and keeps this rank's share of the tokens.
Tensor scatter_tokens(const Tensor& partial, const Mesh& tp);

/// The sum of the ranks' `x`, on each of them. Each then goes on with its own part of the model, so the derivative is
/// such a sum too.
Tensor sum_over_ranks(const Tensor& x, const Mesh& tp);

}  // namespace rhea
