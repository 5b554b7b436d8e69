// FP8 products, and gradients and optimizer state in bf16.
#include "support/process.h"
#include "support/training.h"

namespace rhea::test {
namespace {

const Strings kSizes{"model.dim=64", "model.ffn_dim=96", "training.seq_len=16",
                     "training.mixed_precision_param=bfloat16"};
const Strings kBf16 = kSizes + Strings{"model.qkv_bias=true"};
const Strings kFloat8 = kBf16 + Strings{"training.float8=true"};

const Strings kHeadInFloat8{"training.float8_head=true", "model.vocab_size=80"};

// Every token takes all experts, since rounding would change the choice of a near tie.
const Strings kAllExperts{"model.name=moe", "model.num_experts=4", "model.top_k=4", "model.moe_inter_dim=32",
                          "model.qkv_bias=false"};

// E4M3 rounds by 2.7% in the mean, and a gradient has passed through some thirty quantized tensors. This only shows
// that a model's parts fit together; float8_reference_test.cpp holds each part to FP8's own arithmetic.
constexpr double kFloat8Noise = 0.15;

ON_EACH_DEVICE(Precision);

TEST_P(Precision, Float8GradientsFollowBf16sFromTheFirstStepOn) {
  const Strings fused{"model.dim=128", "model.ffn_dim=144", "training.seq_len=32", "model.qkv_bias=false"};
  const Strings with_biases{"model.name=gpt_oss", "model.num_experts=4", "model.top_k=4", "model.ffn_dim=32"};
  for (const Strings& model : {kBf16, kBf16 + fused, kBf16 + kAllExperts, kSizes + with_biases}) {
    SCOPED_TRACE(join(model));
    const Strings frozen = model + Strings{"optimizer.lr=0"};
    TestRun wide(tiny_config(device_name(), frozen));
    TestRun narrow(tiny_config(device_name(), frozen + Strings{"training.float8=true"}));
    for (const int steps : {1, 3}) {
      EXPECT_TRUE(all_close(narrow.steps(steps).gradients(), wide.steps(steps).gradients(), kFloat8Noise));
      EXPECT_FALSE(all_close(narrow.gradients(), wide.gradients(), 0.02)) << "the products are not in FP8";
    }
    EXPECT_EQ(narrow.trainer->is_captured(), on_gpu());
    for (const Parameter* parameter : narrow.trainer->model().parameters()) {
      const bool is_multiplied = parameter->role == Role::kMatrix || parameter->role == Role::kExpert;
      EXPECT_EQ(parameter->quantized.has_value(), is_multiplied) << parameter->name;
      EXPECT_EQ(parameter->grad.local().scalar_type(), is_multiplied ? at::kBFloat16 : at::kFloat) << parameter->name;
    }
  }
}

TEST_P(Precision, AHeadInFloat8FollowsOneInBf16TiedOrNotAndInChunks) {
  for (const Strings& model : {Strings{}, {"model.tie_embeddings=true", "training.loss_chunk_tokens=48"}}) {
    const Strings frozen = kSizes + kHeadInFloat8 + model + Strings{"training.float8=true", "optimizer.lr=0"};
    TestRun wide(tiny_config(device_name(), frozen + Strings{"training.float8=false", "training.float8_head=false"}));
    TestRun blocks(tiny_config(device_name(), frozen + Strings{"training.float8_head=false"}));
    TestRun narrow(tiny_config(device_name(), frozen));
    for (const int steps : {1, 3}) {
      EXPECT_TRUE(all_close(narrow.steps(steps).gradients(), wide.steps(steps).gradients(), kFloat8Noise));
      EXPECT_FALSE(all_close(narrow.gradients(), blocks.steps(steps).gradients(), 0.02)) << "the head is not in FP8";
    }
  }
}

TEST_P(Precision, AModelInFloat8RunsBeforeTheFirstStep) {
  const Tensor tokens = at::randint(67, {2, 16}, at::TensorOptions(device()).dtype(at::kLong));
  const auto hidden = [&](const Strings& precision) {
    const at::NoGradGuard no_grad;
    return TestRun(tiny_config(device_name(), precision)).trainer->model().forward({tokens});
  };
  EXPECT_TRUE(is_close(hidden(kFloat8), hidden(kBf16), 0.02));
}

// The rate is so high that the weights outgrow their units. test_lamb clamps them after the update.
TEST_P(Precision, TheOptimizerLeavesEachQuantizedWeightCurrentAndUnsaturated) {
  int changes = 0;
  for (const Strings& rule : {Strings{"optimizer.name=adamw"},
                              {"optimizer.name=muon"},
                              {"optimizer.name=dion2"},
                              {"optimizer.name=test_lamb", "optimizer.lr=2"},
                              {"optimizer.name=muon", "optimizer.hyperball=true"}}) {
    SCOPED_TRACE(join(rule));
    TestRun run(tiny_config(device_name(), kFloat8 + kHeadInFloat8 + kAllExperts + Strings{"optimizer.lr=0.1"} + rule));
    run.steps(1);
    std::map<std::string, float> units;
    for (int step = 0; step < 4; ++step) {
      for (const Parameter* parameter : run.steps(1).trainer->model().parameters()) {
        if (!parameter->quantized) continue;
        const auto unit = parameter->quantized->range[0].item<float>();
        changes += static_cast<int>(std::exchange(units[parameter->name], unit) != unit && step > 0);
        const Tensor in_units = parameter->compute.local().to(at::kFloat) / unit;
        EXPECT_LE(in_units.abs().max().item<float>(), 448) << parameter->name;
        EXPECT_TRUE(
            at::equal(parameter->quantized->values.to(at::kFloat), in_units.to(at::kFloat8_e4m3fn).to(at::kFloat)))
            << parameter->name;
      }
    }
  }
  EXPECT_GT(changes, 10);
}

TEST_P(Precision, Float8ScalesFollowAGradientThatShrinks) {
  const Tensor factor = at::ones({1}, device());
  const ProbeHook hook([&](const Tensor& hidden, Weight& /*spare*/) { return scale_gradient(hidden, factor); });
  const Config config =
      probe_config(device_name(), {"model.width=32", "model.hidden=32", "optimizer.lr=0", "training.float8=true",
                                   "training.mixed_precision_param=bfloat16"});
  const auto gradient = [&](TestRun& run, int steps, double scale) {
    factor.fill_(scale);
    return run.steps(steps).gradients().at("layers.0.mlp.w1.weight").to(at::kDouble) / scale;
  };
  TestRun steady(config);
  TestRun run(config);
  run.steps(1);
  EXPECT_FALSE(is_close(gradient(run, 1, 0x1p-20), gradient(steady, 2, 1), 0.5)) << "it underflows at the old scale";
  EXPECT_TRUE(is_close(gradient(run, 280, 0x1p-20), gradient(steady, 280, 1), 0.05));
  gradient(run, 1, INFINITY);
  EXPECT_EQ(run.metrics.back().skipped, 1);
  EXPECT_TRUE(is_close(gradient(run, 1, 0x1p-20), gradient(steady, 2, 1), 0.05));
}

TEST_P(Precision, Float8RecomputesAndResumesBitForBitUnderEveryOptimizer) {
  for (const std::string name : {"adamw", "lion", "muon", "normuon", "dion2", "dion3", "scion"}) {
    SCOPED_TRACE(name);
    const TempDir dir;
    const Strings exact =
        kFloat8 + Strings{"debug.deterministic=true", "optimizer.name=" + name, "training.global_batch_size=8"};
    const Strings saving = exact + Strings{"checkpoint.enable=true", "checkpoint.folder=" + dir.path().string()};
    TestRun(tiny_config(device_name(), saving + Strings{"activation_checkpoint.mode=full"})).steps(3).trainer->finish();
    TestRun resumed(tiny_config(device_name(), saving + Strings{"activation_checkpoint.mode=selective",
                                                                "activation_checkpoint.selective_ac_option=op"}));
    EXPECT_TRUE(
        all_close(resumed.steps(3).weights(), TestRun(tiny_config(device_name(), exact)).steps(6).weights(), 0));
  }
}

TEST_P(Precision, Float8ExpertsAndHeadRecomputeAndResumeBitForBitAndTheHeadMayJoinLater) {
  const TempDir dir;
  const Strings exact = kFloat8 + kHeadInFloat8 + kAllExperts + Strings{"debug.deterministic=true", "model.top_k=2"};
  const Strings saving = exact + Strings{"checkpoint.enable=true", "checkpoint.folder=" + dir.path().string()};
  TestRun(tiny_config(device_name(), saving + Strings{"activation_checkpoint.mode=full"})).steps(3).trainer->finish();
  EXPECT_TRUE(all_close(TestRun(tiny_config(device_name(), saving)).steps(3).weights(),
                        TestRun(tiny_config(device_name(), exact)).steps(6).weights(), 0));

  TestRun(tiny_config(device_name(), saving + Strings{"training.float8_head=false"})).steps(1).trainer->finish();
  const auto next_loss = [&](const Strings& more) {
    return TestRun(tiny_config(device_name(), saving + more)).steps(1).metrics[0].loss;
  };
  EXPECT_NEAR(next_loss({}) / next_loss({"training.float8=false", "training.float8_head=false"}), 1, 1e-2);
}

ON_EACH_DEVICE(PrecisionMesh);

// Each token has one expert, so EP rounds no partial sums, and only the order of the weight gradients' sums differs.
TEST_P(PrecisionMesh, Float8ExpertsAndHeadUnderShardingAndEpWithAnExcess) {
  on_ranks(4, [&](const WorldPtr& world) {
    const Strings frozen = kFloat8 + kHeadInFloat8 + kAllExperts +
                           Strings{"optimizer.lr=0",
                                   "model.top_k=1",
                                   "model.route_norm=false",
                                   "model.load_balance_coeff=0",
                                   "training.local_batch_size=1",
                                   "training.global_batch_size=4"};
    TestRun alone(tiny_config(device_name(), frozen));
    alone.steps(3);
    const Strings ep{"parallelism.expert_parallel_degree=2"};
    for (const Strings& mesh : {Strings{}, ep + Strings{"parallelism.expert_kept_load=1"},
                                ep + Strings{"parallelism.expert_dispatch=exact"}}) {
      SCOPED_TRACE(join(mesh));
      TestRun run(tiny_config(device_name(), frozen + mesh), {.world = world});
      EXPECT_TRUE(all_close(run.steps(3).gradients(), alone.gradients(), 1e-3));
    }
  });
}

// No side divides by three, so every stack has padding between its matrices. A tied head is also read as an embedding.
TEST_P(PrecisionMesh, ShardsWithPaddingAndTheHeadTravelAsFloat8AndChangeNoBit) {
  on_ranks(3, [&](const WorldPtr& world) {
    for (const bool is_tied : {false, true}) {
      const Strings model = kFloat8 + kHeadInFloat8 +
                            Strings{"model.ffn_dim=80", "debug.deterministic=true",
                                    str("model.tie_embeddings=", is_tied ? "true" : "false")};
      TestRun narrow(tiny_config(device_name(), model), {.world = world});
      TestRun wide(tiny_config(device_name(), model + Strings{"parallelism.fsdp_float8_all_gather=false"}),
                   {.world = world});
      EXPECT_TRUE(all_close(narrow.steps(4).weights(), wide.steps(4).weights(), 0));
    }
  });
}

// With one expert for a token, EP rounds no partial sums. A half has the 1,024 rows for an expert that halving needs.
TEST_P(PrecisionMesh, Float8ExpertsTakeTheTokensInHalves) {
  on_ranks(2, [&](const WorldPtr& world) {
    const Strings frozen = kFloat8 + kAllExperts +
                           Strings{"optimizer.lr=0",
                                   "model.n_layers=1",
                                   "model.num_experts=2",
                                   "model.top_k=1",
                                   "model.num_shared_experts=0",
                                   "model.route_norm=false",
                                   "model.load_balance_coeff=0",
                                   "training.seq_len=128",
                                   "training.local_batch_size=16",
                                   "training.global_batch_size=32"};
    TestRun run(tiny_config(device_name(), frozen + Strings{"parallelism.expert_parallel_degree=2"}), {.world = world});
    EXPECT_TRUE(
        all_close(run.steps(3).gradients(), TestRun(tiny_config(device_name(), frozen)).steps(3).gradients(), 1e-3));
  });
}

TEST_P(PrecisionMesh, Float8UnderShardingAndTp) {
  on_ranks(4, [&](const WorldPtr& world) {
    const Strings frozen = kFloat8 + Strings{"optimizer.lr=0"};
    TestRun alone(tiny_config(device_name(), frozen + Strings{"training.local_batch_size=1",
                                                              "training.global_batch_size=8", "training.seq_len=32"}));
    alone.steps(3);
    // Sharding changes only the order of fp32 sums. TP rounds partial sums to bf16, and a value that this moves across
    // one of FP8's steps then changes by an eighth.
    for (const auto& [degrees, tolerance] : {std::pair{Degrees{1, 4, 1}, 1e-5}, {{1, 2, 2}, 6e-2}}) {
      TestRun run(
          tiny_config(device_name(), frozen + degrees.overrides(8, 8 / degrees.shard) + Strings{"training.seq_len=32"}),
          {.world = world});
      EXPECT_TRUE(all_close(run.steps(3).gradients(), alone.gradients(), tolerance));
      EXPECT_EQ(run.trainer->is_captured(), on_gpu());
      Tensors rows;
      for (const auto& scale : run.trainer->model().context().recipe->state()) rows.push_back(scale.second);
      const Tensor table = at::stack(rows);
      const Tensor tables = run.trainer->dims().world.all_gather(table.unsqueeze(0));
      EXPECT_TRUE(at::equal(tables, table.expand_as(tables)));
    }
  });
}

// The shorter model has the longer one's scales at other places in its table.
TEST(PrecisionOptions, ScalesAreKeptUnderTheirNames) {
  const auto names = [](int layers) {
    const TestRun run(tiny_config("cpu", kFloat8 + kHeadInFloat8 + Strings{str("model.n_layers=", layers)}));
    Strings all;
    for (const auto& scale : run.trainer->model().context().recipe->state()) all.push_back(scale.first);
    return all;
  };
  EXPECT_TRUE(std::ranges::includes(names(2), names(1)));
  EXPECT_TRUE(mentions(join(names(1)), {"float8/layers.0.attention.wo.weight/gradient", "float8/output/input"}));
}

TEST(PrecisionOptions, ANarrowMatrixStaysInBf16) {
  const Strings gated{"job.plugins=" + (build_dir() / "nanochat.so").string(), "training.seq_len=16",
                      "training.mixed_precision_param=bfloat16"};
  const auto gradients = [&](const std::string& float8) {
    return TestRun(config_for("model: {name: nanochat}", "cpu", gated + Strings{float8})).steps(1).gradients();
  };
  const Named narrow = gradients("training.float8=true");
  const Named wide = gradients("training.float8=false");
  EXPECT_FALSE(all_close(narrow, wide, 0));
  EXPECT_TRUE(all_close(narrow, wide, kFloat8Noise));
}

TEST(PrecisionOptions, ExpertsThatDoNotSuitFloat8StayInBf16AndSaySo) {
  TestRun run(
      tiny_config("cpu", kFloat8 + kAllExperts + Strings{"model.moe_inter_dim=24", "model.num_shared_experts=0"}));
  EXPECT_TRUE(mentions(run.steps(1).log->text, {"routed experts stay out of FP8", "multiples of 16"}));
}

TEST(PrecisionOptions, WhatFloat8CannotTakeIsNamed) {
  const auto start = [](const auto&... changes) {
    const TestRun run(tiny_config("cpu", kFloat8 + Strings{changes...}));
  };
  EXPECT_TRUE(throws([&] { start("model.ffn_dim=50", "lora.rank=2"); }, {"training.float8", "w1.weight is [50, 64]"}));
  EXPECT_TRUE(
      throws([&] { start("training.float8_head=true"); }, {"training.float8_head", "output.weight is [67, 64]"}));
  EXPECT_TRUE(throws([&] { start("training.seq_len=7"); }, {"training.float8", "4 x 7"}));
  EXPECT_TRUE(throws([&] { start("training.mixed_precision_param=float16"); }, {"training.float8", "bfloat16"}));
  EXPECT_TRUE(
      throws([] { require_float8({.name = "NVIDIA A100"}, at::kBFloat16); }, {"training.float8", "NVIDIA A100"}));
}

TEST_P(Precision, AGradientStaysInBf16OnlyIfNothingIsAddedToIt) {
  for (const Strings& model :
       {Strings{"optimizer.name=adamw"}, {"optimizer.name=muon", "model.name=moe", "model.moe_inter_dim=24"}}) {
    const auto matrix_dtype = [](const TestRun& run) {
      return run.gradients().at("layers.0.attention.wq.weight").scalar_type();
    };
    TestRun narrow(tiny_config(device_name(), kBf16 + model));
    TestRun wide(tiny_config(device_name(), kBf16 + model + Strings{"training.gradient_dtype=float32"}));
    EXPECT_TRUE(all_close(narrow.steps(1).gradients(), wide.steps(1).gradients(), 0x1p-7));
    EXPECT_TRUE(all_close(narrow.optimizer_state(), wide.optimizer_state(), 0x1p-6));
    EXPECT_EQ(matrix_dtype(narrow), at::kBFloat16);
    EXPECT_EQ(matrix_dtype(wide), at::kFloat);
    EXPECT_EQ(
        matrix_dtype(
            TestRun(tiny_config(device_name(), kBf16 + model + Strings{"training.global_batch_size=8"})).steps(1)),
        at::kFloat);
  }
}

TEST_P(Precision, StochasticRoundingHasNoBias) {
  const Tensor values = at::cat({at::randn({4099}), at::tensor({0.0F, 1.5F, INFINITY, NAN})}).to(device());
  const Tensor rounded = at::empty_like(values, at::kBFloat16);
  const Tensor sum = at::zeros_like(values, at::kDouble);
  constexpr int kSteps = 1024;
  for (int step = 1; step <= kSteps; ++step) {
    kernels::CompactTensor{rounded}.store(values, at::full({}, step, values.options()));
    sum.add_(rounded);
  }
  EXPECT_TRUE(is_close(sum.slice(0, 0, -2) / kSteps, values.slice(0, 0, -2), 0x1p-12));  // To nearest: about 2^-9.
  EXPECT_TRUE(at::allclose(rounded.slice(0, -4).to(at::kFloat), values.slice(0, -4), 0, 0, /*equal_nan=*/true));
}

TEST_P(Precision, Bf16StateKeepsChangesThatRoundingToNearestWouldLose) {
  // With beta2 = 0.999, a step changes the mean square by less than half of bf16's spacing.
  for (const Strings& rule : {Strings{"optimizer.beta2=0.999"}, {"optimizer.name=normuon", "optimizer.mu=0.999"}}) {
    const Strings frozen = rule + Strings{"optimizer.lr=0", "model.n_layers=1", "model.ffn_dim=128"};
    TestRun wide(tiny_config(device_name(), frozen));
    TestRun narrow(tiny_config(device_name(), frozen + Strings{"optimizer.state_dtype=bfloat16"}));
    for (TestRun* run : {&wide, &narrow}) {
      run->steps(1);
      for (const StateTensor& state : run->trainer->optimizer().state()) state.value.local().fill_(1);
      run->steps(100);
    }
    const std::string name = str("layers.0.feed_forward.w1.weight/", rule.size() == 1 ? "state1" : "momentum");
    const Tensor state = narrow.optimizer_state().at(name);
    EXPECT_EQ(state.scalar_type(), at::kBFloat16);
    EXPECT_TRUE(is_close(state, wide.optimizer_state().at(name), 0.05));  // It has decayed by 10%.
  }
}

}  // namespace
}  // namespace rhea::test
