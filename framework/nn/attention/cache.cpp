#include "rhea/framework/nn/attention/cache.h"

#include <ATen/ATen.h>

#include "rhea/framework/base/error.h"

namespace rhea {

Tensor KeyValueCache::extend(const Tensor& heads) {
  if (next_buffer_ == buffers_.size()) {
    if (length_ > 0) throw Error("attention() is called more often than in the first pass");
    buffers_.push_back(heads.new_empty({heads.size(0), most_tokens_, heads.size(2), heads.size(3)}));
  }
  const Tensor all = buffers_[next_buffer_++].narrow(1, 0, length_ + heads.size(1));
  new_tokens(all).copy_(heads);
  return all;
}

void KeyValueCache::end_pass(int64_t length) {
  length_ = length;
  next_buffer_ = 0;
}

}  // namespace rhea
