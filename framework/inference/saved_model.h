#pragma once

#include "rhea/framework/inference/evaluated_model.h"
#include "rhea/framework/job/options.h"

namespace rhea {

/// Evaluates the model that training with these options would start from, on their mesh. It makes no optimizer and
/// writes nothing, so it can run beside the training. Every rank must call it.
EvaluationResults evaluate_saved_model(Options options, World& world, const std::shared_ptr<Logger>& logger);

}  // namespace rhea
