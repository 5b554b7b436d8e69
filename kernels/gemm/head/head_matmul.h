// The head's matmul with the cross-entropy as its epilogue, so that no pass over the logits z = x W^T follows it.
//
// The softmax needs a whole row, and a tile has only a part of one. But for any number c of a row,
//
//   softmax(z) = exp(z - c) / (the row's sum of those)
//
// so a tile can write exp(z - c) at once, and the division is left to the two matmuls that read it. bf16 has fp32's
// range, so c need only be near the row's largest logit, and the label's logit serves. If that is off by over 80 for
// any row, the matmul runs again from the true largest ones.
#pragma once

#include "rhea/kernels/common/tensor.h"
#include "rhea/kernels/cross_entropy/logit_cap.h"

namespace rhea::kernels {

/// It needs Hopper, bf16, and sizes that fill a few tiles.
bool suits_head_matmul(const Tensor& x, const Tensor& table);

struct HeadLosses {
  Tensor losses, z_losses;  ///< As cross_entropy_() gives them. The second is undefined without a z-loss.
  Tensor row_factors;       ///< fp32 [rows]. The logits' gradient is `out` with each row times its factor.
  Tensor scaled_x;          ///< x with each row times its factor.
};

/// x: [rows, dim]    table: [vocabulary, dim]    out: [rows, vocabulary]. The rest is as in cross_entropy_().
HeadLosses head_matmul(const Tensor& out, const Tensor& x, const Tensor& table, const Tensor& labels,
                       const Tensor& grad_scale, LogitCap cap, double z_loss);

/// For dx, which is shaped like x.
void scale_rows_(const Tensor& x, const Tensor& row_factors);

}  // namespace rhea::kernels
