#include "support/formulas.h"
#include "support/process.h"

namespace rhea::test {
namespace {

/// Four full sequences of 12, and a fifth with 3 targets.
std::string text() {
  std::string bytes;
  for (int i = 0; i < 52; ++i) bytes += static_cast<char>(32 + i * i % 31);
  return bytes;
}

Strings validating(const fs::path& file) {
  return {"validation.enable=true", "validation.freq=2", "validation.dataset_path=" + file.string()};
}

double validation_loss(const TestRun& run) {
  const auto& extra = run.metrics.back().extra;
  return std::map(extra.begin(), extra.end()).at("val_loss");
}

double reference_loss(const TestRun& run, int64_t targets) {
  const Tensor tokens = at::zeros({60}, at::kLong);
  const Tensor labels = at::full({60}, kIgnoredLabel);
  for (int64_t i = 0; i < targets; ++i) {
    tokens[i] = text()[i];
    labels[i] = text()[i + 1];
  }
  Named weights = run.weights();
  for (auto& entry : weights) entry.second = entry.second.to(at::kDouble);
  const auto options = Schema::read_known<llama::Options>(parse_yaml(run.trainer->options().resolved, "").at("model"));
  return formula::llama_loss(weights, options, tokens.view({5, 12}), labels.view({5, 12})).item<double>();
}

ON_EACH_DEVICE(ValidationMesh);

TEST_P(ValidationMesh, CountsEveryTargetOnceOnAnyMesh) {
  on_ranks(2, [&](const WorldPtr& world) {
    const fs::path file = shared_folder() / "validation.txt";
    const TempDir own;
    fs::rename(own.write("text", text()), file);
    for (const Degrees& degrees : {Degrees{1, 2, 1}, {2, 1, 1}, {1, 1, 2}}) {
      for (const auto& [steps, targets] : {std::pair{-1, 51}, {1, 48}}) {
        const Strings amount{str("validation.steps=", steps), "validation.local_batch_size=3"};
        TestRun run(tiny_config(device_name(), validating(file) + amount + degrees.overrides(4, 1)), {.world = world});
        at::manual_seed(0);  // The same weights on both ranks.
        formula::enlarge_weights(run);
        run.steps(2);
        EXPECT_NEAR(validation_loss(run), reference_loss(run, targets), 1e-5);
      }
    }
  });
}

ON_EACH_DEVICE(Validation);

TEST_P(Validation, LeavesTrainingAndTheRoutersAlone) {
  const TempDir dir;
  const Strings moe{"model.name=moe", "model.moe_inter_dim=24", "debug.deterministic=true", "training.steps=5"};
  TestRun plain(tiny_config(device_name(), moe));
  TestRun run(
      tiny_config(device_name(), moe + validating(dir.write("a.txt", text())) + Strings{"validation.seq_len=20"}));
  EXPECT_TRUE(all_close(run.steps(5).weights(), plain.steps(5).weights(), 0));
  EXPECT_TRUE(all_close(run.trainer->model().buffers(), plain.trainer->model().buffers(), 0));
  EXPECT_EQ(run.metrics.back().expert_load, plain.metrics.back().expert_load);
  Shape validated;
  for (const auto& line : read_metrics(run.folder.path())) {
    if (line.contains("val_loss")) validated.push_back(line["step"]);
  }
  EXPECT_EQ(validated, (Shape{2, 4, 5}));
  EXPECT_TRUE(mentions(run.log->text, {"step 4/5  val_loss "}));
}

TEST(ValidationOptions, MissingDataIsFoundBeforeTheFirstStep) {
  EXPECT_TRUE(throws([] { TestRun(tiny_config("cpu", {"validation.enable=true"})); }, {"validation.dataset_path"}));
  EXPECT_TRUE(throws([] { TestRun(tiny_config("cpu", validating("/missing"))); }, {"/missing"}));
}

}  // namespace
}  // namespace rhea::test
