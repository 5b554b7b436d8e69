// A program that uses as much of rhea 0.1.0's public interface as it can. It takes overrides as arguments, trains for
// six steps, and prints what it saw as one line of JSON.
//
// Its model and its rule have names that rhea 0.1.0 left free, and that a later release may give to a built-in.
#include <torch/nn/modules/normalization.h>

#include <iostream>

#include "rhea/framework/rhea.h"

namespace {

using namespace rhea;

constexpr int64_t kVocabulary = 48, kDim = 16, kLength = 16;
constexpr Init kInit{.deviation = 0.2F};

std::map<std::string, std::vector<double>>& seen() {
  static std::map<std::string, std::vector<double>> values;
  return values;
}

void expect(bool holds, const char* what) {
  if (!holds) throw Error("expected ", what);
}

/// y = x * gain, with a derivative written by hand.
class Gain final : public Module {
 public:
  explicit Gain(const Scope& scope)
      : Module(scope), weight_(add_weight({{"weight", {kDim}, Role::kVector, Init::constant(0.5)}})) {}

  Tensor operator()(const Tensor& x) {
    const auto forward = [&] { return Forward{{x * weight_.value()}, {x}}; };
    const Backward backward = [this](const Tensors& grads, const Tensors& saved) {
      const Weight::GradientTarget target = weight_.claim_gradient();
      if (!target.accumulate) target.buffer.zero_();
      target.buffer.add_((grads[0] * saved[0]).sum(0));
      return Tensors{grads[0] * weight_.value()};
    };
    return differentiable({x}, forward, backward)[0];
  }

 private:
  Weight& weight_;
};

/// A Linear's product inside an autograd function of the client's own.
Tensor squashed_product(Linear& linear, const Tensor& x) {
  const auto forward = [&] {
    const Tensor y = x.mm(linear.weight().value().t()).tanh();
    return Forward{{y}, {x, y}};
  };
  const auto backward = [&linear](const Tensors& grads, const Tensors& saved) {
    const Tensor grad = grads[0] * (1 - saved[1] * saved[1]);
    linear.add_weight_gradient(grad, saved[0]);
    return Tensors{grad.mm(linear.weight().value())};
  };
  return differentiable({x}, forward, backward)[0];
}

const auto product_of_halves = compile([](const Tensor& a, const Tensor& b) { return a * b.sigmoid(); }, "halves");

class DenseBlock final : public Block {
 public:
  DenseBlock(const Scope& scope, const Tensor& rope)
      : Block(scope),
        norm_(add<RmsNorm>("norm", kDim, 1e-5)),
        attention_(add<Attention>("attention", AttentionShape{kDim, 4, 2, 8, true, true, 1e-6}, rope, kInit, kInit)),
        layer_norm_(add<TorchModule<torch::nn::LayerNorm>>("layer_norm", torch::nn::LayerNormOptions({kDim}))),
        mlp_(add<GatedMlp>("mlp", kDim, 24, kInit, kInit)),
        both_(add<Linear>("both", kDim, std::vector<Projection>{{"a", 8, kInit}, {"b", 8, kInit}},
                          Linear::Split::kColumns, true)),
        down_(add<Linear>("down", 8, kDim, kInit, Linear::Split::kRows, true)),
        plain_(add<Linear>("plain", kDim, kDim, kInit)),
        gain_(add<Gain>("gain")) {}

  void forward(Residual& x, const Batch& batch) override {
    x += attention_(norm_.for_linear(x), batch);
    x += gain_(mlp_(layer_norm_(x.value())));
    const Tensors halves = both_(x.value()).chunk(2, 1);
    x += down_(product_of_halves(halves[0], halves[1]));
    x = Residual(Tensors{x.value(), squashed_product(plain_, x.value())});
    expect(x.terms().size() == 2, "two terms");
  }

