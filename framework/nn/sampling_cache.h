#pragma once

#include <functional>

#include "rhea/kernels/common/tensor.h"

namespace rhea {

/// What the layers keep of the tokens that sampling has passed through a model, so that a later pass works only on the
/// new ones. Calls are told apart by their order in a pass, so a layer may run several times.
class SamplingCache {
 public:
  explicit SamplingCache(int64_t most_tokens) : most_tokens_(most_tokens) {}

  /// How many tokens the earlier passes had.
  int64_t length() const { return length_; }

  /// The part of whole sequences, [batch, length, ...], that this pass works on.
  Tensor new_tokens(const Tensor& sequences) const { return sequences.slice(1, length_); }

  /// Keeps the new tokens' keys or values, [batch, new, heads, size], and returns those of all tokens.
  Tensor extend(const Tensor& heads);

  /// A recurrent layer's state, which it changes in place. It is zero in the first pass.
  Tensor state(at::IntArrayRef shape, const at::TensorOptions& options);

  /// After a pass whose sequences had `length` tokens in all.
  void end_pass(int64_t length);

 private:
  Tensor next_buffer(const std::function<Tensor()>& make);

  int64_t most_tokens_, length_ = 0;
  Tensors buffers_;
  size_t next_buffer_ = 0;
};

}  // namespace rhea
