#pragma once

#include "rhea/framework/nn/context.h"

namespace rhea {

struct RopeOptions {
  /// Llama 3's stretching of the long wavelengths.
  struct Scaling {
    double factor = 1, low_freq_factor = 1, high_freq_factor = 4;
    int64_t original_max_position_embeddings = 8192;

    void describe(Schema& s);
  };

  double theta = 500'000;
  Scaling scaling;

  void describe(Schema& s);
};

/// fp32 [max_length, head_size]: each position's cosines and then its sines. Channel i turns with i + head_size / 2.
Tensor rope_table(const Context& context, int64_t head_size, const RopeOptions& options);

}  // namespace rhea
