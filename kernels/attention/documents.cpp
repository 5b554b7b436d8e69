#include "rhea/kernels/attention/documents.h"

#include <c10/core/impl/LocalDispatchKeySet.h>

#include "rhea/kernels/common/op.h"

namespace rhea {

DocumentBounds::DocumentBounds(const Tensor& is_first) {
  kernels::ArgCheck("DocumentBounds")("is_first", is_first).dims(2).dtype(at::kBool);
  const Tensor numbers = is_first.cumsum(1, at::kInt).contiguous();
  const auto bounds = [&](bool right) {  // The search has no meta kernel, which `rhea plan` would need.
    return numbers.is_meta() ? at::empty_like(numbers) : at::searchsorted(numbers, numbers, /*out_int32=*/true, right);
  };
  starts_ = bounds(/*right=*/false);
  ends_ = bounds(/*right=*/true);
  positions_ = at::arange(numbers.size(1), numbers.options()) - starts_;
}

namespace kernels {
namespace {

constexpr int64_t kMaskRowAlignment = 16;

/// Batch::attention_mask is a dense tensor to models that read it, and stands for its documents to all that do not.
/// Every way to a tensor's memory leads through the virtual functions below, which fill it in first.
class LazyMask final : public c10::TensorImpl {
 public:
  LazyMask(const DocumentBounds& documents, at::ScalarType dtype)
      : TensorImpl(blank_storage(documents.starts().device()), documents.starts().key_set(),
                   c10::scalarTypeToTypeMeta(dtype)),
        documents_(documents) {
    const int64_t length = documents.starts().size(1);
    const int64_t row = round_up(length, kMaskRowAlignment);
    set_sizes_and_strides(Shape{documents.starts().size(0), 1, length, length},
                          Shape{length * row, length * row, row, 1});
  }

  const DocumentBounds& documents() const { return documents_; }

  bool has_storage() const override {
    fill();
    return true;
  }
  const c10::Storage& storage() const override {
    fill();
    return storage_;
  }

  c10::intrusive_ptr<TensorImpl> shallow_copy_and_detach(const c10::VariableVersion& version,
                                                         bool may_change) const override {
    fill();
    return TensorImpl::shallow_copy_and_detach(version, may_change);
  }
  c10::intrusive_ptr<TensorImpl> shallow_copy_and_detach(c10::VariableVersion&& version,
                                                         bool may_change) const override {
    fill();
    return TensorImpl::shallow_copy_and_detach(std::move(version), may_change);
  }

 private:
  static c10::Storage blank_storage(at::Device device) {
    return {c10::Storage::use_byte_size_t(), 0, c10::DataPtr(nullptr, device)};
  }

  void fill() const {
    if (storage_.nbytes() > 0) return;
    // The reader may be in the middle of an op, or of a trace. Neither should see these ops.
    const c10::impl::ForceDispatchKeyGuard plain_ops(c10::default_included_set, c10::default_excluded_set);
    const Tensor dense = document_mask(documents_.starts(), dtype().toScalarType());
    storage_.set_data_ptr_noswap(dense.storage().set_data_ptr({nullptr, dense.device()}));
    storage_.set_nbytes(dense.storage().nbytes());
  }

  DocumentBounds documents_;
};

}  // namespace

double excluded_score(at::ScalarType dtype) { return dtype == at::kHalf ? -6e4 : -1e30; }

Tensor blank_mask(int64_t batch, int64_t length, const at::TensorOptions& options) {
  return at::zeros({batch, 1, length, round_up(length, kMaskRowAlignment)}, options).narrow(3, 0, length);
}

Tensor document_mask(const Tensor& documents, at::ScalarType dtype) {
  return blank_mask(documents.size(0), documents.size(1), documents.options().dtype(dtype))
      .masked_fill_((documents.unsqueeze(2) != documents.unsqueeze(1)).unsqueeze(1), excluded_score(dtype));
}

Tensor lazy_document_mask(const DocumentBounds& documents, at::ScalarType dtype) {
  return at::detail::make_tensor<LazyMask>(documents, dtype);
}

std::optional<DocumentBounds> documents_of(const OptionalTensor& mask) {
  if (!mask) return std::nullopt;
  const auto* lazy = dynamic_cast<const LazyMask*>(mask->unsafeGetTensorImpl());
  if (lazy == nullptr || mask->_version() != 0) return std::nullopt;
  return lazy->documents();
}

}  // namespace kernels
}  // namespace rhea
