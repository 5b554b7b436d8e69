// A number that tells one set of weights from another, whatever the mesh:
//
//   the sum, modulo a prime, of bits[i, j, ...] * f(i) * g(j) * ...
//
// `bits` are an element's in bf16, so a model has the same fingerprint in bf16 and in fp32. The factors are drawn from
// the tensor's name and the element's place in the whole. The sum is exact, so each rank can take its own part of it.
#pragma once

#include "rhea/framework/distributed/sharded_tensor.h"

namespace rhea {

class Fingerprint {
 public:
  explicit Fingerprint(at::Device device);

  /// Of the ranks that hold a shard, only the first counts it.
  void add(const std::string& name, const ShardedTensor& tensor, const Mesh& world = {});

  /// Every rank must call it.
  int64_t total(const Mesh& world = {}) const;

 private:
  Tensor sum_;
};

}  // namespace rhea