 private:
  RmsNorm& norm_;
  Attention& attention_;
  TorchModule<torch::nn::LayerNorm>& layer_norm_;
  GatedMlp& mlp_;
  Linear &both_, &down_, &plain_;
  Gain& gain_;
};

class SparseBlock final : public Block {
 public:
  SparseBlock(const Scope& scope, const MixtureOptions& options)
      : Block(scope),
        norm_(add<RmsNorm>("norm", kDim, 1e-5)),
        mixture_(add<MixtureOfExperts>("moe", kDim, options, kInit, kInit)),
        router_(add<Router>("router", kDim, RouterOptions{.num_experts = 2, .load_balance_coeff = 0}, kInit)),
        experts_(add<Experts>("experts", 2, kDim, 8, kInit, kInit)) {}

  void forward(Residual& x, const Batch& batch) override {
    const Tensor normed = norm_(x);
    x += mixture_(normed, batch);
    const Choices choices = router_(normed, batch);
    x = Residual(on_backward({x.value() + experts_(normed, choices)}, [] {}));
  }

 private:
  RmsNorm& norm_;
  MixtureOfExperts& mixture_;
  Router& router_;
  Experts& experts_;
};

class Wide final : public Model {
 public:
  struct Options {
    MixtureOptions mixture{.router = {.num_experts = 4, .balance_loss_coeff = 0.1}, .moe_inter_dim = 8};
    RopeOptions rope;
    int64_t window = 5;

    void describe(Schema& s) {
      mixture.describe(s);
      rope.describe(s);
      s.field("window", window, "Tokens that attention looks back over").between(1, kLength);
    }
  };
  static Schema::Choices<Options> flavors() { return {{"only", {}}}; }

  Wide(const Scope& scope, const Options& o)
      : Model(scope),
        window_(o.window),
        embedding_(add<Embedding>("tok_embeddings", kVocabulary, kDim, kInit)),
        lower_(add<Blocks>("lower")),
        upper_(add<Blocks>("upper")),
        norm_(add<RmsNorm>("norm", kDim, 1e-5)),
        head_(add<Head>("output", embedding_)),
        offset_(add_weight({ParameterSpec{.name = "offset", .shape = {kDim}, .role = Role::kVector, .init = kInit}})),
        factor_(add_buffer("factor", at::full({1}, 1.5, context().options()))) {
    const Tensor rope = rope_table(context(), 8, o.rope);
    lower_.append<DenseBlock>(rope);
    lower_.append<SparseBlock>(o.mixture);
    upper_.append<DenseBlock>(rope);
  }

  Tensor forward(const Batch& batch) override {
    check_context(batch);
    const Batch windowed{batch.tokens, batch.grad_scale, window_mask(batch)};
    Residual x(embedding_(batch.tokens) * factor_ + offset_.tensor());
    lower_(x, windowed);
    if (context().is_training) x = Residual(with_early_loss(x.value(), batch));
    upper_(x, batch);
    return norm_(x.value());
  }

  Head& head() override { return head_; }
  double flops_per_token(int64_t length) const override { return Model::flops_per_token(length) + 1; }

 private:
  void check_context(const Batch& batch) const {
    const Context& c = context();
    expect(c.device == batch.tokens.device() && c.dtype == at::kFloat && c.seed == 3, "the device, dtype and seed");
    expect(c.max_length == kLength && c.dims.tp.size() == tp().size() && batch.size() > 0, "the sizes");
    expect(c.expert_dispatch.mode == ExpertDispatchOptions::Mode::kAuto, "the default dispatch");
    expect(c.matrix_gradient_dtype == at::kFloat && c.float8 == nullptr && c.recomputer == nullptr, "plain fp32");
    expect(c.is_training == batch.grad_scale.defined(), "a gradient scale in training only");
    expect(!c.is_training || c.block_runner != nullptr, "a block runner in training");
  }

  /// The documents' mask, and a window on top of it.
  Tensor window_mask(const Batch& batch) const {
    const int64_t length = batch.length();
    Tensor mask = at::zeros({batch.size(), 1, length, length}, context().options());
    if (mask.is_meta()) return mask;
    if (batch.attention_mask) mask += *batch.attention_mask;
    const Tensor positions = at::arange(length, batch.tokens.options());
    const Tensor distance = positions.unsqueeze(1) - positions;
    return mask.masked_fill((distance < 0) | (distance >= window_), -INFINITY);
  }

