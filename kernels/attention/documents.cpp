#include "rhea/kernels/attention/documents.h"

#include "rhea/kernels/common/op.h"

namespace rhea {

DocumentBounds::DocumentBounds(const Tensor& is_first) {
  kernels::ArgCheck("DocumentBounds")("is_first", is_first).dims(2).dtype(at::kBool);
  const Tensor numbers = is_first.cumsum(1, at::kInt).contiguous();
  starts_ = at::searchsorted(numbers, numbers, /*out_int32=*/true, /*right=*/false);
  ends_ = at::searchsorted(numbers, numbers, /*out_int32=*/true, /*right=*/true);
  positions_ = at::arange(numbers.size(1), numbers.options()) - starts_;
}

Tensor document_mask(const DocumentBounds& documents, at::ScalarType dtype) {
  return kernels::same_id_mask(documents.starts(), dtype);
}

namespace kernels {

double excluded_score(at::ScalarType dtype) { return dtype == at::kHalf ? -6e4 : -1e30; }

Tensor blank_mask(int64_t batch, int64_t length, const at::TensorOptions& options) {
  constexpr int64_t kMaskRowAlignment = 16;
  return at::zeros({batch, 1, length, round_up(length, kMaskRowAlignment)}, options).narrow(3, 0, length);
}

Tensor same_id_mask(const Tensor& ids, at::ScalarType dtype) {
  return blank_mask(ids.size(0), ids.size(1), ids.options().dtype(dtype))
      .masked_fill_((ids.unsqueeze(2) != ids.unsqueeze(1)).unsqueeze(1), excluded_score(dtype));
}

}  // namespace kernels
}  // namespace rhea
