#include "support/training.h"

#include "rhea/framework/nn/mlp.h"
#include "rhea/framework/nn/norm.h"
#include "rhea/framework/runtime/autograd.h"

namespace rhea::test {
namespace {

constexpr std::string_view kTinyTraining = R"(
training: {dataset: random, local_batch_size: 4, seq_len: 12, steps: 20, mixed_precision_param: float32}
optimizer: {lr: 3e-3}
lr_scheduler: {warmup_steps: 3}
parallelism: {tensor_parallel_chunks: 2}
checkpoint: {enable: false}
comm: {init_timeout_seconds: 120, train_timeout_seconds: 120}
)";

ProbeHook::Function& probe_hook() {
  static ProbeHook::Function hook;
  return hook;
}

class ProbeBlock final : public Block {
 public:
  ProbeBlock(const Scope& scope, int64_t dim, int64_t hidden, double dropout)
      : Block(scope),
        dropout_(dropout),
        norm_(add<RmsNorm>("norm", dim, 1e-5)),
        mlp_(add<GatedMlp>("mlp", dim, hidden, Init::normal(0.2), Init::normal(0.2))),
        mix_(add<Linear>("mix", dim, dim, Init::normal(0.2), Linear::Split::kRows, /*bias=*/true)),
        spread_(add<Linear>("spread", dim, dim, Init::normal(0.2), Linear::Split::kColumns, /*bias=*/true)),
        gain_(add_weight({{"gain", {dim}, Role::kVector, Init::normal(1)}})) {}

  void forward(Residual& x, const Batch& /*batch*/) override {
    x += mlp_(norm_(x)) * gain_.tensor();
    x += mix_(at::dropout(spread_(x.value()).tanh(), dropout_, !x.value().is_meta()));
  }

 private:
  double dropout_;
  RmsNorm& norm_;
  GatedMlp& mlp_;
  Linear &mix_, &spread_;
  Weight& gain_;
};

/// A model written as a plugin would be, with plain ATen among the layers.
class Probe final : public Model {
 public:
  struct Options {
    int64_t width = 18, hidden = 18;
    double dropout = 0;
    void describe(Schema& s) {
      s.field("width", width, "Of the residual stream").at_least(1);
      s.field("hidden", hidden, "Of the MLP").at_least(1);
      s.field("dropout", dropout, "Inside the blocks");
    }
  };
  static Schema::Choices<Options> flavors() { return {{"small", {}}}; }

  Probe(const Scope& scope, const Options& o)
      : Model(scope),
        embedding_(add<Embedding>("tok_embeddings", 67, o.width, Init::normal(1))),
        layers_(add<Blocks>("layers")),
        head_(add<Head>("output", 67, o.width, Init::normal(0.2))),
        spare_(add_weight({{"spare", {o.width}, Role::kVector, Init::constant(1)}})) {
    layers_.append<ProbeBlock>(o.width, o.hidden, o.dropout);
    layers_.append<ProbeBlock>(o.width, o.hidden, o.dropout);
  }

  Tensor forward(const Batch& batch) override {
    Residual x(embedding_(batch.tokens));
    layers_(x, batch);
    return probe_hook() && !x.value().is_meta() ? probe_hook()(x.value(), spare_) : x.value();
  }
  Head& head() override { return head_; }

 private:
  Embedding& embedding_;
  Blocks& layers_;
  Head& head_;
  Weight& spare_;
};

RHEA_REGISTER_MODEL("probe", Probe);

struct Recorder final : Callback {
  explicit Recorder(std::vector<StepMetrics>& target) : all(target) {}
  void on_metrics(const StepMetrics& metrics) override { all.push_back(metrics); }
  std::vector<StepMetrics>& all;
};

struct MaskedSource final : DataSource {
  void read(int64_t sample, std::span<int64_t> tokens, std::span<int64_t> labels) const override {
    random->read(sample, tokens, labels);
    std::ranges::fill(labels.subspan(valid(sample)), kIgnoredLabel);
  }
  std::shared_ptr<DataSource> random;
  std::function<int64_t(int64_t)> valid;
};

}  // namespace

Config config_for(std::string_view model, const std::string& device, const Strings& overrides) {
  Config config = Config::from_yaml(str(model, kTinyTraining)).set("job.device", device);
  for (const std::string& entry : overrides)
    config.set(entry.substr(0, entry.find('=')), entry.substr(entry.find('=') + 1));
  return config;
}

Config tiny_config(const std::string& device, const Strings& overrides) {
  return config_for(
      "model: {dim: 40, n_layers: 2, n_heads: 4, n_kv_heads: 2, head_dim: 16, ffn_dim: 50, vocab_size: 67}", device,
      overrides);
}

Config probe_config(const std::string& device, const Strings& overrides) {
  return config_for("model: {name: probe}", device, overrides);
}

Config relay_config(const std::string& device, const Strings& overrides) {
  return config_for("model: {name: relay}", device, overrides);
}

void plain_step(Optimizer& optimizer, at::Device device, int step) {
  const Tensor one = at::ones({1}, device);
  optimizer.before_step(step);
  optimizer.step({.grad_factor = one,
                  .skip = 0 * one,
                  .lr_factor = one,
                  .decay_factor = one,
                  .keep_updates = 0 * one,
                  .step = step * one});
  optimizer.after_step();
}

