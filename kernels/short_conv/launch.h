#pragma once

#include "rhea/kernels/common/heads.h"

namespace rhea::kernels {

constexpr int kFusedTaps = 4;
constexpr int kConvChannels = 4;  // Of a thread, which takes them through a run of tokens.

struct ShortConvArgs {
  HeadsView x, out;  ///< With one head. In the backward pass, `out` is x's gradient.
  const void* weight;
  const int32_t* starts;  ///< May be null.
  int taps, run, runs;    ///< A sequence has `runs` of `run` tokens.
  Dtype dtype;
};

void launch_short_conv(const ShortConvArgs& args, Stream stream);

/// weight_partials: [batch * runs, taps, channels].
void launch_short_conv_backward(const ShortConvArgs& args, const HeadsView& grad, float* weight_partials,
                                Stream stream);

}  // namespace rhea::kernels
