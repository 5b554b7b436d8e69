// DeepSeek-V3 (DeepSeek-AI 2024, arXiv:2412.19437): latent attention, many small experts that are chosen by groups, and
// multi-token prediction.
#include "rhea/models/llama/model.h"

#include <ATen/ATen.h>

#include "rhea/framework/nn/sequence_parallel.h"
#include "rhea/models/deepseek_v3/options.h"

namespace rhea::deepseek_v3 {
namespace {

using llama::kInit;
constexpr Linear::Split kColumns = Linear::Split::kColumns;
constexpr double kLatentEps = 1e-6;

// Multi-head latent attention (MLA). For each head, with n an RMS norm:
//   [q_plain, q_turned] = W_qb n(W_qa x)    [c, k_turned] = W_kva x    [k_plain, v] = W_kvb n(c)
//   q = [q_plain, rope(q_turned)]           k = [k_plain, rope(k_turned)], in which all heads share k_turned
// A TP rank makes the latents of its share of the tokens, and then its heads for all tokens.
class LatentAttention final : public Module {
 public:
  LatentAttention(const Scope& scope, const Options& o, Tensor rope, Init output_init)
      : Module(scope),
        o_(o),
        rope_(std::move(rope)),
        q_a_(o.q_lora_rank ? &add<Linear>("wq_a", o.dim, *o.q_lora_rank, kInit) : nullptr),
        q_norm_(o.q_lora_rank ? &add<RmsNorm>("q_norm", *o.q_lora_rank, kLatentEps) : nullptr),
        q_b_(add<Linear>(o.q_lora_rank ? "wq_b" : "wq", o.q_lora_rank.value_or(o.dim), o.n_heads * key_size(), kInit,
                         kColumns)),
        kv_a_(add<Linear>("wkv_a", o.dim, o.kv_lora_rank + o.qk_rope_head_dim, kInit)),
        kv_norm_(add<RmsNorm>("kv_norm", o.kv_lora_rank, kLatentEps)),
        kv_b_(add<Linear>("wkv_b", o.kv_lora_rank, o.n_heads * (o.qk_nope_head_dim + o.v_head_dim), kInit, kColumns)),
        output_(add<Linear>("wo", o.n_heads * o.v_head_dim, o.dim, output_init, Linear::Split::kRows)) {
    if (o.n_heads % tp().size() != 0)
      throw InputError("parallelism.tensor_parallel_degree ", tp().size(), " must divide the model's ", o.n_heads,
                       " heads");
    if (!context().watches_scores) return;
    using enum ScoreWatch::Makes;  // All heads share k_turned, so QK-clip leaves it alone.
    const ScoreWatch::Rows q{&q_b_.weight().parameters()[0],
                             {{o.qk_nope_head_dim, kQueries}, {o.qk_rope_head_dim, kBoth}}};
    const ScoreWatch::Rows kv{&kv_b_.weight().parameters()[0], {{o.qk_nope_head_dim, kKeys}, {o.v_head_dim, kNeither}}};
    scores_ = &add<ScoreWatch>("scores", o.n_heads, std::vector{q, kv});
  }

  Tensor operator()(const Tensor& x, const Batch& batch) {
    const auto heads = [&](const Tensor& rows, int64_t size) {
      return rows.view({batch.size(), batch.local_length(), -1, size});
    };
    const auto turned = [&, positions = batch.positions()](const Tensor& part) {
      return rope(part, rope_, positions, o_.rope_interleave ? RopePairs::kNeighbours : RopePairs::kHalves);
    };
    const int64_t plain = o_.qk_nope_head_dim;
    const Tensors q = heads(q_b_(q_a_ != nullptr ? (*q_norm_)((*q_a_)(x)) : x), key_size())
                          .split_with_sizes({plain, o_.qk_rope_head_dim}, 3);
    const Tensors latent = kv_a_(x).split_with_sizes({o_.kv_lora_rank, o_.qk_rope_head_dim}, 1);
    const Tensors kv =
        heads(kv_b_(kv_norm_(latent[0])), plain + o_.v_head_dim).split_with_sizes({plain, o_.v_head_dim}, 3);
    const Tensor shared_key = turned(heads(gather_tokens(latent[1].contiguous(), tp()), o_.qk_rope_head_dim));

    AttentionSpec spec = AttentionSpec::of(batch);
    spec.scale = std::pow(1 + 0.1 * o_.mscale_all_dim * std::log(o_.rope.scaling.factor), 2) / std::sqrt(key_size());
    spec.wants_max_score = scores_ != nullptr;
    const Attended attended =
        attention(at::cat({q[0], turned(q[1])}, 3), at::cat({kv[0], shared_key.expand_as(q[1])}, 3), kv[1], spec);
    if (scores_ != nullptr) scores_->see(attended.max_score);
    return output_(attended.out.flatten(2).flatten(0, 1));
  }

  double flops_per_token(int64_t length) const override {
    return Module::flops_per_token(length) +
           6.0 * static_cast<double>(o_.n_heads * (key_size() + o_.v_head_dim) * length);
  }

 private:
  int64_t key_size() const { return o_.qk_nope_head_dim + o_.qk_rope_head_dim; }

