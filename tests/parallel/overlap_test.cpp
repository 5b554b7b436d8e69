// What hides or saves collectives must not change the result.
#include "rhea/framework/distributed/modelled_links.h"
#include "rhea/framework/nn/linear.h"
#include "support/parity.h"
#include "support/process.h"

namespace rhea::test {
namespace {

ON_EACH_DEVICE(Overlap);

TEST_P(Overlap, ChunksOfAnySizeAndWhatFsdpKeeps) {
  on_ranks(4, [&](const WorldPtr& world) {
    const Strings mesh = Degrees{1, 2, 2}.overrides(24, 3);
    check_parity(world, device_name(), tiny_config, {"model.mlp_bias=true"},
                 mesh + Strings{"parallelism.tensor_parallel_chunks=5", "parallelism.fsdp_keep_between_passes=weights",
                                "activation_checkpoint.mode=full"});
    check_parity(
        world, device_name(), tiny_config, {"model.tie_embeddings=true"},
        mesh + Strings{"parallelism.tensor_parallel_chunks=1", "parallelism.fsdp_keep_between_passes=nothing"});
    check_parity(world, device_name(), tiny_config, {},
                 Degrees{2, 2, 1}.overrides(24, 3) + Strings{"training.memory_limit_gib=64"});
  });
}

TEST_P(Overlap, AnEmbeddingThatStaysSharded) {
  on_ranks(4, [&](const WorldPtr& world) {
    for (const Degrees& degrees : {Degrees{1, 2, 2}, Degrees{2, 2, 1}}) {
      const Strings mesh = degrees.overrides(24, 2);
      check_parity(world, device_name(), tiny_config, {"model.vocab_size=301"}, mesh,
                   masked_source(301, [](int64_t sample) { return 1 + sample % 12; }));
      const Options options(tiny_config("cpu", mesh + Strings{"model.vocab_size=301"}));
      Context context = options.training_context({options.parallelism, 4, 0}, at::kMeta, at::kFloat);
      EXPECT_TRUE(options.model.build(context)->weights()[0]->stays_sharded());
    }
  });
}

TEST_P(Overlap, GradientsMayTravelInBf16) {
  on_ranks(4, [&](const WorldPtr& world) {
    for (const std::string dtype : {"float32", "bfloat16"}) {
      const Strings job = Degrees{2, 2, 1}.overrides(24, 2) + Strings{"training.mixed_precision_param=" + dtype};
      const Named wide = TestRun(tiny_config(device_name(), job), {.world = world}).steps(1).gradients();
      TestRun run(tiny_config(device_name(), job + Strings{"training.mixed_precision_reduce=bfloat16"}),
                  {.world = world});
      const Named narrow = run.steps(1).gradients();
      EXPECT_TRUE(all_close(narrow, wide, 0x1p-7));
      for (const auto& [name, gradient] : narrow)
        EXPECT_TRUE(at::equal(gradient, gradient.to(at::kBFloat16).to(gradient.dtype()))) << name;
      EXPECT_EQ(run.steps(3).metrics.back().skipped, 0);
    }
  });
}

TEST_P(Overlap, GatheringInFloat8ChangesNoBit) {
  on_ranks(2, [&](const WorldPtr& world) {
    const Strings job{"model.dim=64",
                      "model.ffn_dim=128",
                      "model.head_dim=16",
                      "training.seq_len=16",
                      "training.float8=true",
                      "training.mixed_precision_param=bfloat16",
                      "debug.deterministic=true",
                      "training.global_batch_size=16"};
    const auto train = [&](const Strings& more) {
      TestRun run(tiny_config(device_name(), job + more), {.world = world});
      run.steps(3).trainer->evaluate(at::zeros({1, 16}, at::device(device()).dtype(at::kLong)),
                                     at::zeros({1, 16}, at::device(device()).dtype(at::kLong)));
      return run.steps(2).weights();
    };
    const Named wide = train({"parallelism.fsdp_float8_all_gather=false"});
    EXPECT_TRUE(all_close(train({}), wide, 0));
  });
}

TEST_P(Overlap, ADelayExposesAMissingWait) {
  on_ranks(2, [&](const WorldPtr& world) {
    world->join({}, device(), *std::make_shared<Logger>());
    Mesh mesh("pair", 2, 1, world->launch().rank);
    mesh.attach(delayed(world->communicator(mesh, device()), device(), 0.1));
    int early = 0;
    for (int i = 0; i < 8; ++i) {
      const Tensor sum = at::ones({1}, device());
      Pending pending = mesh.start_all_reduce({sum});
      const Tensor too_soon = sum.clone();
      pending.wait();
      EXPECT_EQ(sum.item<float>(), 2);
      early += too_soon.item<float>() != 2 ? 1 : 0;
    }
    EXPECT_GT(early, 0);
  });
}

Plan::Traffic traffic_of(const Strings& overrides, int ranks, const std::string& mesh, const std::string& collective) {
  for (const Plan::Traffic& entry : make_plan(Options(tiny_config("cpu", overrides)), ranks, at::kBFloat16).traffic) {
    if (entry.mesh == mesh && entry.collective == collective) return entry;
  }
  return {};
}

TEST(OverlapPlan, WhatIsKeptTravelsOnceAndBf16HalvesIt) {
  const auto bytes = [](int passes, const std::string& option, const std::string& collective) {
    return traffic_of(Degrees{1, 2, 1}.overrides(24, passes) + Strings{option}, 2, "dp_shard", collective).bytes;
  };
  const std::string keep = "parallelism.fsdp_keep_between_passes=";
  const double gathered_once = bytes(1, "parallelism.fsdp_reshard_after_forward=never", "all-gather");
  const double reduced_once = bytes(1, keep + "nothing", "reduce-scatter");
  EXPECT_GT(bytes(3, keep + "nothing", "all-gather"), 3 * gathered_once);
  EXPECT_EQ(bytes(3, keep + "weights", "all-gather"), gathered_once);
  EXPECT_EQ(bytes(3, keep + "weights", "reduce-scatter"), 3 * reduced_once);
  EXPECT_EQ(bytes(3, keep + "weights_and_gradients", "reduce-scatter"), reduced_once);
  EXPECT_EQ(bytes(1, "training.mixed_precision_reduce=bfloat16", "reduce-scatter"), reduced_once / 2);
}

TEST(OverlapPlan, RecomputationLeavesOutABlocksLastCollective) {
  const Strings tp{"parallelism.tensor_parallel_degree=2", "parallelism.tensor_parallel_chunks=1", "model.n_layers=3"};
  const auto launches = [&](const std::string& mode) {
    return traffic_of(tp + Strings{"activation_checkpoint.mode=" + mode}, 2, "tp", "reduce-scatter").launches;
  };
  EXPECT_EQ(launches("full") - launches("none"), 3);  // Attention's, and not the MLP's.
}

TEST(OverlapPlan, EachPurposeHasItsOwnCommunicator) {
  const ParallelDims dims({.context = 4}, 4, 0);
  EXPECT_EQ(std::set({dims.dp_shard.communicator_name(), dims.dp_shard_gradients.communicator_name(),
                      dims.cp.communicator_name(), dims.world.communicator_name()})
                .size(),
            3);
}

}  // namespace
}  // namespace rhea::test
