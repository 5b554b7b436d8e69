#include "rhea/framework/base/json.h"
#include "rhea/kernels/attention/documents.h"
#include "support/formulas.h"
#include "support/parity.h"
#include "support/process.h"

namespace rhea::test {
namespace {

Config open_config(const std::string& device, const Strings& overrides) {
  return config_for(
      "model: {name: open}", device,
      Strings{"training.z_loss=0.05", "metrics.activation_rms=true", "training.loss_chunk_tokens=20"} + overrides);
}

/// What open_model.cpp computes, with whole logits in double precision.
struct OpenFormula {
  OpenFormula(const Named& w, const Tensor& tokens, const Tensor& labels, bool own_loss) {
    const auto count = (labels >= 0).sum().item<double>();
    const auto mean = [&](const Tensor& values, const Tensor& targets) {
      return (values * (targets >= 0)).sum() / count;
    };
    const auto logits_of = [&](const Tensor& hidden) {
      return 4 * (at::linear(hidden, w.at("output.weight"), w.at("output.bias")) / 4).tanh();
    };
    const auto surprise = [](const Tensor& logits, const Tensor& targets) {
      return -logits.log_softmax(2).gather(2, targets.clamp_min(0).unsqueeze(2)).squeeze(2);
    };
    Tensor x = at::embedding(w.at("tokens.weight"), tokens);
    logged["start"] = mean(x.select(2, 0), labels);
    Tensors squares;
    for (int layer = 0; layer < 4; ++layer) {
      const std::string name = str("layers.", layer);
      const Tensor normed = x / (x.square().mean(2, true) + 1e-5).sqrt() * (1 + w.at(name + ".norm.weight"));
      const Tensor branch =
          at::linear(at::gelu(at::linear(normed, w.at(name + ".mlp.w1.weight"))), w.at(name + ".mlp.w2.weight"));
      x = x + branch;
      logged[name + "/mean"] = squares.emplace_back(branch.square()).mean();
      logged["activation_rms/" + name] = x.square().mean().sqrt();
    }
    const Tensor all = at::stack(squares);
    logged["activity"] = mean(all.mean(3).sum(0), labels);
    logged["positive"] = (all > 0).sum();
    logged["largest"] = (-1 - all.mean(3)).max();
    const Tensor later = at::cat({labels.slice(1, 2), at::full_like(labels.slice(1, 0, 2), -1)}, 1);
    logged["ahead"] = mean(surprise(logits_of(x.tanh()), later), later);
    const Tensor logits = logits_of(x);
    logged["entropy"] = mean(-(logits.softmax(2) * logits.log_softmax(2)).sum(2) * (tokens < 40), labels);
    logged["decay"] = w.at("output.weight").square().sum();
    logged["z_loss"] = mean(logits.logsumexp(2).square(), labels);
    const Tensor sharp = logits * w.at("sharpness");
    loss =
        mean(own_loss ? 0.9 * surprise(sharp, labels) - 0.1 * sharp.log_softmax(2).mean(2) : surprise(logits, labels),
             labels);
    (loss + 0.05 * logged["z_loss"] + 0.2 * logged["start"] + 0.3 * logged["activity"] + 0.5 * logged["ahead"] -
     0.1 * logged["entropy"] + 0.01 * logged["decay"])
        .backward();
  }