  Options o_;
  Tensor rope_;
  Linear* q_a_;
  RmsNorm* q_norm_;
  Linear &q_b_, &kv_a_;
  RmsNorm& kv_norm_;
  Linear &kv_b_, &output_;
  const ScoreWatch* scores_ = nullptr;
};

class DeepSeekBlock : public Block {
 public:
  DeepSeekBlock(const Scope& scope, const Options& o, int64_t layer, const Tensor& rope)
      : Block(scope),
        attention_norm_(add<RmsNorm>("attention_norm", o.dim, o.norm_eps)),
        attention_(add<LatentAttention>("attention", o, rope, llama::deep_init(layer))),
        ffn_norm_(add<RmsNorm>("ffn_norm", o.dim, o.norm_eps)) {
    if (layer < o.n_dense_layers) {
      dense_ = &add<GatedMlp>("feed_forward", o.dim, o.mlp(), kInit, llama::deep_init(layer));
      if (layer < o.n_layers) ends_with(dense_->down());  // A Predictor goes on from there.
    } else {
      moe_ = &add<MixtureOfExperts>("moe", o.dim, o.mixture, kInit, llama::deep_init(layer));
    }
  }

  void forward(Residual& x, const Batch& batch) override {
    x += attention_(attention_norm_(x), batch);
    x += dense_ != nullptr ? (*dense_)(ffn_norm_.for_linear(x)) : (*moe_)(ffn_norm_(x), batch);
  }

  std::string branch_outputs() const override { return llama::kBranchOutputs; }

 private:
  RmsNorm& attention_norm_;
  LatentAttention& attention_;
  RmsNorm& ffn_norm_;
  GatedMlp* dense_ = nullptr;
  MixtureOfExperts* moe_ = nullptr;
};

// Multi-token prediction at depth k:  h_k[t] = n(block(W [n(embedding of token t + k), n(h_(k-1)[t])]))
// The head then predicts token t + k + 1 from h_k[t]. h_0 is what it predicts the next token from.
class Predictor final : public DeepSeekBlock {
 public:
  Predictor(const Scope& scope, const Options& o, int64_t depth, const Tensor& rope)
      : DeepSeekBlock(scope, o, o.n_layers + depth - 1, rope),
        depth_(depth),
        embedding_norm_(add<RmsNorm>("enorm", o.dim, o.norm_eps)),
        hidden_norm_(add<RmsNorm>("hnorm", o.dim, o.norm_eps)),
        join_(add<Linear>("eh_proj", 2 * o.dim, o.dim, kInit)),
        output_norm_(add<RmsNorm>("shared_head.norm", o.dim, o.norm_eps)) {}

  void forward(Residual& x, const Batch& batch) override {
    const Tensor ahead = embedding_norm_(x.take_side(str("embedding ", depth_)));
    x = join_(at::cat({ahead, hidden_norm_(x)}, 1));
    DeepSeekBlock::forward(x, batch);
    x = output_norm_(x);
    x.set_side(str("hidden ", depth_), x.value());
  }

 private:
  int64_t depth_;
  RmsNorm &embedding_norm_, &hidden_norm_;
  Linear& join_;
  RmsNorm& output_norm_;
};

class DeepSeek final : public llama::Transformer {
 public:
  using Options = deepseek_v3::Options;
  static Schema::Choices<Options> flavors() { return deepseek_v3::flavors(); }

  // The predictors are numbered on from the layers, as in the published weights.
  DeepSeek(const Scope& scope, const Options& o)
      : Transformer(scope, o), depth_(o.n_mtp_layers), predictors_(add<Blocks>("layers", o.n_layers)) {
    for (int64_t layer = 0; layer < o.n_layers; ++layer) append<DeepSeekBlock>(o, layer, main_rope());
    for (int64_t k = 1; k <= depth_; ++k) predictors_.append<Predictor>(o, k, main_rope());
    if (depth_ > 0) mtp_loss_ = add_loss("mtp_loss", o.mtp_loss_coeff / static_cast<double>(depth_));
  }

  Parts parts() override {
    Parts parts = Transformer::parts();
    if (mtp_loss_) parts.after.insert(parts.after.end(), {&predictors_, &embedding()});
    return parts;
  }

  Tensor after_blocks(Residual& x, const Batch& batch) override {
    Tensor hidden = Transformer::after_blocks(x, batch);
    if (!mtp_loss_ || !NamedLoss::is_wanted(batch)) return hidden;
    const NamedLoss& loss = *mtp_loss_;
    Residual y(hidden);
    for (int64_t k = 1; k <= depth_; ++k) y.set_side(str("embedding ", k), embedding()(batch.shifted(batch.tokens, k)));
    predictors_(y, batch);
    for (int64_t k = 1; k <= depth_; ++k)
      head().add_to(loss, y.side(str("hidden ", k)), batch.shifted(batch.labels, k), batch);
    return hidden;
  }

  double flops_per_token(int64_t length) const override {
    return Module::flops_per_token(length) + static_cast<double>(depth_) * head_flops_;
  }

 private:
  int64_t depth_;
  Blocks& predictors_;
  std::optional<NamedLoss> mtp_loss_;
  double head_flops_ = head().flops_per_token(0);
};

RHEA_REGISTER_MODEL("deepseek_v3", DeepSeek);

}  // namespace
}  // namespace rhea::deepseek_v3
