#pragma once

#include "rhea/framework/nn/module.h"

namespace rhea {

/// A table with a row for each id.
class Embedding : public Module {
 public:
  /// How tensor parallelism shares the table.
  enum class Split : uint8_t {
    kRows,     ///< A lookup gives a share of the tokens, as the residual stream has.
    kColumns,  ///< A lookup gives all tokens and a share of the columns, as attention's heads have.
  };

  Embedding(const Scope& scope, int64_t vocab_size, int64_t dim, Init init, Split split = Split::kRows);

  /// From ids of any shape to one row for each. Under context parallelism the ids
  /// are whole sequences, such as Batch::tokens, and it looks up own_tokens() of them.
  Tensor operator()(const Tensor& ids);

  /// The same for ids that are already those of this rank's part of the sequences, such as Batch::positions().
  Tensor look_up(const Tensor& ids);

  /// For a table that nothing else reads. If the shard ranks together have fewer tokens in a pass than the table has
  /// rows, they then exchange the rows that they look up, and never gather the table. All of them must make the same
  /// calls, with ids of the same shape.
  void stay_sharded_if_cheaper();

  Weight& weight() const { return weight_; }
  Split split() const { return split_; }

 private:
  Tensor rows_from_table(const Tensor& ids);
  Tensor rows_from_shards(const Tensor& ids);

  Split split_;
  Weight& weight_;
};

/// The id of the first row that this TP rank holds of an embedding or head.
int64_t first_id_of(Weight& table);

}  // namespace rhea