  Tensor loss;
  Named logged;
};

ON_EACH_DEVICE(OpenModel);

TEST_P(OpenModel, LossesGradientsAndMetricsMatchWholeLogits) {
  const auto data = masked_source(67, [](int64_t sample) { return Shape{12, 0, 9, 5}[sample % 4]; });
  for (const Strings& variant :
       {Strings{},
        {"model.own_loss=false"},
        {"activation_checkpoint.mode=full", "training.local_batch_size=1", "training.global_batch_size=4"},
        {"activation_checkpoint.mode=selective", "activation_checkpoint.selective_ac_option=op",
         "grad_scaler.enable=true", "grad_scaler.init_scale=1024"}}) {
    SCOPED_TRACE(join(variant));
    TestRun run(open_config(device_name(), variant), {.data = data});
    Named weights = run.steps(3).weights();  // The fourth step is a replay on a GPU.
    for (auto& entry : weights) entry.second = formula::leaf(entry.second);
    const Tensor batch = Loader(data, {1, 4, 12}, {}, 67, at::kCPU).load(12).flatten(1, 2);
    const OpenFormula expected(weights, batch[0], batch[1], variant != Strings{"model.own_loss=false"});
    Named gradients;
    for (const auto& [name, weight] : weights) {
      if (weight.grad().defined()) gradients[name] = weight.grad();
    }
    EXPECT_TRUE(all_close(run.steps(1).gradients(), gradients, 2e-5));
    EXPECT_NEAR(run.metrics.back().loss / expected.loss.item<double>(), 1, 1e-5);
    EXPECT_EQ(run.trainer->is_captured(), on_gpu());

    const Json line = Json::parse(split(read_file(run.folder.path() / "metrics.jsonl"), '\n').at(3));
    ASSERT_EQ(run.metrics.back().from_model.size(), expected.logged.size());
    for (const auto& [name, value] : expected.logged)
      EXPECT_NEAR(line.at(name).get<double>() / value.item<double>(), 1, 2e-5) << name;
  }
}

TEST_P(OpenModel, GivesTheSameOnAnyMesh) {
  const Strings stages{"parallelism.pipeline_parallel_degree=2", "parallelism.pipeline_parallel_microbatch_size=3"};
  on_ranks(4, [&](const WorldPtr& world) {
    const auto check = [&](const Strings& mesh, const Strings& model = {}) {
      check_parity(world, device_name(), open_config, model + Strings{"model.attends=true"}, mesh);
    };
    check(Degrees{1, 2, 2}.overrides(24, 2) + Strings{"activation_checkpoint.mode=full"});
    check(Degrees{2, 2, 1}.overrides(24, 1) + Strings{"parallelism.fsdp_reshard_after_forward=always"},
          {"model.fault=head_in_block"});
    check(Degrees{1, 1, 2}.overrides(24, 1) + Strings{"parallelism.context_parallel_degree=2"},
          {"model.own_loss=false"});
    check(Degrees{1, 2, 1}.overrides(24, 1) + stages);
    check(Degrees{1, 1, 2}.overrides(24, 1) + stages + Strings{"parallelism.pipeline_parallel_schedule=ZBVZeroBubble"});
  });
}

TEST(OpenModelUse, ValidationTakesOnlyTheMainLossAndReportsNothing) {
  const Strings validated{"validation.enable=true", "validation.dataset=random", "validation.steps=1",
                          "validation.freq=1"};
  TestRun plain(open_config("cpu", {}));
  TestRun run(open_config("cpu", validated + Strings{"metrics.enable_tensorboard=true"}));
  EXPECT_EQ(run.steps(2).metrics.back().from_model, plain.steps(2).metrics.back().from_model);
  EXPECT_TRUE(all_close(run.weights(), plain.weights(), 0));
  EXPECT_TRUE(
      mentions(read_file(*fs::directory_iterator(run.folder.path() / "tb")), {"activation_rms/layers.3", "entropy"}));
}

TEST(OpenModelUse, MisuseIsNamed) {
  const auto refused = [](const std::string& fault, const Strings& words, const Strings& more = {}) {
    return throws<Error>([&] { TestRun(open_config("cpu", more + Strings{"model.fault=" + fault})).steps(1); }, words);
  };
  EXPECT_TRUE(refused("head_in_block", {"layers.0", "recomputed", "set_side"}, {"activation_checkpoint.mode=full"}));
  EXPECT_TRUE(refused("taken_name", {"\"loss\"", "logs these itself"}));
  EXPECT_TRUE(refused("two_reductions", {"\"positive\"", "different reductions"}));
  EXPECT_TRUE(refused("shape", {"\"activity\"", "[48]", "[48, 16]"}));
  EXPECT_TRUE(refused("constant", {"\"activity\"", "does not depend"}));
  EXPECT_TRUE(refused("late", {"\"late\"", "constructor"}));
  EXPECT_TRUE(refused("outer_graph", {"made outside it", "Detach"}));
  EXPECT_TRUE(refused("loss_shape", {"[20]", "[20, 67]"}));
  EXPECT_TRUE(throws<std::exception>([] { TestRun(open_config("cpu", {"model.fault=label"})).steps(1); },
                                     {"beyond the vocabulary"}));
}

TEST(ShiftedTokens, StayWithinTheirDocument) {
  const Tensor tokens = at::arange(1, 7).view({1, 6});
  Batch batch{.tokens = tokens};
  EXPECT_TRUE(at::equal(batch.shifted(tokens, 2)[0], at::tensor({3L, 4L, 5L, 6L, -1L, -1L})));
  batch.documents.emplace(tokens == 4);
  EXPECT_TRUE(at::equal(batch.shifted(tokens, 2)[0], at::tensor({3L, -1L, -1L, 6L, -1L, -1L})));
  EXPECT_TRUE(at::equal(batch.shifted(tokens, -1, 0)[0], at::tensor({0L, 1L, 2L, 0L, 4L, 5L})));
}

}  // namespace
}  // namespace rhea::test
