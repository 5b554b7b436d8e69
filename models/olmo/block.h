// OLMo's block has its norms after the branches, and normalises queries and keys across all heads at once.
#pragma once

#include <ATen/ATen.h>

#include "rhea/framework/compile/compile.h"
#include "rhea/models/llama/model.h"

namespace rhea::olmo {

inline const auto sum_of_squares = compile(
    [](const Tensor& x) {
      const Tensor wide = x.to(at::kFloat);
      return (wide * wide).sum(-1, /*keepdim=*/true);
    },
    "sum_of_squares");

inline const auto normalised =
    compile([](const Tensor& x, const Tensor& squares, const Tensor& gain, double width,
               double eps) { return (x * (squares / width + eps).rsqrt() * gain).to(x.dtype()); },
            "normalised");

/// An RMS norm over all heads of a token. TP ranks each hold some of the heads, and add up their squares.
class WideNorm final : public Module {
 public:
  WideNorm(const Scope& scope, int64_t width, double eps)
      : Module(scope),
        width_(static_cast<double>(width)),
        eps_(eps),
        gain_(add_weight({{"weight", {width}, Role::kVector, Init::constant(1), 0}})) {}

  Tensor operator()(const Tensor& heads) {
    const Tensor x = heads.flatten(2);
    return normalised(x, sum_over_ranks(sum_of_squares(x), tp()), gain_.tensor(), width_, eps_).view_as(heads);
  }

 private:
  double width_, eps_;
  Weight& gain_;
};

class OlmoBlock final : public Block {
 public:
  OlmoBlock(const Scope& scope, const llama::Options& o, const AttentionShape& shape, const Tensor& rope)
      : Block(scope),
        rope_(rope),
        attention_(add<Attention>("attention", shape, rope, llama::kInit, llama::kInit)),
        q_norm_(add<WideNorm>("attention.q_norm", shape.heads * shape.head_size, o.norm_eps)),
        k_norm_(add<WideNorm>("attention.k_norm", shape.kv_heads * shape.head_size, o.norm_eps)),
        post_attention_norm_(add<RmsNorm>("post_attention_norm", o.dim, o.norm_eps)),
        feed_forward_(add<GatedMlp>("feed_forward", o.dim, o.mlp(), llama::kInit, llama::kInit)),
        post_ffn_norm_(add<RmsNorm>("post_ffn_norm", o.dim, o.norm_eps)) {}

  void forward(Residual& x, const Batch& batch) override {
    const auto [q, k, v] = attention_.plain_heads(x.value(), batch);
    const Tensor positions = batch.positions();
    const auto rotated = [&](const Tensor& heads) { return rope_.numel() > 0 ? rope(heads, rope_, positions) : heads; };
    x += post_attention_norm_(attention_.attend({rotated(q_norm_(q)), rotated(k_norm_(k)), v}, batch));
    x += post_ffn_norm_(feed_forward_(x.value()));
  }

  std::string branch_outputs() const override { return R"(\.post_\w+_norm\.)"; }

 private:
  Tensor rope_;
  Attention& attention_;
  WideNorm &q_norm_, &k_norm_;
  RmsNorm& post_attention_norm_;
  GatedMlp& feed_forward_;
  RmsNorm& post_ffn_norm_;
};

}  // namespace rhea::olmo
