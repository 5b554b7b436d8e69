#include "rhea/framework/nn/sampling_cache.h"

#include <ATen/ATen.h>

#include "rhea/framework/base/error.h"

namespace rhea {

SamplingCache::SamplingCache(int64_t rows, int64_t most_tokens, at::Device device)
    : most_tokens_(most_tokens), places_(at::zeros({rows, 1}, at::device(device).dtype(at::kLong))) {}

void SamplingCache::start_prompt(int64_t row) {
  start_step();
  prompt_ = row;
}

void SamplingCache::start_step() {
  prompt_.reset();
  next_buffer_ = 0;
  ++passes_;
}

Tensor SamplingCache::new_tokens(const Tensor& sequences) const {
  if (!is_stepping()) return sequences;
  Shape index(sequences.dim(), 1), sizes = sequences.sizes().vec();
  index[0] = places_.size(0);
  sizes[1] = 1;
  return sequences.gather(1, places_.view(index).expand(sizes));
}

Tensor SamplingCache::room_for(const Tensor& heads) {
  return state({heads.size(0), most_tokens_, heads.size(2), heads.size(3)}, heads.options());
}

Tensor SamplingCache::state(at::IntArrayRef shape, const at::TensorOptions& options) {
  if (next_buffer_ == buffers_.size()) {
    if (passes_ > 1) throw Error("the model mixes tokens more often than in the first pass");
    Shape for_all = shape.vec();
    for_all.at(0) = places_.size(0);
    buffers_.push_back(at::zeros(for_all, options));
  }
  const Tensor& all = buffers_[next_buffer_++];
  return prompt_ ? all.narrow(0, *prompt_, 1) : all;
}

}  // namespace rhea
