// Running a model that is whole on one device, on prompts of token ids.
#pragma once

#include "rhea/framework/nn/model.h"

namespace rhea {

struct SamplingOptions {
  int64_t max_new_tokens = 200;
  double temperature = 0.8;
  int64_t top_k = 50;
  Shape stop;  ///< Sampling ends with any of these ids.

  void describe(Schema& s);
};

using EmitId = std::function<void(size_t prompt, int64_t id)>;

/// [ids, dim]. Throws InputError for an unknown id, or more ids than the model takes.
Tensor hidden_states(Model& model, std::span<const int64_t> ids);

/// A plugin's model may mix tokens in a way that the cache misses. This tries it on a few ids, and returns what is
/// wrong.
std::string try_cache(Model& model);

/// Hands each new id to `emit`. Only ids below `limit` are drawn. Without the cache, or once a text is longer than the
/// model takes, each id costs a pass over all those that the model sees.
void sample(Model& model, const std::vector<Shape>& prompts, const SamplingOptions& options, int64_t limit,
            bool uses_cache, const EmitId& emit);

}  // namespace rhea
