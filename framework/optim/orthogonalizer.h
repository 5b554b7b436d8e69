#pragma once

#include "rhea/framework/config/schema.h"
#include "rhea/framework/optim/matrices.h"

namespace rhea {

/// Moves all singular values of whole matrices towards 1.
struct Orthogonalizer {
  enum class Method : uint8_t { kPolarExpress, kQuintic5, kJordan, kPolarExpress101, kGram, kSvd, kIdentity };
  enum class Precision : uint8_t { kAuto, kHalf, kFloat32 };

  Method method = Method::kPolarExpress;
  int ns_steps = 5;
  Precision precision = Precision::kAuto;
  double eps = 1e-8;

  void describe(Schema& s);

  /// bf16 or fp32: what to exchange and iterate in, when training computes in `compute_dtype`.
  at::ScalarType working_dtype(at::ScalarType compute_dtype) const;

  bool iterates() const { return method != Method::kSvd && method != Method::kIdentity; }

  /// Returns x's shape and dtype, and may overwrite it. Iterates in x's dtype; `gram` takes fp16 for bf16.
  /// Only `svd` waits for the device.
  Tensor operator()(Matrices x) const;
};

}  // namespace rhea
