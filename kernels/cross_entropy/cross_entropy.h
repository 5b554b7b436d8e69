#pragma once

#include "rhea/kernels/common/tensor.h"
#include "rhea/kernels/cross_entropy/logit_cap.h"

namespace rhea::kernels {

/// The capped logits in fp32, by plain differentiable ops.
Tensor capped_logits(const Tensor& logits, LogitCap cap);

/// Returns the fp32 log-sum-exp of each row's capped logits. logits: [rows, columns] with contiguous rows.
Tensor row_log_sum_exp(const Tensor& logits, LogitCap cap = {});

/// What cross_entropy_() does besides, in the same pass over the logits.
struct LossTerms {
  LogitCap cap;
  double z_loss = 0;        ///< The gradient also has that of z_loss * (the row's log-sum-exp)^2.
  OptionalTensor z_losses;  ///< fp32 [rows]: gets that square, in the same rows as have a loss, and zero in the others.
};

/// Returns each row's fp32 loss, and overwrites the logits with the gradient of grad_scale * sum(losses).
/// logits: [rows, columns] with contiguous rows; column 0 stands for token id `first_id`.
/// labels: int64 [rows]. A negative label gives no loss and no gradient.
/// grad_scale: one fp32 element, read on the device. Without it the logits are left alone.
/// log_sum_exp: fp32 [rows], over the whole vocabulary, for when these columns are only a part of it. A row's loss is
/// then returned by the part that holds its label, and is zero in the others.
Tensor cross_entropy_(const Tensor& logits, const Tensor& labels, const OptionalTensor& grad_scale,
                      int64_t first_id = 0, const OptionalTensor& log_sum_exp = {}, const LossTerms& terms = {});

}  // namespace rhea::kernels
