#pragma once

#include "rhea/kernels/common/types.h"

namespace rhea::kernels {

struct EmbeddingArgs {
  void* out;
  const void* table;
  const int64_t* ids;
  int64_t tokens, rows, width, first_id;
  Dtype dtype;
};

struct EmbeddingBackwardArgs {
  float* grad_table;
  const void* grad;
  const int64_t* order;   ///< Token positions, sorted by id.
  const int64_t* starts;  ///< [rows + 1]: where each row's tokens start in `order`.
  int64_t rows, width;
  bool accumulate;
  Dtype dtype;
};

void launch_embedding(const EmbeddingArgs& args, Stream stream);
void launch_embedding_backward(const EmbeddingBackwardArgs& args, Stream stream);

}  // namespace rhea::kernels
