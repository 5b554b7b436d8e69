// Set-ups that would train or score something else than the user meant.
#include <numeric>

#include "rhea/framework/job/step.h"
#include "rhea/framework/plan/dry_run.h"
#include "support/process.h"
#include "support/token_files.h"
#include "support/training.h"

namespace rhea::test {
namespace {

using nlohmann::json;

/// Token files as `rhea prepare` leaves them, for a tokenizer whose end token is 1.
fs::path prepared(const TempDir& dir, const std::vector<uint16_t>& ids, const std::vector<int64_t>& ends = {}) {
  const json record{{"tokenizer", "t"},
                    {"vocab_size", 67},
                    {"bos_token_id", nullptr},
                    {"eos_token_id", 1},
                    {"tokens", json::object()}};
  dir.write("data/.tokenizer.json", record.dump());
  dir.write("data/train/0.bin", llm_c_header(20240520, 1, static_cast<int32_t>(ids.size())) + bytes_of(ids));
  if (!ends.empty()) dir.write("data/train/0.bin.ends", bytes_of(ends));
  return dir.path() / "data/train";
}

Strings training_on(const fs::path& path) {
  return {"training.dataset=files", "training.dataset_path=" + path.string()};
}

void start(const Strings& overrides) { const TestRun run(tiny_config("cpu", overrides)); }

TEST(Misleading, ValidationDataThatIsTrainedOnIsRefusedUnderAnyName) {
  const TempDir dir;
  const auto text = [](char last) { return std::string(99, '0') + last; };
  dir.write("data/a.txt", text('1'));
  const auto validating_on = [&](const fs::path& path) {
    start(training_on(dir.path() / "data") +
          Strings{"validation.enable=true", "validation.dataset_path=" + path.string()});
  };
  for (const fs::path& path : {dir.write("data/b.txt", text('2')), dir.write("copy.txt", text('1'))})
    EXPECT_TRUE(throws([&] { validating_on(path); }, {path.string(), "also trained on"}));
  EXPECT_NO_THROW(validating_on(dir.write("other.txt", text('3'))));
  EXPECT_NO_THROW(validating_on(dir.path() / "data"));
}

TEST(Misleading, SpecialIdsMustBeTheDatas) {
  const TempDir dir;
  const Strings data = training_on(prepared(dir, std::vector<uint16_t>(99, 5)));
  EXPECT_TRUE(throws([&] { start(data + Strings{"training.document_separator=2"}); }, {"is 2", "with id 1"}));
  dir.write("model/vocab.json", "{}");
  const Strings model{"model.hf_assets_path=" + (dir.path() / "model").string(), "training.document_separator=1"};
  dir.write("model/config.json", R"({"eos_token_id": 3})");
  EXPECT_TRUE(throws([&] { start(data + model); }, {"with id 1", "stops at id 3"}));
  dir.write("model/config.json", R"({"eos_token_id": [3, 1]})");
  EXPECT_NO_THROW(start(data + model));
  EXPECT_TRUE(throws([&] { start(training_on(dir.write("a.txt", std::string(99, '0'))) + model); }, {"byte by byte"}));
}

TEST(Misleading, MostConversationsMustFit) {
  const TempDir dir;
  EXPECT_TRUE(throws([&] { start(training_on(prepared(dir, std::vector<uint16_t>(45, 5), {5, 25, 45}))); },
                     {"2 of the 3", "Raise seq_len", "20 tokens"}));
  EXPECT_NO_THROW(start(training_on(prepared(dir, std::vector<uint16_t>(30, 5), {5, 10, 30}))));
}

TEST(Misleading, BitsPerByteCountTheBytesOfTheText) {
  const TempDir dir;
  // Gemma lists its runs of spaces as added tokens. Llama 2 puts a space before each text.
  const json tokenizer{
      {"model", {{"vocab", {{"a", 0}, {"<eos>", 1}, {"\u2581a", 2}, {"\u2581\u2581", 3}, {"<0x0A>", 4}}}}},
      {"added_tokens",
       {{{"id", 1}, {"content", "<eos>"}, {"special", true}}, {{"id", 3}, {"content", "\u2581\u2581"}}}},
      {"normalizer", {{"type", "Sequence"}, {"normalizers", {{{"type", "Prepend"}}}}}},
      {"decoder", {{"type", "Replace"}, {"pattern", "\u2581"}}}};
  dir.write("data/.tokenizer/tokenizer.json", tokenizer.dump());
  const fs::path data = prepared(dir, {1, 2, 4, 3, 0, 2, 1, 2, 1});
  const std::string text =
      "a\n  a a"
      "a";
  TestRun run(
      tiny_config("cpu", {"validation.enable=true", "validation.freq=1", "validation.dataset_path=" + data.string()}));
  const StepMetrics::Values& scores = run.steps(1).metrics.at(0).extra;
  EXPECT_NEAR(scores.at(1).second, scores.at(0).second * 8 / std::log(2) / static_cast<double>(text.size()), 1e-9);
}

ON_EACH_DEVICE(Padding);

TEST_P(Padding, ChangesNoStatisticAndNoGradientOfExperts) {
  const TempDir dir;
  const Strings moe = training_on(prepared(dir, {3, 9, 4, 7, 7, 20, 31, 5, 8, 40, 2, 1}, {12})) +
                      Strings{"model.name=moe", "model.moe_inter_dim=16", "model.balance_loss_coeff=0.1",
                              "training.global_batch_size=2"};
  const auto expect_alike = [&](const Strings& more, const WorldPtr& world) {
    TestRun exact(tiny_config(device_name(), moe + Strings{"training.local_batch_size=1"}));
    TestRun padded(
        tiny_config(device_name(), moe + Strings{"training.local_batch_size=1", "training.seq_len=32"} + more),
        {.world = world});
    EXPECT_TRUE(all_close(padded.steps(3).gradients(), exact.steps(3).gradients(), 2e-3));
    EXPECT_EQ(padded.metrics[2].expert_load, exact.metrics[2].expert_load);
    EXPECT_NEAR(padded.metrics[2].from_model.at(0).second, exact.metrics[2].from_model.at(0).second, 1e-4);
    EXPECT_EQ(padded.metrics[2].dropped_choices, 0);
  };
  on_ranks(2, [&](const WorldPtr& world) {
    fs::current_path(shared_folder());
    expect_alike({}, nullptr);
    world->join({}, device(), *std::make_shared<Logger>());
    world->on_rank_0([&] { fs::copy(dir.path() / "data", shared_folder(), fs::copy_options::recursive); });
    const Strings shared = training_on(shared_folder() / "train");
    // Room for the 12 real tokens, and not for the padding.
    expect_alike(shared + Strings{"parallelism.expert_parallel_degree=2", "parallelism.expert_capacity_factor=0.5"},
                 world);
    expect_alike(shared + Strings{"parallelism.tensor_parallel_degree=2"}, world);
    expect_alike(shared + Strings{"parallelism.context_parallel_degree=2"}, world);
  });
}

TEST_P(Padding, ARankWhoseExpertsNobodyChoosesTrainsToo) {
  const Strings model{"model.num_experts=8",         "model.top_k=1",
                      "model.route_norm=false",      "training.seq_len=1",
                      "training.local_batch_size=1", "training.global_batch_size=2"};
  const std::string family =
      "model: {name: gpt_oss, dim: 16, n_layers: 1, n_heads: 2, head_dim: 8, ffn_dim: 16, vocab_size: 67}";
  on_ranks(2, [&](const WorldPtr& world) {
    TestRun alone(config_for(family, device_name(), model));
    TestRun run(
        config_for(family, device_name(),
                   model + Strings{"parallelism.expert_parallel_degree=2", "parallelism.expert_dispatch=exact"}),
        {.world = world});
    bool was_idle = false;
    for (int step = 0; step < 6; ++step) {
      EXPECT_NEAR(run.steps(1).metrics.back().grad_norm, alone.steps(1).metrics.back().grad_norm, 1e-3);
      const Shape& load = run.metrics.back().expert_load.at(0);
      was_idle |= std::accumulate(load.begin(), load.begin() + 4, int64_t{0}) != 1;
    }
    EXPECT_TRUE(was_idle);
  });
}

TEST(Misleading, NoMetricTakesTheNameOfOneThatTheRunLogs) {
  struct Reporter final : Callback {
    void after_step(Trainer& trainer) override { trainer.report(key, -1); }
    std::string key;
  };
  const auto report = [](const std::string& key, const Strings& overrides) {
    TestRun run(tiny_config("cpu", overrides));
    const auto reporter = std::make_shared<Reporter>();
    reporter->key = key;
    run.trainer->add(reporter);
    run.steps(1);
  };
  const Strings logging{"validation.enable=true", "validation.dataset=random", "validation.steps=1",
                        "training.z_loss=0.1", "metrics.log_norm_freq=9"};
  for (const std::string key : {"val_loss", "z_loss", "track_param_supremum/output.weight"}) {
    EXPECT_TRUE(throws([&] { report(key, logging); }, {"logs " + key}));
    EXPECT_NO_THROW(report(key, {}));
  }
  EXPECT_TRUE(throws([&] { report("expert_load", {}); }, {"logs expert_load"}));
}

ON_EACH_DEVICE(HostProgram);

TEST_P(HostProgram, KeepsItsRandomNumbersAndSeesTheGradient) {
  const auto draw = [&] { return at::rand({3}, device()).cpu(); };
  at::manual_seed(5);
  const Tensors expected{draw(), draw()};
  at::manual_seed(5);
  TestRun run(probe_config(device_name(), {"model.dropout=0.2", "metrics.log_norm_freq=1"}));
  for (const Tensor& numbers : expected) {
    run.steps(2);
    EXPECT_TRUE(at::equal(draw(), numbers));
  }
  EXPECT_TRUE(all_close(run.gradients(),
                        TestRun(probe_config(device_name(), {"model.dropout=0.2"})).steps(4).gradients(), 1e-4));
}

TEST(Combinations, EveryRuleTakesHyperballOrNamesAKeyThatWasSet) {
  for (const std::string& name : optimizer_registry().names()) {
    if (optimizer_registry().is_users(name)) continue;
    const Strings chosen{"optimizer.name=" + name, "optimizer.hyperball=true"};
    if (name == "schedule_free") {
      EXPECT_TRUE(throws([&] { start(chosen); }, {"optimizer.hyperball needs a direction"}));
      continue;
    }
    TestRun run(tiny_config("cpu", chosen));
    const std::string matrix = "layers.0.attention.wq.weight";
    const Tensor first = run.weights().at(matrix);
    const Tensor last = run.steps(3).weights().at(matrix);
    EXPECT_TRUE(is_close(last.norm(), first.norm(), 1e-5)) << name;
    EXPECT_FALSE(at::equal(last, first)) << name;
  }
}

TEST(Combinations, ATomlKeyOfAnyDepthIsRefused) {
  std::string key = "a";
  while (key.size() + 6 < kMaxConfigBytes) key += ".a";
  EXPECT_TRUE(throws([&] { parse_toml(key + " = 1", "a.toml"); }, {"32 levels"}));
}

TEST(Plans, OfFewMicroBatchesHoldForAllAndCountValidation) {
  for (const char* schedule : {"1F1B", "Interleaved1F1B", "ZBVZeroBubble"}) {
    for (const int stages : {1, 3}) {
      SCOPED_TRACE(str(schedule, " ", stages));
      const Options options(
          tiny_config("cpu", {"model.n_layers=6", "training.local_batch_size=1", "training.global_batch_size=46",
                              str("parallelism.pipeline_parallel_degree=", stages),
                              str("parallelism.pipeline_parallel_schedule=", schedule)}));
      const Plan plan = make_plan(options, 2 * stages, at::kFloat);
      dry_run(options.parallelism, 2 * stages, [&](DryRank& rank) {
        TrainStep step(options, rank.dims(), at::kMeta, at::kFloat);
        step.compute_gradients();
        if (rank.dims().pp.rank() != plan.dims.pp.rank()) return;
        EXPECT_NEAR(plan.peak_bytes / rank.peak_bytes(), 1, 0.01);
        for (size_t i = 0; i < rank.traffic().size(); ++i) {
          EXPECT_EQ(plan.traffic.at(i).launches, rank.traffic()[i].launches);
          EXPECT_DOUBLE_EQ(plan.traffic.at(i).bytes, rank.traffic()[i].bytes);
        }
      });
    }
  }
  const auto for_validation = [](int size) {
    const Strings validating{"validation.enable=true", "validation.dataset=random", "validation.steps=1",
                             str("validation.local_batch_size=", size)};
    return make_plan(Options(tiny_config("auto", validating)), 1, at::kFloat).validation_bytes;
  };
  EXPECT_GT(for_validation(64), 64 * 12 * 40 * 4);  // At least the stream.
  EXPECT_GT(for_validation(64), 8 * for_validation(4));
}

}  // namespace
}  // namespace rhea::test
