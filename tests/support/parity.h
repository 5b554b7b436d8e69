#pragma once

#include "support/training.h"

namespace rhea::test {

using MakeConfig = Config (*)(const std::string&, const Strings&);

/// Trains `model` on batches of 24, alone and as part of `mesh`, and compares gradients, weights and metrics.
/// `noise` is added to the initial weights, for a model whose zeros would leave some gradients as mere rounding.
void check_parity(const WorldPtr& world, const std::string& device, MakeConfig make, const Strings& model,
                  const Strings& mesh, const std::shared_ptr<DataSource>& data = nullptr, float noise = 0);

/// For tiny_config: sizes that FP8 takes, and validation, which reads the weights in bf16.
inline const Strings kValidatedFloat8{"model.dim=64",
                                      "model.head_dim=16",
                                      "model.ffn_dim=96",
                                      "training.seq_len=16",
                                      "training.mixed_precision_param=bfloat16",
                                      "training.float8=true",
                                      "validation.enable=true",
                                      "validation.dataset=random",
                                      "validation.steps=1"};

}  // namespace rhea::test