  /// Adds a tenth of a second loss: the lower blocks should still know the token itself.
  Tensor with_early_loss(const Tensor& hidden, const Batch& batch) {
    const Head::Loss loss = head_.loss(hidden, batch.tokens, 0.1 * batch.grad_scale, /*chunk_tokens=*/8);
    const auto backward = [](const Tensors& grads, const Tensors& saved) { return Tensors{grads[0] + saved[0]}; };
    return differentiable({hidden}, [&] { return Forward{{hidden}, {loss.grad_hidden}}; }, backward)[0];
  }

  int64_t window_;
  Embedding& embedding_;
  Blocks &lower_, &upper_;
  RmsNorm& norm_;
  Head& head_;
  Weight& offset_;
  Tensor factor_;
};

RHEA_REGISTER_MODEL("qwen3", Wide);

/// Orthogonalized momentum, whose rows are divided by a running mean of their size.
class RowMuon final : public MatrixRule {
 public:
  void describe(Schema& s) override { orthogonalize_.describe(s); }
  StepOptions defaults() const override { return {.lr = 0.01, .weight_decay = 0.1}; }
  void settle(Schema& /*s*/, StepOptions& step) const override { step.cautious_wd = false; }

  std::vector<Companion> companions() const override {
    return {{"companion", {Role::kEmbedding, Role::kHead, Role::kRouter, Role::kVector}, "{name: adamw, eps: 1e-4}"}};
  }

  MatrixPlan plan(const Parameter& parameter) const override {
    return {.states = {{"momentum"}, {"rows", MatrixPlan::State::Kind::kPerRow}},
            .dtype = at::kFloat,
            .scale = parameter.role == Role::kExpert ? 0.5 : 1,
            .reach = MatrixPlan::Reach::kMatrix};
  }

  Matrices prepare(MatrixBatch& batch) const override {
    expect(batch.example.has_grad && batch.plan.states.size() == 2 && !batch.grads.empty(), "a batch of gradients");
    const Tensor& control = batch.control;
    const Tensor by_hand = at::stack(batch.grads) * control[offsetof(kernels::UpdateControl, grad_factor) / 4];
    expect(at::allclose(by_hand, batch.gradients()) && control[1].item<float>() == 0, "the factor, and then the skip");
    batch.note = 1 + control[2] + 0.1 * control[3] + 0.01 * control[5];  // The rate, the decay, and the step.
    return batch.accumulate(batch.state[0], Momentum{.keep = 0.9F, .of_gradient = 0.5F});
  }

  Tensor transform(Matrices x, const MatrixBatch& batch) const override {
    const Tensor u = orthogonalize_(std::move(x));
    batch.commit(batch.state[1], 0.5 * batch.state[1] + u.square().mean(2));
    return u / (1 + batch.state[1].unsqueeze(2));
  }

  Tensor finish(Tensor u, MatrixBatch& batch) const override {
    return (u * batch.note).masked_fill(batch.skipped(), 0);
  }

 private:
  Orthogonalizer orthogonalize_;
};

RHEA_REGISTER_MATRIX_OPTIMIZER("soap", RowMuon);

/// Reads and writes weights and optimizer state between steps.
struct Meddler final : Callback {
  void after_step(Trainer& trainer) override {
    double weights = 0;
    double gradients = 0;
    for (const Parameter* parameter : trainer.model().parameters()) {
      parameter->master.assign(0.99 * parameter->master.gather());
      parameter->refresh();
      weights += trainer.weight(parameter->name).square().sum().item<double>();
      if (parameter->has_grad) gradients += parameter->grad.gather().square().sum().item<double>();
    }
    double states = 0;
    for (const StateTensor& state : trainer.optimizer().state()) {
      if (state.rule != "soap" || !state.name.ends_with("/momentum")) continue;
      state.value.local().mul_(0.5);
      states += state.value.gather().square().sum().item<double>();
    }
    trainer.report("weights", weights);
    trainer.report("gradients", gradients);
    trainer.report("states", states);
    expect(trainer.may_go_on() && trainer.scaler().scale().item<float>() == 1, "an ordinary step");
  }

