#pragma once

#include "support/training.h"

namespace rhea::test {

using MakeConfig = Config (*)(const std::string&, const Strings&);

/// Trains `model` on batches of 24, alone and as part of `mesh`, and compares gradients, weights and metrics.
/// `noise` is added to the initial weights, for a model whose zeros would leave some gradients as mere rounding.
void check_parity(const WorldPtr& world, const std::string& device, MakeConfig make, const Strings& model,
                  const Strings& mesh, const std::shared_ptr<DataSource>& data = nullptr, float noise = 0);

}  // namespace rhea::test
