#include "rhea/framework/data/loader.h"

#include <ATen/ATen.h>

#include "rhea/framework/base/error.h"

namespace rhea {

Loader::Loader(std::shared_ptr<const DataSource> source, const BatchPlan& plan, Mesh batch_mesh, int64_t vocab_size,
               at::Device device)
    : source_(std::move(source)), plan_(plan), mesh_(std::move(batch_mesh)), vocab_size_(vocab_size), device_(device) {}

Tensor Loader::load(int64_t first_sample) {
  Tensor batch = request(first_sample).get();
  const int64_t newest = batches_.rbegin()->first;
  batches_.erase(batches_.begin(), batches_.upper_bound(first_sample));
  request(newest + plan_.samples_per_rank() * mesh_.size());
  return batch;
}

std::exception_ptr Loader::failure_of(int64_t first_sample) {
  try {
    request(first_sample).get();
    return nullptr;
  } catch (...) {
    return std::current_exception();
  }
}

std::shared_future<Tensor> Loader::request(int64_t first_sample) {
  if (!batches_.contains(first_sample)) {
    for (const auto& earlier : batches_) earlier.second.wait();  // The source is never read by two threads at once.
    batches_[first_sample] = std::async(std::launch::async, &Loader::read, this, first_sample);
  }
  return batches_[first_sample];
}

Tensor Loader::read(int64_t first_sample) const {
  const c10::DeviceGuard guard(device_);
  // LibTorch's pinned allocator reuses a buffer only once the copy from it has finished.
  Tensor batch = at::empty(plan_.shape(), at::TensorOptions(at::kLong).pinned_memory(device_.is_cuda()));
  const std::span<int64_t> all(batch.data_ptr<int64_t>(), batch.numel());
  const int64_t rows = plan_.samples_per_rank();
  for (int64_t row = 0; row < rows; ++row) {
    const int64_t sample = first_sample + mesh_.rank() * rows + row;
    const auto tokens = all.subspan(row * plan_.length, plan_.length);
    const auto labels = all.subspan((rows + row) * plan_.length, plan_.length);
    source_->read(sample, tokens, labels);
    if (std::ranges::min(tokens) < 0 || std::max(std::ranges::max(tokens), std::ranges::max(labels)) >= vocab_size_) {
      throw InputError("sample ", sample, " of ", source_->summary(), " has an id outside model.vocab_size ",
                       vocab_size_);
    }
  }
  return batch;
}

}  // namespace rhea