TestRun::TestRun(Config config, TrainerParts parts) {
  if (!parts.world) parts.world = std::make_shared<World>(Launch{});
  parts.logger = log;
  // The ranks' configs must agree, and only rank 0 writes.
  const bool shared = parts.world->launch().world_size > 1;
  if (shared) fs::current_path(folder.path());
  config.set("job.dump_folder", shared ? fs::path(".") : folder.path());
  // Collectives are late, to expose a missing wait. RHEA_TEST_DELAY_MS=0 leaves them alone.
  const char* delay = std::getenv("RHEA_TEST_DELAY_MS");
  if (shared) config.set("debug.collective_delay_ms", delay != nullptr ? delay : "0.3");
  trainer = std::make_unique<Trainer>(config, std::move(parts));
  trainer->add(std::make_shared<Recorder>(metrics));
  if (shared) fs::current_path(fs::temp_directory_path());
}

TestRun& TestRun::steps(int count) {
  for (int i = 0; i < count; ++i) trainer->step();
  trainer->flush();
  return *this;
}

// One all-reduce serves all tensors, since each collective is slow between ranks that share a GPU.
Named TestRun::gather(const std::map<std::string, ShardedTensor>& tensors) const {
  const Mesh& world = trainer->dims().world;
  Named all;
  Tensors flat{at::zeros({0}, at::kDouble)};
  for (const auto& [name, tensor] : tensors) {
    const Tensor whole = all[name] = at::zeros(tensor.global_shape(), at::kDouble);
    if (std::ranges::count(tensor.layout().first_holders(), world.rank()) > 0)
      tensor.layout().box().of(whole).copy_(tensor.compact().decoded());
    flat.push_back(whole.flatten());
  }
  Tensor sum = at::cat(flat);
  if (world.size() > 1) world.all_reduce(sum = sum.to(trainer->model().context().device));
  sum = sum.cpu();
  for (int64_t first = 0; auto& [name, whole] : all) {
    whole =
        sum.narrow(0, first, whole.numel()).view_as(whole).to(tensors.at(name).compact().decoded_dtype(), false, true);
    first += whole.numel();
  }
  return all;
}

Named TestRun::weights() const {
  std::map<std::string, ShardedTensor> masters;
  for (const Parameter* parameter : trainer->model().parameters()) masters.emplace(parameter->name, parameter->master);
  return gather(masters);
}

Named TestRun::gradients() const {
  const Parameters parameters = trainer->model().parameters();
  std::vector<float> has_grad;
  for (const Parameter* parameter : parameters) has_grad.push_back(parameter->has_grad ? 1 : 0);
  Tensor stages_with_gradient = at::tensor(has_grad).to(trainer->model().context().device);
  trainer->dims().pp.all_reduce(stages_with_gradient);
  stages_with_gradient = stages_with_gradient.cpu();
  std::map<std::string, ShardedTensor> grads;
  for (int64_t i = 0; i < std::ssize(parameters); ++i) {
    if (stages_with_gradient[i].item<float>() > 0) grads.emplace(parameters[i]->name, parameters[i]->grad);
  }
  Named all = gather(grads);
  for (auto& entry : all) entry.second /= metrics.back().loss_scale;
  return all;
}

Named TestRun::optimizer_state() const {
  std::map<std::string, ShardedTensor> states;
  for (const StateTensor& state : trainer->optimizer().state()) states.insert_or_assign(state.name, state.value);
  return gather(states);
}

testing::AssertionResult all_close(const Named& actual, const Named& expected, double tolerance) {
  if (actual.size() != expected.size() || expected.empty()) {
    return testing::AssertionFailure() << actual.size() << " tensors, where " << expected.size() << " were expected";
  }
  for (const auto& [name, tensor] : expected) {
    if (auto result = is_close(actual.at(name), tensor, tolerance); !result) return result << " in " << name;
  }
  return testing::AssertionSuccess();
}

Named difference(const Named& a, const Named& b) {
  Named result;
  for (const auto& [name, tensor] : a) result[name] = tensor - b.at(name);
  return result;
}

std::shared_ptr<DataSource> masked_source(int64_t vocab_size, std::function<int64_t(int64_t)> valid) {
  auto source = std::make_shared<MaskedSource>();
  source->random = open_data({.kind = DataOptions::Kind::kRandom}, 0, vocab_size, 0);
  source->valid = std::move(valid);
  return source;
}

ProbeHook::ProbeHook(Function function) { probe_hook() = std::move(function); }
ProbeHook::~ProbeHook() { probe_hook() = nullptr; }

Tensor scale_gradient(const Tensor& x, const Tensor& factor) {
  return differentiable(
      {x}, [&] { return Forward{{x}}; },
      [factor](const Tensors& grads, const Tensors& /*saved*/) { return Tensors{grads[0] * factor.squeeze()}; })[0];
}

testing::AssertionResult computes_with_rounded_masters(const TestRun& run) {
  for (const Parameter* parameter : run.trainer->model().parameters()) {
    const Tensor master = parameter->master.compact().float32();
    const Tensor& copy = parameter->compute.local();
    if (!at::equal((master - copy).abs(), (master - master.to(copy.dtype())).abs()))
      return testing::AssertionFailure() << parameter->name;
  }
  return testing::AssertionSuccess();
}

}  // namespace rhea::test
