#pragma once

#include "rhea/kernels/common/tensor.h"

namespace rhea::kernels {

/// Returns row ids[i] - first_id of the table for each i, or zeros where the table has no such row.
/// table: contiguous [rows, width]; ids: int64 [tokens].
Tensor embedding(const Tensor& table, const Tensor& ids, int64_t first_id);

/// Writes the table's gradient into grad_table (fp32 [rows, width]), or adds it there. Rows are summed in a fixed
/// order.
void embedding_backward_into(const Tensor& grad_table, const Tensor& grad, const Tensor& ids, int64_t first_id,
                             bool accumulate);

}  // namespace rhea::kernels
