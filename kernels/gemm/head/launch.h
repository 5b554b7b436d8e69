#pragma once

#include "rhea/kernels/common/types.h"
#include "rhea/kernels/cross_entropy/logit_cap.h"

namespace rhea::kernels {

constexpr int kHeadTile = 256;  // Columns.

struct HeadMatmulArgs {
  void *out, *scaled_x;
  const void *x, *table;
  const int64_t* labels;
  const float* grad_scale;
  int rows, dim, columns;
  int64_t out_stride;
  LogitCap::Curve curve;
  float cap, z_loss;
  float *losses, *z_losses, *row_factors;  ///< z_losses may be null.

  // Scratch.
  float *shifts, *label_logits;  ///< [rows]: c, and the label's z as the matmul gave it.
  float* partials;               ///< [rows, tiles, 2]: the sum without the label's term, and the largest z.
  int* counters;                 ///< [3]: whether to run again, and each run's TileQueue.
  bool deals_tiles;
};

void launch_head_matmul(const HeadMatmulArgs& args, Stream stream);
void launch_scale_rows(void* x, const float* factors, int rows, int dim, Stream stream);

}  // namespace rhea::kernels
