#pragma once

#include "rhea/kernels/attention/attention.h"

namespace rhea::kernels {

/// Attention for one new token in each row, in sampling. It puts the token's key and value into the cache, and attends
/// to the row's tokens up to that one. No shape depends on their number.
///   p.q, p.k, p.v: [rows, 1, heads, size]    keys, values: [rows, most tokens, heads, size]    places: int64 [rows, 1]
/// Of the problem's other fields it heeds the scale, the window and the soft cap.
AttentionOutputs attend_to_cache(const AttentionProblem& p, const Tensor& keys, const Tensor& values,
                                 const Tensor& places);

}  // namespace rhea::kernels
