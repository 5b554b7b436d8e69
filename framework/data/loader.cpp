#include "rhea/framework/data/loader.h"

#include <ATen/ATen.h>

#include "rhea/framework/base/error.h"

namespace rhea {

Loader::Loader(std::shared_ptr<const DataSource> source, const BatchPlan& plan, Mesh batch_mesh, int64_t vocab_size,
               at::Device device)
    : source_(std::move(source)), plan_(plan), mesh_(std::move(batch_mesh)), vocab_size_(vocab_size), device_(device) {}

Tensor Loader::load(int64_t first_sample, int64_t micro_batches) {
  Tensor batch = request(first_sample, micro_batches).get();
  const auto [newest, its_micro_batches] = batches_.rbegin()->first;
  batches_.erase(batches_.begin(), batches_.upper_bound({first_sample, INT64_MAX}));
  request(newest + its_micro_batches * plan_.size * mesh_.size(), its_micro_batches);
  return batch;
}

std::exception_ptr Loader::failure_of(int64_t first_sample, int64_t micro_batches) {
  try {
    request(first_sample, micro_batches).get();
    return nullptr;
  } catch (...) {
    return std::current_exception();
  }
}

std::shared_future<Tensor> Loader::request(int64_t first_sample, int64_t micro_batches) {
  const std::pair key(first_sample, micro_batches);
  if (!batches_.contains(key)) {
    for (const auto& earlier : batches_) earlier.second.wait();  // The source is never read by two threads at once.
    batches_[key] = std::async(std::launch::async, &Loader::read, this, first_sample, micro_batches);
  }
  return batches_[key];
}

Tensor Loader::read(int64_t first_sample, int64_t micro_batches) const {
  const c10::DeviceGuard guard(device_);
  const BatchPlan plan{micro_batches, plan_.size, plan_.length};
  // LibTorch's pinned allocator reuses a buffer only once the copy from it has finished.
  Tensor batch = at::empty(plan.shape(), at::TensorOptions(at::kLong).pinned_memory(device_.is_cuda()));
  const std::span<int64_t> all(batch.data_ptr<int64_t>(), batch.numel());
  const int64_t rows = plan.samples_per_rank();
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
