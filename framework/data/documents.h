#pragma once

#include "rhea/framework/config/schema.h"
#include "rhea/kernels/common/tensor.h"

namespace rhea {

struct DocumentOptions {
  std::optional<int64_t> separator;
  bool separator_opens = false;

  void describe(Schema& s);

  /// For tokens [batch, length]: the number of each one's document in its row. Undefined without a separator.
  Tensor number(const Tensor& tokens) const;
};

}  // namespace rhea
