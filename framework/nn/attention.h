#pragma once

#include "rhea/framework/nn/attention/function.h"
#include "rhea/framework/nn/norm.h"
#include "rhea/framework/nn/token_mixer.h"
#include "rhea/kernels/rope/rope.h"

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

struct AttentionShape {
  int64_t dim, heads, kv_heads, head_size;
  bool qkv_bias = false;
  bool qk_norm = false;  ///< An RMS norm on each query and key head, before the rotation.
  double norm_eps = 1e-5;
  bool output_bias = false;
  std::optional<int64_t> window;  ///< These three are as in AttentionSpec.
  std::optional<double> scale, softcap;
  bool sinks = false;  ///< A learned sink for each head.
  RopePairs pairs = RopePairs::kHalves;
  NormGain qk_gain = NormGain::kWeight;
  bool output_gate = false;  ///< The heads' results are multiplied by the sigmoid of one more projection, `wg`.
};

/// Causal self-attention with rotary positions and grouped key/value heads. TP ranks share the heads.
class Attention : public TokenMixer {
 public:
  Attention(const Scope& scope, const AttentionShape& shape, Tensor rope_table, Init input_init, Init output_init);

  /// Each is [batch, local length, this rank's heads, size].
  struct Heads {
    Tensor q, k, v;
  };

  /// For a model that does something in between: operator() is attend(rotated_heads(x)). plain_heads() leaves out the
  /// QK norm and the rotation. An output gate needs x, so attend() refuses one.
  Heads rotated_heads(const Activation& x, const Batch& batch);
  Heads plain_heads(const Activation& x, const Batch& batch);
  Tensor attend(const Heads& heads, const Batch& batch);

  double flops_per_token(int64_t length) const override;
  const AttentionShape& shape() const { return shape_; }

 private:
  Abilities abilities() const override {
    return {.follows_documents = true, .shares_sequences = true, .keeps_state = true};
  }
  Tensor mix(const Activation& x, const Batch& batch) override;

  void watch_scores();
  Tensor attend_and_watch(const Heads& heads, const Batch& batch, const OptionalTensor& gate = {});
  Tensor by_head(const Tensor& qkv, const Batch& batch) const;
  Tensors split_heads(const Tensor& heads) const;
  OptionalTensor norm_weight() const;

  AttentionShape shape_;
  Tensor rope_table_, unit_gains_;
  Linear &qkv_, &output_;
  Linear* gate_ = nullptr;
  Weight *qk_norm_ = nullptr, *sinks_ = nullptr;
  const ScoreWatch* scores_ = nullptr;
};

}  // namespace rhea
