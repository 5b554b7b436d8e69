#include "attention/cases.h"
#include "rhea/kernels/attention/backend.h"
#include "support/parity.h"
#include "support/process.h"

namespace rhea::test {
namespace {

// One token in 67 is the separator, so about half of the sequences have several documents.
const Strings kLong{"training.seq_len=48"};
const Strings kPacked =
    kLong + Strings{"training.document_separator=5", "model.sliding_window=17", "model.full_attention_layers=[1]"};
const Strings kExperts{"model.name=moe", "model.num_experts=4", "model.top_k=2", "model.moe_inter_dim=24",
                       "model.balance_loss_coeff=0.3"};

Config composed_config(const std::string& device, const Strings& overrides) {
  return config_for("model: {name: composed}", device, kLong + Strings{"training.document_separator=5"} + overrides);
}

Strings with_context(int degree, const Degrees& others, int passes = 1) {
  return others.overrides(24, passes) + Strings{str("parallelism.context_parallel_degree=", degree)};
}

/// Some ranks' chunks have no valid token.
std::shared_ptr<DataSource> masked_tails() {
  return masked_source(67, [](int64_t sample) { return sample % 5 == 0 ? 48 : sample * 11 % 48; });
}

/// A mesh's overrides, and what both runs add to kPacked.
struct Variant {
  Strings mesh, model;
};

void check_variants(int ranks, const std::string& device, const std::vector<Variant>& variants) {
  on_ranks(ranks, [&](const WorldPtr& world) {
    for (const auto& [mesh, model] : variants)
      check_parity(world, device, tiny_config, kPacked + model, mesh, masked_tails());
  });
}

std::vector<Variant> with_each_dimension(int degree) {
  const Strings stages{"parallelism.pipeline_parallel_degree=2", "parallelism.pipeline_parallel_microbatch_size=6"};
  return {{with_context(degree, {1, 2, 1})},
          {with_context(degree, {2, 1, 1}, 2)},
          {with_context(degree, {1, 1, 2}), {"model.qk_norm=true", "optimizer.name=muon"}},
          {with_context(degree, {1, 1, 2}) + Strings{"parallelism.expert_parallel_degree=4"}, kExperts},
          {with_context(degree, {1, 1, 1}) + stages, {"model.tie_embeddings=true"}}};
}

ON_EACH_DEVICE(ContextParallel);

TEST_P(ContextParallel, AttentionMatchesExplicitScores) {
  on_ranks(3, [&](const WorldPtr& world) {
    const TestRun run(tiny_config(device_name(), {"parallelism.context_parallel_degree=3"}), {.world = world});
    const Context& context = run.trainer->model().context();
    std::mt19937 chance(4);  // NOLINT(bugprone-random-generator-seed): all ranks draw the same cases.
    const auto check = [&](at::ScalarType dtype, int count) {
      for (int i = 0; i < count; ++i)
        check_case(context.device, AttentionCase::draw(chance, dtype, 6), context.dims.cp);
    };
    check(at::kFloat, 16);
    if (!on_gpu()) return;
    for (const auto* backend : {&kernels::kHopperAttention, &kernels::kCudnnAttention, &kernels::kFlashAttention,
                                &kernels::kPackedAttention}) {
      const kernels::PreferredAttention preferred(*backend);
      check(at::kBFloat16, 10);
      check_case(context.device, {.dtype = at::kBFloat16, .length = 600, .window = 150}, context.dims.cp);
      check_case(context.device, {.dtype = at::kBFloat16, .length = 600, .document_length = 90}, context.dims.cp);
    }
  });
}

TEST_P(ContextParallel, TwoRanks) {
  const Strings alone = with_context(2, {1, 1, 1});
  check_variants(
      2, device_name(),
      {{alone, {"training.document_separator=null", "model.sliding_window=null"}},
       {alone + Strings{"activation_checkpoint.mode=full"}},
       {alone + Strings{"activation_checkpoint.mode=selective", "activation_checkpoint.selective_ac_option=op"}},
       {alone + Strings{"parallelism.expert_parallel_degree=2"}, kExperts}});
}

TEST_P(ContextParallel, FourRanksOnOneKeyHead) {
  check_variants(4, device_name(), {{with_context(4, {1, 1, 1}), {"model.n_kv_heads=1"}}});
}

TEST_P(ContextParallel, TwoRanksWithEachOtherDimension) { check_variants(4, device_name(), with_each_dimension(2)); }
TEST_P(ContextParallel, FourRanksWithEachOtherDimension) { check_variants(8, device_name(), with_each_dimension(4)); }

TEST_P(ContextParallel, ValidationAndSixteenBits) {
  on_ranks(2, [&](const WorldPtr& world) {
    const Strings settings = kPacked + Strings{"training.mixed_precision_param=bfloat16",
                                               "validation.enable=true",
                                               "validation.dataset=random",
                                               "validation.steps=2",
                                               "validation.freq=3",
                                               "validation.seq_len=64"};
    TestRun alone(tiny_config(device_name(), settings));
    TestRun run(tiny_config(device_name(), settings + Strings{"parallelism.context_parallel_degree=2"}),
                {.world = world});
    EXPECT_TRUE(all_close(run.steps(1).gradients(), alone.steps(1).gradients(), 3e-2));
    ASSERT_EQ(run.steps(2).metrics.back().extra.size(), 1);
    EXPECT_NEAR(run.metrics.back().extra[0].second, alone.steps(2).metrics.back().extra.at(0).second, 2e-3);
    EXPECT_EQ(run.trainer->is_captured(), on_gpu());
  });
}

TEST_P(ContextParallel, APluginComposesItsOwnAttentionUnderTp) {
  on_ranks(4, [&](const WorldPtr& world) {
    TestRun own(composed_config(device_name(), {}));
    TestRun stock(composed_config(device_name(), {"model.stock=true"}));
    EXPECT_TRUE(all_close(stock.steps(1).gradients(), own.steps(1).gradients(), 1e-5));
    for (const char* choice : {"model.stock=false", "model.stock=true"})
      check_parity(world, device_name(), composed_config, {choice}, with_context(2, {1, 1, 2}), masked_tails());
  });
}

TEST(ContextParallelOptions, WhatDoesNotFitIsNamed) {
  const auto refused = [](const Config& config, int ranks, const Strings& words) {
    return throws(
        [&] { make_plan(Options(Config(config).set("parallelism.context_parallel_degree", "4")), ranks, at::kFloat); },
        words);
  };
  EXPECT_TRUE(refused(tiny_config("cpu"), 4, {"context_parallel_degree 4", "training.seq_len 12", "multiple of 8"}));
  EXPECT_TRUE(refused(tiny_config("cpu", kLong), 6, {"world size 6", "context_parallel_degree 4"}));
  EXPECT_TRUE(refused(tiny_config("cpu", kLong + Strings{"validation.enable=true", "validation.dataset=random",
                                                         "validation.steps=1", "validation.seq_len=20"}),
                      4, {"validation.seq_len 20", "multiple of 8"}));
  EXPECT_TRUE(refused(composed_config("cpu", {"model.whole_sequences=true"}), 4,
                      {"context_parallel_degree 4", "Batch::length()"}));
  EXPECT_TRUE(refused(composed_config("cpu", {"model.ignores_batch=true"}), 4,
                      {"context_parallel_degree 4", "no block has looked", "AttentionSpec::of(batch)"}));
}

}  // namespace
}  // namespace rhea::test
