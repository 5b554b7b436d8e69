// Tensors that travel between blocks, on one stage. pipeline_test.cpp takes them across stages.
#include "support/training.h"

namespace rhea::test {
namespace {

const Strings kFull{"activation_checkpoint.mode=full"};
const Strings kEverySecond{"activation_checkpoint.mode=selective"};
const Strings kByOp{"activation_checkpoint.mode=selective", "activation_checkpoint.selective_ac_option=op"};

/// The model "relay" in plain ATen.
Tensor relay_loss(const Named& w, const Tensor& tokens, const Tensor& labels) {
  const Tensor ids = tokens.view({-1, 1});
  const Tensor x0 = w.at("tok_embeddings.weight").index({tokens.flatten()});
  Tensor x = x0;
  Tensors values;
  Tensors skips;
  Tensor first_normed;
  for (int64_t i = 0; i < 4; ++i) {
    const auto own = [&](const char* name) { return w.at(str("layers.", i, ".", name, ".weight")); };
    const Tensor normed = x * (x.square().mean(1, true) + 1e-5).rsqrt() * own("norm");
    if (i == 0) first_normed = normed;
    const Tensor v = at::linear(normed, own("wv")) + (i > 0 ? values[0] * first_normed : 0 * x);
    x = x + at::linear(v.tanh(), own("wo")) * (ids > 20) * (ids % 3 + 1) + w.at("mix")[i] * x0;
    if (i > 0) x = x + 0.1 * values.back().detach();
    values.push_back(v);
    if (i < 2) skips.push_back(x);
    if (i >= 2) x = x + 0.5 * skips[3 - i];
  }
  const Tensor hidden = at::layer_norm(x + values[0], {16}, w.at("norm.weight"), w.at("norm.bias"));
  return at::cross_entropy_loss(at::linear(hidden, w.at("output.weight")), labels.flatten());
}

ON_EACH_DEVICE(SideTensors);

TEST_P(SideTensors, GiveTheGradientsOfPlainAtenUnderEveryRecomputation) {
  const auto data = masked_source(67, [](int64_t /*sample*/) { return 12; });
  for (const Strings& mode : {Strings{}, kFull, kEverySecond, kByOp}) {
    TestRun run(relay_config(device_name(), mode), {.data = data});
    run.steps(2);  // The first step is checked, and so runs in another way.
    Named weights = run.weights();
    for (auto& entry : weights) entry.second = entry.second.to(at::kDouble).requires_grad_();
    const Tensor batch = Loader(data, {1, 4, 12}, {}, 67, at::kCPU).load(8).flatten(1, 2);
    relay_loss(weights, batch[0], batch[1]).backward();
    Named expected;
    for (const auto& [name, weight] : weights) {
      if (name != "spare") expected[name] = weight.grad();
    }
    EXPECT_TRUE(all_close(run.steps(1).gradients(), expected, 1e-5)) << join(mode);
    EXPECT_EQ(run.trainer->is_captured(), on_gpu());
  }
}

TEST_P(SideTensors, AMemberGetsTheRightGradientOrAnErrorThatNamesTheBlock) {
  const Named expected = TestRun(relay_config(device_name())).steps(3).gradients();
  // For each way: what the error says under kFull, kEverySecond and kByOp. Nothing means that the run must be right.
  const std::map<std::string, std::array<std::string, 3>> errors{
      {"member_value", {"layers.1 reads a tensor from the block layers.0", "layers.1 reads", ""}},
      {"member_if_defined", {"layers.1 reads", "layers.1 reads", ""}},
      {"member_normed", {"layers.1 reads", "layers.1 reads", "has freed it"}},
      {"member_embedding", {"layers.0 reads a tensor from before_blocks()", "layers.1 reads", ""}},
      {"member_stack", {"layers.2 reads a tensor from the block layers.1", "layers.3 reads", ""}},
      {"member_tail", {"after_blocks() reads a tensor from the block layers.0", "", ""}},
      {"member_overwritten", {"layers.3 gives another result", "layers.3 gives another result", ""}},
      {"member_constant", {}},
      {"member_statistics", {}}};
  for (const auto& [via, messages] : errors) {
    const auto gradients = [&, &way = via](const Strings& mode) {
      return TestRun(relay_config(device_name(), mode + Strings{"model.via=" + way})).steps(3).gradients();
    };
    EXPECT_TRUE(all_close(gradients({}), expected, 1e-5)) << via;
    const std::array modes{kFull, kEverySecond, kByOp};
    for (size_t i = 0; i < modes.size(); ++i) {
      SCOPED_TRACE(via + " under " + join(modes[i]));
      if (messages[i].empty()) {
        EXPECT_TRUE(all_close(gradients(modes[i]), expected, 1e-5));
      } else {
        EXPECT_TRUE(throws([&] { gradients(modes[i]); }, {messages[i], "set_side"}));
      }
    }
  }
}

TEST(Recomputation, AnotherResultIsAlsoFoundWhileTheInputsAreOffloaded) {
  const Strings job = kFull + Strings{"model.via=member_overwritten", "activation_checkpoint.offload_inputs=true"};
  EXPECT_TRUE(throws([&] { TestRun(relay_config("cpu", job)).steps(1); }, {"layers.3 gives another result"}));
}

TEST(Recomputation, ABlockCannotTellItsTwoRunsApart) {
  EXPECT_TRUE(all_close(TestRun(relay_config("cpu", kFull + Strings{"model.via=grad_mode"})).steps(3).weights(),
                        TestRun(relay_config("cpu", {"model.via=grad_mode"})).steps(3).weights(), 1e-6));
}

TEST(Recomputation, ASideTensorThatIsChangedInPlaceIsNamed) {
  EXPECT_TRUE(throws([] { TestRun(relay_config("cpu", kFull + Strings{"model.via=side_in_place"})).steps(1); },
                     {"layers.3", "\"gate\" has been changed in place"}));
}

TEST(SideTensorNames, AMissingOneIsNamedWithThoseThatThereAre) {
  Residual x(at::ones({2}));
  x.set_side("x0", x.value());
  x = 2 * x.value();
  EXPECT_TRUE(throws<Error>([&] { x.side("xo"); }, {"\"xo\"", "There are \"x0\""}));
  EXPECT_EQ(x.take_side("x0").sum().item<float>(), 2);
  EXPECT_TRUE(throws<Error>([&] { x.side("x0"); }, {"none at all"}));
  EXPECT_TRUE(throws<Error>([&] { x.set_side("x0", {}); }, {"defined tensor"}));
}

}  // namespace
}  // namespace rhea::test
