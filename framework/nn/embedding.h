#pragma once

#include "rhea/framework/nn/module.h"

namespace rhea {

/// A table with a row for each id. TP ranks share the rows.
class Embedding : public Module {
 public:
  Embedding(const Scope& scope, int64_t vocab_size, int64_t dim, Init init);

  /// From ids of any shape to one row for each: this rank's share of them under TP. Under context parallelism the ids
  /// are whole sequences, such as Batch::tokens, and it looks up own_tokens() of them.
  Tensor operator()(const Tensor& ids);

  /// The same for ids that are already those of this rank's part of the sequences, such as Batch::positions().
  Tensor look_up(const Tensor& ids);

  Weight& weight() const { return weight_; }

 private:
  Weight& weight_;
};

/// The id of the first row that this TP rank holds of an embedding or head.
int64_t first_id_of(Weight& table);

}  // namespace rhea
