#pragma once

#include <cstdint>

namespace rhea {

/// Bends each logit z smoothly into (-limit, limit).
struct LogitCap {
  enum class Curve : uint8_t {
    kTanh,       ///< limit * tanh(z / limit), as in Gemma and nanochat.
    kAlgebraic,  ///< limit * z / sqrt(z^2 + limit^2), as in modded-nanogpt.
  };

  double limit = 0;  ///< 0 is off.
  Curve curve = Curve::kTanh;
};

}  // namespace rhea
