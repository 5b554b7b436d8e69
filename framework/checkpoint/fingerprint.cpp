#include "rhea/framework/checkpoint/fingerprint.h"

#include <ATen/ATen.h>

#include "rhea/framework/runtime/step_graph.h"
#include "rhea/kernels/random/counter.h"

namespace rhea {
namespace {

constexpr int64_t kPrime = (int64_t{1} << 31) - 1;

/// Between 1 and 2^20, for the places first, first + 1, ... along one axis.
Tensor factors(const std::string& name, int64_t axis, int64_t first, int64_t count, const Tensor& like) {
  constexpr int64_t kMultiplier = 48271, kLargest = 1 << 20;
  const auto key = static_cast<int64_t>(random_key(axis, name) % kPrime);
  const Tensor mixed = (at::arange(first, first + count, like.options()) + key) * kMultiplier % kPrime;
  return mixed * mixed % kPrime % kLargest + 1;
}

}  // namespace

Fingerprint::Fingerprint(at::Device device) : sum_(at::zeros({1}, at::device(device).dtype(at::kLong))) {}

// A few rows at a time, since each element takes 8 bytes here. No sum overflows while an axis has at most 2^27 places.
void Fingerprint::add(const std::string& name, const ShardedTensor& tensor, const Mesh& world) {
  constexpr int64_t kElements = 1 << 22;
  const Tensor& local = tensor.local();
  if (local.numel() == 0 || std::ranges::count(tensor.layout().first_holders(), world.rank()) == 0) return;
  const int64_t rows = std::max<int64_t>(1, kElements / (local.numel() / local.size(0)));
  for (Shape first = tensor.layout().box().offsets; const Tensor& part : local.split(rows)) {
    Tensor x = part.to(at::kBFloat16).contiguous().view(at::kShort).to(at::kLong);
    for (int64_t axis = part.dim() - 1; axis >= 0; --axis) {
      x.mul_(factors(name, axis, first[axis], part.size(axis), sum_));
      x = (axis == part.dim() - 1 ? x : x % kPrime).sum(axis) % kPrime;
    }
    sum_.add_(x).remainder_(kPrime);
    first[0] += rows;
  }
}

int64_t Fingerprint::total(const Mesh& world) const {
  Tensor all = sum_.clone();
  world.all_reduce(all);
  return copy_to_host(all).item<int64_t>() % kPrime;
}

}  // namespace rhea
