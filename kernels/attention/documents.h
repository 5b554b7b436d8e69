#pragma once

#include "rhea/kernels/common/tensor.h"

namespace rhea {

/// How rows of tokens are cut into documents. Only the device knows how many there are, so a captured step takes any.
class DocumentBounds {
 public:
  /// is_first: bool [batch, length], true at the first token of each document. A row's first token always starts one.
  explicit DocumentBounds(const Tensor& is_first);

  /// For each token, int32 [batch, length]: where its document starts, where the next one does, and its own position
  /// in its document.
  const Tensor& starts() const { return starts_; }
  const Tensor& ends() const { return ends_; }
  const Tensor& positions() const { return positions_; }

 private:
  Tensor starts_, ends_, positions_;
};

/// [batch, 1, length, length], to be added to attention's scores: 0 between the tokens of one document, and far below
/// that elsewhere. It is not causal.
Tensor document_mask(const DocumentBounds& documents, at::ScalarType dtype);

namespace kernels {

/// What a mask adds to a score that does not count. It is finite, since a tile's row may have nothing else.
double excluded_score(at::ScalarType dtype);

/// Zeros for a mask, whose rows are aligned as the fused kernels need.
Tensor blank_mask(int64_t batch, int64_t length, const at::TensorOptions& options);

/// Like document_mask(), for [batch, length] ids that the tokens of one document share.
Tensor same_id_mask(const Tensor& ids, at::ScalarType dtype);

}  // namespace kernels
}  // namespace rhea
