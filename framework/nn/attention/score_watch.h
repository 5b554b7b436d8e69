#pragma once

#include "rhea/framework/nn/module.h"

namespace rhea {

/// An attention layer's part in QK-clip: it notes the step's largest scores, and says which weights make them.
/// A layer adds one if Context::watches_scores is set.
class ScoreWatch final : public Module {
 public:
  /// What some rows make. Of a factor on the scores, kBoth takes all, for queries whose keys cannot be scaled.
  enum class Makes : uint8_t { kQueries, kKeys, kBoth, kNeither };

  /// A matrix or bias whose rows are by head. `runs` are the lengths and kinds of one head's rows.
  struct Rows {
    const Parameter* parameter;
    std::vector<std::pair<int64_t, Makes>> runs;
  };

  /// Heads that share their keys form one of the `groups`, and get one factor.
  ScoreWatch(const Scope& scope, int64_t groups, std::vector<Rows> rows);

  /// Takes Attended::max_score, of this TP rank's heads.
  void see(const Tensor& max_score) const;

  const std::vector<Rows>& rows() const { return rows_; }

  /// fp32 [groups]: the largest that this rank has seen, or minus infinity. Whoever reads it resets it.
  const Tensor& largest() const { return largest_; }

 private:
  std::vector<Rows> rows_;
  Tensor largest_;
  const ModelMetric& logged_;
};

}  // namespace rhea