  void on_metrics(const StepMetrics& metrics) override {
    seen()["loss"].push_back(metrics.loss);
    seen()["grad_norm"].push_back(metrics.grad_norm);
    seen()["lr"].push_back(metrics.lr);
    seen()["first_expert_load"].push_back(static_cast<double>(metrics.expert_load.at(0).at(0)));
    for (const auto& [key, value] : metrics.extra) seen()[key].push_back(value);
  }
};

/// rhea's own random data, in which every fourth label is ignored.
struct Thinned final : DataSource {
  void read(int64_t sample, std::span<int64_t> tokens, std::span<int64_t> labels) const override {
    source->read(sample, tokens, labels);
    for (size_t i = 0; i < labels.size(); i += 4) labels[i] = kIgnoredLabel;
  }
  std::string summary() const override { return "thinned " + source->summary(); }

  std::shared_ptr<DataSource> source = open_data({.kind = DataOptions::Kind::kRandom}, kLength, kVocabulary, 7);
};

Config make_config(const Strings& arguments) {
  Config config = Config::from_arguments(arguments);
  config.set("job.device", "cpu").set("model.name", "qwen3").set("model.num_shared_experts", 1).set("debug.seed", 3);
  config.set("training.seq_len", kLength).set("training.global_batch_size", 4).set("training.local_batch_size", 1);
  config.set("training.steps", 6).set("training.document_separator", 0).set("lr_scheduler.warmup_steps", 2);
  return config.set("optimizer.name", "soap").set("checkpoint.enable", true);
}

void evaluate(Trainer& trainer) {
  const Tensor tokens = at::arange(2 * kLength).view({2, kLength});
  const Tensor loss = trainer.evaluate(tokens, tokens + 1).view({1});
  trainer.dims().world.all_reduce(loss);
  seen()["evaluated"] = {loss.item<double>() / trainer.dims().batch.size()};
}

/// One more update from the last gradients, outside the trainer's loop.
void step_by_hand(Trainer& trainer) {
  const Tensor one = at::ones({1});
  trainer.optimizer().step(StepControl{one, 0 * one, 0.5 * one, one, 0 * one, 7 * one});
  seen()["stepped_by_hand"] = {trainer.weight("upper.0.plain.weight").abs().sum().item<double>()};
}

void sample(const Options& options) {
  const TrainedModel model(options);
  seen()["logits"] = {model.logits(Shape{1, 2, 3}).square().sum().item<double>()};
  model.generate({1, 2, 3}, SamplingOptions{.max_new_tokens = 4, .temperature = 0}, model.vocab_size(),
                 [](int64_t id) { seen()["generated"].push_back(static_cast<double>(id)); });
  if (const auto checkpoint = find_checkpoint(options))
    seen()["saved_step"] = {static_cast<double>(checkpoint->manifest().progress.step)};
}

}  // namespace

int main(int argc, char** argv) try {
  const auto world = std::make_shared<World>();
  const TrainerParts parts{.logger = std::make_shared<Logger>(), .data = std::make_shared<Thinned>(), .world = world};
  Trainer trainer(make_config({argv + 1, argv + argc}), parts);
  trainer.add(std::make_shared<Meddler>());
  trainer.step();
  trainer.flush();
  trainer.save();
  expect(trainer.metrics().step == 1 && !trainer.is_captured(), "one step on the CPU");
  trainer.train();

  const Schedule& schedule = trainer.options().lr_scheduler;
  expect(trainer.is_done() && schedule.at(2, trainer.steps_taken()).lr == 1, "a warm-up of two steps");
  evaluate(trainer);
  step_by_hand(trainer);
  seen()["flops_per_token"] = {trainer.model().flops_per_token(kLength)};
  seen()["router_bias"] = {sparse_layers(trainer.model()).at(0)->router().bias().abs().sum().item<double>()};
  if (world->launch().rank != 0) return 0;
  sample(trainer.options());
  std::cout << Json(seen()).dump() << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
