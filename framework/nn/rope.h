#pragma once

#include "rhea/framework/nn/context.h"
#include "rhea/kernels/rope/rope.h"

namespace rhea {

struct RopeOptions {
  /// How the wavelengths are stretched, for a context that is longer than the one of pre-training.
  struct Scaling {
    double factor = 1, low_freq_factor = 1, high_freq_factor = 4;
    int64_t original_max_position_embeddings = 8192;

    void describe(Schema& s);
  };

  enum class ScalingType : uint8_t { kLlama3, kLinear, kYarn, kDynamic, kLongRope };

  /// What YaRN needs besides the factor and the original length. LongRoPE heeds attention_factor too.
  struct Yarn {
    double beta_fast = 32, beta_slow = 1;
    bool truncate = true;
    std::optional<double> attention_factor;

    void describe(Schema& s);
  };

  /// LongRoPE's divisors of the frequencies, one for each pair of channels.
  struct LongRope {
    std::vector<double> short_factor, long_factor;

    void describe(Schema& s);
  };

  double theta = 500'000;
  Scaling scaling;
  ScalingType scaling_type = ScalingType::kLlama3;
  Yarn yarn;
  LongRope long_rope;

  void describe(Schema& s);
};

/// fp32 [max_length, head_size]: each position's cosines and then its sines.
/// A table for a smaller head_size rotates only a head's first channels, and one for 0 rotates none.
Tensor rope_table(const Context& context, int64_t head_size, const RopeOptions& options);

/// The same for any angles: pair j turns by position * frequencies[j]. frequencies: [pairs], on the CPU.
Tensor rope_table(const Context& context, const Tensor& frequencies);

/// Rotates x, [batch, length, heads, size], by its tokens' angles. Differentiable in x.
/// positions: integers, [batch, length] or [length], that pick the table's rows. A model passes Batch::positions().
Tensor rope(const Tensor& x, const Tensor& table, const Tensor& positions, RopePairs pairs = RopePairs::kHalves);

}  // namespace rhea
