// The model "relay" hands three tensors past its neighbouring blocks: the first embedding, a value residual, and U-net
// skips. With `via: residual` they are side tensors. The other choices keep one of them in a member of the model, as a
// researcher might, and compute the same function on one stage.
#include <torch/nn/modules/normalization.h>

#include "rhea/framework/rhea.h"

namespace rhea::test {
namespace {

constexpr int64_t kDim = 16;
constexpr Init kInit{.deviation = 0.2F};

struct RelayOptions {
  int64_t n_layers = 4;
  std::string via = "residual";
  bool tied = false;

  void describe(Schema& s) {
    s.field("n_layers", n_layers, "Blocks");
    s.field("tied", tied, "Whether the head is the embedding");
    s.choice("via", via,
             {
                 "residual",
                 "member_value",
                 "member_normed",
                 "member_embedding",
                 "member_stack",
                 "member_tail",
                 "member_if_defined",
                 "member_constant",
                 "member_overwritten",
                 "member_statistics",
                 "embedding_again",
                 "member_kept",
                 "table",
                 "own_buffer",
                 "others_buffer",
                 "grad_mode",
                 "side_in_place",
             },
             "How tensors travel");
  }
};

struct Members {
  std::map<std::string, Tensor> tensors;
  Tensors stack;
  Tensor table, first_buffer;
};

class RelayBlock final : public Block {
 public:
  RelayBlock(const Scope& scope, RelayOptions options, int64_t index, Members& members, Weight& mix)
      : Block(scope),
        o_(std::move(options)),
        index_(index),
        members_(members),
        mix_(mix),
        norm_(add<RmsNorm>("norm", kDim, 1e-5)),
        value_(add<Linear>("wv", kDim, kDim, kInit)),
        output_(add<Linear>("wo", kDim, kDim, kInit)),
        calls_(add_buffer("calls", at::zeros({}, context().options()))) {
    if (index == 0) members.first_buffer = calls_;
  }

  void forward(Residual& x, const Batch& /*batch*/) override {
    const Tensor normed = norm_(x);
    Tensor v = value_(normed);
    if (o_.via == "member_if_defined" ? !members_.tensors["v0"].defined() : index_ == 0) {
      put(x, "v0", v);
      put(x, "normed", normed);
    } else {
      v = v + get(x, "v0") * get(x, "normed");
    }
    x += output_(v.tanh()) * get(x, "gate") * (x.side("ids") % 3 + 1) + mix_.tensor()[index_] * get(x, "x0");
    if (index_ > 0) x += 0.1 * get(x, "last");
    put(x, "last", v.detach());
    if (o_.via == "member_statistics") members_.tensors["sum"] = members_.tensors["sum"] + v.detach().sum();
    misbehave(x, v);
    if (context().is_training) x = on_backward({x.value()}, [this] { calls_.add_(1); })[0];

    if (index_ < o_.n_layers / 2) {
      o_.via == "member_stack" ? members_.stack.push_back(x.value()) : x.set_side(str("skip", index_), x.value());
    } else if (o_.via == "member_stack") {
      x += members_.stack.at(members_.stack.size() - 1) * 0.5;
      members_.stack.pop_back();
    } else if (const std::string skip = str("skip", o_.n_layers - 1 - index_); x.has_side(skip)) {
      x += x.take_side(skip) * 0.5;
    }
  }

 private:
  void misbehave(Residual& x, const Tensor& v) {
    if (o_.via == "member_kept" && index_ == 0) members_.tensors["kept"] = v.detach();
    if (o_.via == "table" && index_ == 0) members_.table[0].copy_(v.detach()[0][0]);
    if (o_.via == "own_buffer") calls_.add_(v.detach().sum());
    if (o_.via == "others_buffer" && index_ == o_.n_layers - 1) x += members_.first_buffer * v;
    if (o_.via == "grad_mode" && at::GradMode::is_enabled()) x += v;
    if (o_.via == "side_in_place") x.side("gate").mul_(0.5);
  }

  bool is_member(const std::string& name) const {
    static const std::map<std::string, std::string> kCarries{
        {"member_value", "v0"},     {"member_if_defined", "v0"}, {"member_normed", "normed"},
        {"member_embedding", "x0"}, {"member_constant", "gate"}, {"member_overwritten", "last"}};
    return kCarries.contains(o_.via) && kCarries.at(o_.via) == name;
  }

  void put(Residual& x, const std::string& name, const Tensor& tensor) {
    if (!is_member(name) || name == "v0") x.set_side(name, tensor);  // after_blocks() reads that one too.
    if (is_member(name) || o_.via == "member_tail") members_.tensors[name] = tensor;
  }

  Tensor get(const Residual& x, const std::string& name) {
    return is_member(name) ? members_.tensors[name] : x.side(name);
  }

  RelayOptions o_;
  int64_t index_;
  Members& members_;
  Weight& mix_;
  RmsNorm& norm_;
  Linear &value_, &output_;
  Tensor calls_;
};

class Relay final : public SequentialModel {
 public:
  using Options = RelayOptions;
  static Schema::Choices<Options> flavors() { return {{"only", {}}}; }

  Relay(const Scope& scope, const Options& o)
      : SequentialModel(scope),
        via_(o.via),
        embedding_(add<Embedding>("tok_embeddings", 67, kDim, Init::normal(0.5))),
        layers_(add<Blocks>("layers")),
        norm_(add<TorchModule<torch::nn::LayerNorm>>("norm", torch::nn::LayerNormOptions({kDim}))),
        head_(o.tied ? add<Head>("output", embedding_) : add<Head>("output", 67, kDim, kInit)) {
    members_.table = at::zeros({2}, context().options());
    // All blocks use the first of these, and none the second.
    Weight& mix = add_weight({{"mix", {o.n_layers}, Role::kVector, kInit}});
    add_weight({{"spare", {kDim}, Role::kVector, Init::constant(1)}});
    for (int64_t i = 0; i < o.n_layers; ++i) layers_.append<RelayBlock>(o, i, members_, mix);
  }

  Parts parts() override { return {{&embedding_}, layers_, {&norm_}}; }

  Residual before_blocks(const Batch& batch) override {
    Residual x(embedding_(batch.tokens));
    const Tensor ids = batch.tokens.view({-1, 1}).chunk(tp().size())[tp().rank()];
    x.set_side("ids", ids);
    x.set_side("gate", (ids > 20).to(context().dtype));
    x.set_side("x0", x.value());
    members_.tensors.clear();
    if (via_ == "member_constant") members_.tensors["gate"] = x.take_side("gate");
    if (via_ == "member_embedding") members_.tensors["x0"] = x.value();
    if (via_ == "member_statistics") members_.tensors["sum"] = at::zeros({}, context().options());
    return x;
  }

  Tensor after_blocks(Residual& x, const Batch& batch) override {
    if (via_ == "embedding_again") x += embedding_(batch.tokens);
    return norm_(x.value() + (via_ == "member_tail" ? members_.tensors["v0"] : x.side("v0")));
  }

  Head& head() override { return head_; }

 private:
  std::string via_;
  Members members_;
  Embedding& embedding_;
  Blocks& layers_;
  TorchModule<torch::nn::LayerNorm>& norm_;
  Head& head_;
};

RHEA_REGISTER_MODEL("relay", Relay);

}  // namespace
}  // namespace rhea::test
