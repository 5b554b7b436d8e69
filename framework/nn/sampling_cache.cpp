#include "rhea/framework/nn/sampling_cache.h"

#include <ATen/ATen.h>

#include "rhea/framework/base/error.h"

namespace rhea {

Tensor SamplingCache::next_buffer(const std::function<Tensor()>& make) {
  if (next_buffer_ == buffers_.size()) {
    if (length_ > 0) throw Error("the model mixes tokens more often than in the first pass");
    buffers_.push_back(make());
  }
  return buffers_[next_buffer_++];
}

Tensor SamplingCache::state(at::IntArrayRef shape, const at::TensorOptions& options) {
  return next_buffer([&] { return at::zeros(shape, options); });
}

Tensor SamplingCache::extend(const Tensor& heads) {
  const auto make = [&] { return heads.new_empty({heads.size(0), most_tokens_, heads.size(2), heads.size(3)}); };
  const Tensor all = next_buffer(make).narrow(1, 0, length_ + heads.size(1));
  new_tokens(all).copy_(heads);
  return all;
}

void SamplingCache::end_pass(int64_t length) {
  length_ = length;
  next_buffer_ = 0;
}

}  // namespace rhea
