// How a model is cut into stages, what that costs, and what a user is told.
#if RHEA_WITH_CUDA
#include <c10/cuda/CUDACachingAllocator.h>
#endif

#include <csignal>

#include "support/process.h"
#include "support/training.h"

namespace rhea::test {
namespace {

/// `settings` are keys of the pipeline, without their prefix.
Strings pipeline_flags(Strings settings) {
  for (std::string& setting : settings) setting.insert(0, "--parallelism.pipeline_parallel_");
  return settings;
}

Plan plan_of(int ranks, const Strings& arguments) {
  return make_plan(Options(Config::from_arguments(arguments)), ranks, at::kBFloat16);
}

std::vector<Plan::Pipeline::Rank> ranks_of(const Plan& plan) { return plan.pipeline.value_or(Plan::Pipeline()).ranks; }

TEST(PipelinePlan, LayersAreDealtOutAsInTorchtitan) {
  const auto layers = [](int ranks, int count, const Strings& settings) {
    Strings all;
    for (const auto& rank : ranks_of(plan_of(ranks, pipeline_flags(settings + Strings{str("degree=", ranks)}) +
                                                        Strings{str("--model.n_layers=", count)})))
      all.push_back(rank.layers);
    return join(all, " | ");
  };
  EXPECT_EQ(layers(2, 6, {}), "0-2 | 3-5");
  EXPECT_EQ(layers(3, 7, {}), "0-1 | 2-4 | 5-6");
  EXPECT_EQ(layers(4, 4, {}), "0 | 1-2 | 3 | none");
  EXPECT_EQ(layers(2, 7, {"first_stage_less_layers=0", "last_stage_less_layers=3"}), "0-4 | 5-6");
  EXPECT_EQ(layers(2, 6, {"schedule=ZBVZeroBubble"}), "0, 5 | 1-2, 3-4");
  EXPECT_EQ(layers(2, 10, {"schedule=interleaved1f1b", "layers_per_stage=2"}), "0, 3-4, 7-8 | 1-2, 5-6, 9");
}

TEST(PipelinePlan, WhatDoesNotFitIsRefusedWithTheNumbers) {
  const std::vector<std::pair<Strings, Strings>> cases{
      {{"degree=3"}, {"world size 4", "pipeline_parallel_degree 3", "multiple of 3"}},
      {{"degree=4", "schedule=ZBVZeroBubble"}, {"8 stages", "only 6 layers"}},
      {{"degree=4", "microbatch_size=4"}, {"at least 4 micro-batches", "there are 2"}},
      {{"degree=2", "microbatch_size=3"}, {"microbatch_size 3 must divide training.local_batch_size 8"}},
      {{"degree=2", "layers_per_stage=2"}, {"into 4 stages", "1F1B on 2 ranks needs 2"}},
      {{"degree=2", "layers_per_stage=3", "schedule=Interleaved1F1B"}, {"into 3 stages", "a larger multiple of 2"}},
      {{"degree=4", "last_stage_less_layers=9"}, {"last_stage_less_layers is 9", "share of only 4"}},
      {{"degree=2", "schedule=Hanayo"}, {"pipeline_parallel_schedule", "ZBVZeroBubble"}}};
  for (const auto& refusal : cases)
    EXPECT_TRUE(throws([&] { plan_of(4, pipeline_flags(refusal.first)); }, refusal.second));
  EXPECT_TRUE(throws([] { plan_of(2, pipeline_flags({"degree=2"}) + Strings{"--model.name=probe"}); },
                     {"the model probe cannot run in a pipeline", "SequentialModel"}));

  const TempDir folder;
  Process job(Strings{"NGPU=3", launch_script()} + train_command(folder, "cpu", 1) + pipeline_flags({"degree=3"}));
  EXPECT_EQ(job.wait(), 2);
  EXPECT_TRUE(mentions(job.output(), {"3 stages", "only 2 layers"}));
}

TEST(PipelinePlan, WeightsAreGatheredAndGradientsReducedOnceAStep) {
  for (const std::string schedule : {"1F1B", "Interleaved1F1B", "ZBVZeroBubble"}) {
    const Plan plan =
        plan_of(8, pipeline_flags({"degree=2", "schedule=" + schedule}) +
                       Strings{"--parallelism.data_parallel_replicate_degree=2", "--training.global_batch_size=64"});
    ASSERT_EQ(plan.batch.micro_batches, 16);
    std::map<std::string, double> bytes;
    for (const Plan::Traffic& entry : plan.traffic) bytes[entry.collective + " " + entry.mesh] = entry.bytes;
    // With two members, a rank sends as much as its own shard.
    EXPECT_EQ(bytes["all-gather dp_shard"], plan.compute_copy_bytes) << schedule;
    EXPECT_EQ(bytes["reduce-scatter dp_shard"], plan.gradient_bytes) << schedule;
    EXPECT_EQ(bytes["all-reduce dp_replicate"], plan.gradient_bytes) << schedule;
  }
}

TEST(PipelinePlan, MemoryFollowsTheStagesAndNotTheMicroBatches) {
  const auto plan_for = [](int micro_batches) {
    return ranks_of(plan_of(4, pipeline_flags({"degree=4"}) +
                                   Strings{"--model.flavor=1b", str("--training.local_batch_size=", micro_batches)}));
  };
  const auto few = plan_for(8);
  const auto many = plan_for(32);
  double state = 0;
  for (int rank = 0; rank < 4; ++rank) {
    EXPECT_NEAR(many.at(rank).peak_bytes / few.at(rank).peak_bytes, 1, 1e-3) << rank;
    state += few[rank].persistent_bytes;
  }
  EXPECT_EQ(state, plan_of(1, {"--model.flavor=1b", "--training.gradient_dtype=float32"}).persistent_bytes());
}

TEST(PipelinePlan, RecomputationSavesMemoryUnderEverySchedule) {
  for (const std::string schedule : {"1F1B", "Interleaved1F1B", "ZBVZeroBubble"}) {
    const auto activations = [&](const std::string& mode) {
      const Strings job{"--model.flavor=8b", "--training.seq_len=8192", "--activation_checkpoint.mode=" + mode};
      double most = 0;
      for (const auto& rank : ranks_of(plan_of(4, job + pipeline_flags({"degree=4", "schedule=" + schedule}))))
        most = std::max(most, rank.peak_bytes - rank.persistent_bytes);
      return most;
    };
    EXPECT_LT(activations("full"), 0.3 * activations("none")) << schedule;
  }
}

TEST(PipelinePlan, TheShippedConfigFitsItsGpusAndIsDrawn) {
  Process plan({rhea_program(), "plan", "--job.config_file", source_dir() / "train_configs/llama_70b_pipeline.yaml",
                "--world_size=64", "--draw_schedule"});
  ASSERT_EQ(plan.wait(), 0) << plan.output();
  const std::string text = plan.output();
  EXPECT_TRUE(mentions(text, {"pp 8 x dp_replicate 1 x dp_shard 2 x tp 4", "layers", "idle", "send on pp", "0F0"}));
  EXPECT_LT(std::stod(text.substr(text.find("\n  peak") + 7)), 72) << text;
}

TEST(PipelineMemoryGpu, OneFOneBDoesNotGrowWithTheMicroBatchesAndThePlanPredictsIt) {
  REQUIRE_GPU();
#if RHEA_WITH_CUDA
  on_ranks(4, [](const WorldPtr& world) {
    std::vector<StepMetrics> measured;
    for (const int micro_batches : {8, 32}) {
      const Config config =
          config_for("model: {flavor: 160m}", "cuda",
                     {"parallelism.pipeline_parallel_degree=4", "training.seq_len=8192",
                      "training.mixed_precision_param=bfloat16", str("training.local_batch_size=", micro_batches)});
      TestRun run(config, {.world = world});
      c10::cuda::CUDACachingAllocator::resetPeakStats(run.trainer->model().context().device.index());
      measured.push_back(run.steps(3).metrics.back());
      ASSERT_TRUE(run.trainer->is_captured());
      const double planned =
          ranks_of(make_plan(Options(config), 4, at::kBFloat16)).at(world->launch().rank).peak_bytes / (1 << 30);
      EXPECT_NEAR(planned / measured.back().peak_gib, 1, 0.1) << planned << " GiB";
    }
    EXPECT_NEAR(measured[1].peak_gib / measured[0].peak_gib, 1, 0.01);
    EXPECT_NEAR(measured[1].reserved_gib / measured[0].reserved_gib, 1, 0.03) << "the graph's pool has grown";
  });
#endif
}

ON_EACH_DEVICE(PipelineLaunch);

TEST_P(PipelineLaunch, ADeadOrStalledStageEndsTheJob) {
  for (const int signal : {SIGKILL, SIGSTOP}) {
    const TempDir folder;
    const int port = free_port();
    const Strings command = train_command(folder, device_name(), 1'000'000) + pipeline_flags({"degree=2"}) +
                            Strings{"--comm.train_timeout_seconds=3"};
    Process first(as_rank(0, port) + command);
    const Process second(as_rank(1, port) + command);
    ASSERT_TRUE(first.wait_for_output(" 5/1000000")) << first.output();
    second.signal(signal);
    EXPECT_EQ(first.wait(), 1) << first.output();
    EXPECT_TRUE(mentions(first.output(), {"rhea: rank 0: ", "died or stalled"}));
  }
}

}  // namespace
}  // namespace rhea::test
