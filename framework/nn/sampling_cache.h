#pragma once

#include "rhea/kernels/common/tensor.h"

namespace rhea {

/// What the layers keep of the tokens that sampling has passed through a model, in one row for each prompt.
///
/// Each prompt first takes a pass of its own. From then on a pass is a step, which takes one more token of every row.
/// The tokens' places are on the device, so that all steps are the same CUDA graph. The layers' calls are told apart
/// by their order in a pass, so a layer may run several times.
class SamplingCache {
 public:
  SamplingCache(int64_t rows, int64_t most_tokens, at::Device device);

  /// Before each pass.
  void start_prompt(int64_t row);
  void start_step();

  bool is_stepping() const { return !prompt_; }

  /// int64 [rows, 1]: where each row's token of the next step stands.
  const Tensor& places() const { return places_; }

  /// The part of whole sequences, [batch, length, ...], that this pass works on.
  Tensor new_tokens(const Tensor& sequences) const;

  /// For keys or values that are shaped like `heads`: [batch, most tokens, heads, size].
  Tensor room_for(const Tensor& heads);

  /// A recurrent layer's state, [batch, ...], which it changes in place. It starts as zeros.
  Tensor state(at::IntArrayRef shape, const at::TensorOptions& options);

 private:
  int64_t most_tokens_;
  Tensor places_;
  std::optional<int64_t> prompt_;
  Tensors buffers_;
  size_t next_buffer_ = 0;
  int passes_ = 0;
};

}  // namespace rhea
