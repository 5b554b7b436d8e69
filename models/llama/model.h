// Llama 3 (Grattafiori et al. 2024, arXiv:2407.21783). With qkv_bias it is Qwen2, and with qk_norm Qwen3.
// Parameter names and initial deviations are torchtitan's.
#pragma once

#include <variant>

#include "rhea/framework/nn/gated_delta_net.h"
#include "rhea/framework/nn/mlp.h"
#include "rhea/framework/nn/model.h"
#include "rhea/framework/nn/norm.h"
#include "rhea/models/llama/options.h"

namespace rhea::llama {

constexpr Init kInit{.deviation = 0.02F};

/// For the matrices that write to the residual stream.
inline Init deep_init(int64_t layer) { return Init::normal(0.02 / std::sqrt(2 * (layer + 1))); }

/// For Block::branch_outputs(): the last matrices of attention, of MLPs and of experts, with their biases.
constexpr const char* kBranchOutputs = R"(\.(wo|w2)(\.|_bias|$))";

using MixerShape = std::variant<AttentionShape, DeltaNetShape>;

/// A token mixer, and then any feed-forward layer that is built from (dim, its shape, two inits).
template <class FeedForward>
class TransformerBlock final : public Block {
 public:
  template <class FeedForwardShape>
  TransformerBlock(const Scope& scope, const Options& o, const MixerShape& mixer, const Tensor& rope, Init deep_init,
                   std::string_view name, const FeedForwardShape& shape, NormGain gain = NormGain::kWeight)
      : Block(scope),
        attention_norm_(add<RmsNorm>("attention_norm", o.dim, o.norm_eps, gain)),
        mixer_(add_mixer(o.dim, mixer, rope, deep_init)),
        ffn_norm_(add<RmsNorm>("ffn_norm", o.dim, o.norm_eps, gain)),
        feed_forward_(add<FeedForward>(name, o.dim, shape, kInit, deep_init)) {
    if constexpr (std::is_base_of_v<Mlp, FeedForward>) ends_with(feed_forward_.down());
  }

  void forward(Residual& x, const Batch& batch) override {
    x += mixer_(attention_norm_.for_linear(x), batch);
    if constexpr (std::is_invocable_v<FeedForward&, Tensor, Batch>) {
      x += feed_forward_(ffn_norm_(x), batch);
    } else {
      x += feed_forward_(ffn_norm_.for_linear(x));
    }
  }

  std::string branch_outputs() const override { return kBranchOutputs; }

 private:
  TokenMixer& add_mixer(int64_t dim, const MixerShape& mixer, const Tensor& rope, Init deep_init) {
    if (const auto* shape = std::get_if<AttentionShape>(&mixer))
      return add<Attention>("attention", *shape, rope, kInit, deep_init);
    return add<GatedDeltaNet>("delta_net", dim, std::get<DeltaNetShape>(mixer), kInit, deep_init);
  }

  RmsNorm& attention_norm_;
  TokenMixer& mixer_;
  RmsNorm& ffn_norm_;
  FeedForward& feed_forward_;
};

/// Everything but the blocks, which a subclass appends.
class Transformer : public SequentialModel {
 public:
  Parts parts() override { return {{&embedding_}, layers_, {&norm_}}; }
  Residual before_blocks(const Batch& batch) override { return Residual(embedding_(batch.tokens)); }
  Tensor after_blocks(Residual& x, const Batch& /*batch*/) override { return norm_(x); }
  Head& head() override { return head_; }

 protected:
  Transformer(const Scope& scope, const Options& o, NormGain gain = NormGain::kWeight);

  /// Appends a B(scope, args...).
  template <class B, class... Args>
  void append(Args&&... args) {
    layers_.append<B>(std::forward<Args>(args)...);
  }

  template <class FeedForward, class FeedForwardShape>
  void append_block(std::string_view name, const FeedForwardShape& shape) {
    const int64_t layer = std::ssize(layers_.all());
    append<TransformerBlock<FeedForward>>(options_, options_.attention(layer), rope_, deep_init(layer), name, shape);
  }

  void append_dense_block() { append_block<GatedMlp>("feed_forward", options_.mlp()); }

  const Tensor& main_rope() const { return rope_; }
  Embedding& embedding() const { return embedding_; }

 private:
  Options options_;
  Tensor rope_;
  Embedding& embedding_;
  Blocks& layers_;
  RmsNorm& norm_;
  Head& head_;
};

/// A Llama. A family with the same mathematics adds only its flavors.
class DenseTransformer : public Transformer {
 public:
  using Options = llama::Options;

  DenseTransformer(const Scope& scope, const Options& o) : Transformer(scope, o) {
    for (int64_t layer = 0; layer < o.n_layers; ++layer) append_dense_block();
  }
};

}  // namespace rhea::llama
