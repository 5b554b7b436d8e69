// Textbook formulas in plain ATen, differentiated by autograd. They share no code with rhea's kernels or their twins.
#pragma once

#include "rhea/models/llama/options.h"
#include "support/training.h"

namespace rhea::test::formula {

/// A copy in double precision on the CPU that collects a gradient.
Tensor leaf(const Tensor& tensor);

Tensor rms_norm(const Tensor& x, const Tensor& weight, double eps);

/// f(gate) * up, where f is SiLU or GELU's tanh form.
Tensor gated(const Tensor& gate_up, Nonlinearity f = Nonlinearity::kSilu);

/// [length, size / 2] angles.
Tensor rope_angles(int64_t length, int64_t size, const RopeOptions& options);

/// x, q, k, v: [batch, length, heads, size].
Tensor rotate(const Tensor& x, const Tensor& angles);
Tensor attention(const Tensor& q, const Tensor& k, const Tensor& v, int64_t window = INT32_MAX);

/// Gives the run weights so large that no mistake stays small, and returns them as leaves.
Named enlarge_weights(const TestRun& run);

/// Stands in for a layer's MLP, unless it returns an undefined tensor.
using FeedForward = std::function<Tensor(int64_t layer, const Tensor& x)>;

/// The mean loss over the labels that are not ignored.
Tensor llama_loss(const Named& weights, const llama::Options& options, const Tensor& tokens, const Tensor& labels,
                  const FeedForward& other = nullptr);

}  // namespace rhea::test::formula
