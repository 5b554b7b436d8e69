// What the optimizers' tests share.
#pragma once

#include "support/training.h"

namespace rhea::test {

/// The rules that keep more than a mean, and each addition to a rule. They refresh within a few steps.
const std::vector<Strings>& open_rules();

/// Gradients that depend only on the step and the name, as whole tensors on the CPU.
Tensor injected_gradient(const Parameter& parameter, int step);

/// One optimizer step on those, with every factor at 1.
void injected_step(const TestRun& run, int step);

/// The same sequence, whatever the sample. Each token is its own label.
struct OneSequence final : DataSource {
  void read(int64_t /*sample*/, std::span<int64_t> tokens, std::span<int64_t> labels) const override {
    for (int64_t i = 0; i < std::ssize(tokens); ++i) labels[i] = tokens[i] = (7 * i * i + 3) % 67;
  }
};

/// The whole weights that validation would see.
Named evaluated_weights(const TestRun& run);

}  // namespace rhea::test
