#include "rhea/framework/job/step.h"
#include "rhea/framework/plan/fit_to_memory.h"
#include "support/process.h"
#include "support/training.h"

namespace rhea::test {
namespace {

Plan plan_of(int ranks, const Strings& overrides) {
  return make_plan(Options(Config::from_arguments(overrides)), ranks, at::kBFloat16);
}

TEST(ParallelDims, MeshesPartitionTheWorld) {
  const ParallelDims dims({.replicate = 2, .tensor = 2, .expert = 4}, 16, 13);
  EXPECT_EQ(std::tuple(dims.dp_replicate.rank(), dims.dp_shard.rank(), dims.tp.rank()), std::tuple(1, 2, 1));
  EXPECT_EQ(std::tuple(dims.batch.rank(), dims.model.rank(), dims.efsdp.rank(), dims.ep.rank()),
            std::tuple(6, 5, 1, 1));
  EXPECT_EQ(dims.dp_shard.size(), 4);
  EXPECT_EQ(dims.dp_shard.world_rank_of(0), 9);
}

TEST(ParallelDims, AMeshThatDoesNotFitIsRefusedWithTheNumbers) {
  EXPECT_TRUE(throws([] { plan_of(4, {"parallelism.data_parallel_shard_degree=3"}); }, {"world size 4", "makes 3"}));
  EXPECT_TRUE(throws([] { plan_of(2, {"parallelism.tensor_parallel_degree=4"}); }, {"world size 2", "multiple of 4"}));
  EXPECT_TRUE(throws([] { plan_of(4, {"parallelism.expert_parallel_degree=3"}); }, {"degree 3", "= 4"}));
  EXPECT_TRUE(throws([] { plan_of(4, {"parallelism.tensor_parallel_degree=4", "model.n_kv_heads=2"}); },
                     {"degree 4", "2 key/value heads"}));
  EXPECT_TRUE(throws(
      [] { plan_of(2, {"parallelism.tensor_parallel_degree=2", "training.seq_len=5", "training.local_batch_size=1"}); },
      {"seq_len 5"}));
  EXPECT_TRUE(throws([] { plan_of(4, {"training.global_batch_size=8"}); }, {"4 data-parallel ranks = 32"}));
}

TEST(ShardedTensor, ShardsAreCeilDivRunsThatMayBeEmpty) {
  const Layout layout({18, 5}, {{0, Mesh("dp_shard", 8, 1, 7)}});
  Shape rows;
  for (int rank = 0; rank < 8; ++rank) rows.push_back(layout.box_of(rank).sizes[0]);
  EXPECT_EQ(rows, (Shape{3, 3, 3, 3, 3, 3, 0, 0}));
  EXPECT_EQ(layout.padded_shape(), (Shape{3, 5}));
  EXPECT_TRUE(throws<Error>([&] { ShardedTensor(at::ones({4, 5}), layout); }, {"[4, 5]", "[18, 5]"}));
}

TEST(Plan, ShardingDividesTheStateAndMovesEachByteAsOftenAsItShould) {
  const Plan one = plan_of(1, {"model.flavor=1b", "training.gradient_dtype=float32"});
  const Plan four =
      plan_of(4, {"model.flavor=1b", "parallelism.fsdp_reshard_after_forward=never", "training.local_batch_size=16"});
  const auto parameters = static_cast<double>(one.parameters);
  const double bytes = 16 + 2.0 * 33 * 2048 / parameters;  // Only the 33 norms' gains have a bf16 copy.
  EXPECT_NEAR(one.persistent_bytes() / parameters, bytes, 1e-6);
  EXPECT_NEAR(four.persistent_bytes() / parameters, bytes / 4, 1e-6);
  EXPECT_TRUE(one.traffic.empty());
  std::map<std::string, Plan::Traffic> traffic;
  for (const auto& entry : four.traffic) traffic[entry.collective] = entry;
  EXPECT_EQ(traffic["all-gather"].bytes, parameters * 2 * 0.75);
  EXPECT_EQ(traffic["reduce-scatter"].bytes, parameters * 4 * 0.75);
  EXPECT_EQ(traffic["all-gather"].launches, 16 + 2);
}

TEST(Plan, Float8MatricesAreGatheredInOneByte) {
  const auto gathered = [](const Strings& more) {
    const Plan plan = plan_of(
        4, Strings{"model.flavor=1b", "parallelism.fsdp_reshard_after_forward=never", "training.float8=true"} + more);
    return std::ranges::find(plan.traffic, "all-gather", &Plan::Traffic::collective)->bytes;
  };
  constexpr double kInMatrices = 16.0 * 2048 * (2 * 2048 + 2 * 512 + 3 * 8192);
  EXPECT_EQ(gathered({"parallelism.fsdp_float8_all_gather=false"}) - gathered({}), 0.75 * kInMatrices);
}

TEST(Plan, MemoryFollowsTheOptions) {
  const auto peak = [](int ranks, const Strings& more) {
    return plan_of(ranks, Strings{"model.flavor=8b", "training.local_batch_size=1"} + more).peak_bytes;
  };
  const double plain = peak(8, {});
  const double by_op =
      peak(8, {"activation_checkpoint.mode=selective", "activation_checkpoint.selective_ac_option=op"});
  constexpr double kNormed = 2.0 * 31 * 2048 * 4096 * 2;  // Two in each block but the one at work, in bf16.
  EXPECT_LT(by_op, plain - kNormed);
  EXPECT_LT(peak(8, {"activation_checkpoint.mode=full"}), by_op - 2e9);
  EXPECT_GT(peak(8, {"parallelism.fsdp_reshard_after_forward=never"}), plain + 12e9);
  EXPECT_NEAR(peak(1, {"training.global_batch_size=8"}) / peak(1, {"training.gradient_dtype=float32"}), 1, 1e-4)
      << "accumulation must not cost memory";
  EXPECT_LT(peak(512, {"activation_checkpoint.mode=full"}), 8e9) << "no rank may hold the model's 16 GB";
}

TEST(Plan, TheShippedConfigsFitTheirGpus) {
  for (const auto& [name, ranks] :
       {std::pair{"llama_8b.yaml", 8}, {"llama_8b_128k.yaml", 8}, {"llama_70b.yaml", 256}, {"moe_30b.yaml", 16}}) {
    Options options(Config::from_file(source_dir() / "train_configs" / name));
    fit_to_memory(options, ranks, at::kBFloat16, 80e9);
    const Plan plan = make_plan(options, ranks, at::kBFloat16);
    EXPECT_EQ(plan.obstacle, "") << name;
    EXPECT_LT(plan.peak_bytes, 70e9) << name;
  }
  Process plan(
      {rhea_program(), "plan", "--job.config_file", source_dir() / "train_configs/llama_70b.yaml", "--world_size=512"});
  EXPECT_EQ(plan.wait(), 0);
  EXPECT_TRUE(mentions(plan.output(), {"dp_shard 64 x tp 8", "optimizer state", "reduce-scatter on tp"}));
}

/// Writes down the order of launches and waits.
struct Journal final : Communicator {
  Pending note(const std::string& what) {
    const int number = ++counts[what];
    text += str(what, number, " ");
    return Pending([this, what, number] { text += str("wait-", what, number, " "); });
  }
  Pending all_gather(Tensors /*wholes*/, Tensors /*pieces*/) override { return note("gather"); }
  Pending reduce_scatter(Tensors /*pieces*/, Tensors /*wholes*/) override { return note("reduce"); }
  Pending all_reduce(Tensors /*tensors*/) override { return {}; }
  Pending all_to_all(Tensor /*received*/, Tensor /*sent*/, Shape /*in*/, Shape /*out*/) override { return {}; }

  std::map<std::string, int> counts;
  std::string text;
};

TEST(Bucketing, TheNextGatherIsQueuedBeforeABlockComputesAndReductionsTrailByOne) {
  auto journal = std::make_shared<Journal>();
  ParallelDims dims({}, 2, 0);
  dims.connect([&](const Mesh& /*mesh*/) { return journal; });
  TrainStep(Options(tiny_config("cpu", {"model.n_layers=3"})), dims, at::kMeta, at::kFloat).compute_gradients();
  // Gathers: the embedding, blocks 0 to 2, the head, and blocks 1 and 0 again. A block computes after its wait.
  EXPECT_EQ(journal->text,
            "gather1 gather2 wait-gather1 gather3 wait-gather2 gather4 wait-gather3 gather5 wait-gather4 wait-gather5 "
            "reduce1 "
            "gather6 wait-reduce1 reduce2 gather7 wait-gather6 wait-reduce2 reduce3 wait-gather7 wait-reduce3 reduce4 "
            "wait-reduce4 reduce5 wait-reduce5 ");
}

}  // namespace
}  // namespace rhea::test
