#pragma once

#include "rhea/kernels/common/tensor.h"

namespace rhea::kernels {

/// Returns the fp32 log-sum-exp of each row. logits: [rows, columns] with contiguous rows.
Tensor row_log_sum_exp(const Tensor& logits);

/// Returns each row's fp32 loss, and overwrites the logits with the gradient of grad_scale * sum(losses).
/// logits: [rows, columns] with contiguous rows; column 0 stands for token id `first_id`.
/// labels: int64 [rows]. A negative label gives no loss and no gradient.
/// grad_scale: one fp32 element, read on the device. Without it the logits are left alone.
/// log_sum_exp: fp32 [rows], over the whole vocabulary, for when these columns are only a part of it. A row's loss is
/// then returned by the part that holds its label, and is zero in the others.
Tensor cross_entropy_(const Tensor& logits, const Tensor& labels, const OptionalTensor& grad_scale,
                      int64_t first_id = 0, const OptionalTensor& log_sum_exp = {});

}  // namespace rhea::kernels
