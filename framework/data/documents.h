#pragma once

#include "rhea/framework/config/schema.h"
#include "rhea/kernels/common/tensor.h"

namespace rhea {

struct DocumentOptions {
  std::optional<int64_t> separator;
  bool separator_opens = false;

  /// Not an option: whether the data has the label kEndOfDocument.
  bool are_marked = false;

  void describe(Schema& s);

  /// For tokens [batch, length]: the number of each one's document in its row. Undefined without a separator.
  Tensor number(const Tensor& tokens) const;

  /// The same with the labels' marks. A row that has any goes by them alone, since a conversation has its end token
  /// after every turn.
  Tensor number(const Tensor& tokens, const Tensor& labels) const;
};

}  // namespace rhea
