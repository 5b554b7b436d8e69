// Each rank trains the same config alone and as part of a pipeline, and compares. On a GPU the ranks use NCCL and
// graphs.
#include "support/process.h"
#include "support/training.h"

namespace rhea::test {
namespace {

using MakeConfig = Config (*)(const std::string&, const Strings&);

const Strings kSchedules{"1F1B", "Interleaved1F1B", "ZBVZeroBubble"};
const Strings kMoe{"model.name=moe", "model.num_experts=4", "model.moe_inter_dim=24", "model.balance_loss_coeff=0.3"};

Strings pipeline(int degree, const std::string& schedule, int microbatch_size = 1) {
  return {str("parallelism.pipeline_parallel_degree=", degree), "parallelism.pipeline_parallel_schedule=" + schedule,
          str("parallelism.pipeline_parallel_microbatch_size=", microbatch_size)};
}

/// Micro-batches hold very different numbers of valid tokens, some of them none.
std::shared_ptr<DataSource> uneven_data() {
  return masked_source(67, [](int64_t sample) { return sample % 10 == 3 ? 0 : 12 - sample * 7 % 9; });
}

/// What a run did in three steps. The second is captured, and the third replayed.
struct Outcome {
  Outcome(const Config& config, const WorldPtr& world) {
    TestRun run(config, {.data = uneven_data(), .world = world});
    start = run.weights();
    first_gradients = run.steps(1).gradients();
    last_gradients = run.steps(2).gradients();
    update = difference(run.weights(), start);
    metrics = run.metrics;
    is_captured = run.trainer->is_captured();
  }

  Named start, first_gradients, last_gradients, update;
  std::vector<StepMetrics> metrics;
  bool is_captured;
};

void expect_same_metrics(const StepMetrics& actual, const StepMetrics& expected) {
  EXPECT_NEAR(actual.loss / expected.loss, 1, 1e-5);
  EXPECT_NEAR(actual.grad_norm / expected.grad_norm, 1, 1e-4);
  EXPECT_EQ(actual.expert_load, expected.expert_load);
  ASSERT_EQ(actual.extra.size(), expected.extra.size());
  for (size_t i = 0; i < actual.extra.size(); ++i)
    EXPECT_NEAR(actual.extra[i].second / expected.extra[i].second, 1, 1e-3) << expected.extra[i].first;
}

/// Ten sequences in a step, which no pipeline here but that of two ranks divides.
void check_parity(const WorldPtr& world, const std::string& device, MakeConfig make, const Strings& model,
                  const std::vector<Strings>& meshes) {
  const Strings batch{"training.global_batch_size=10", "training.local_batch_size=5"};
  const Outcome alone(make(device, batch + model), nullptr);
  for (const Strings& mesh : meshes) {
    SCOPED_TRACE(join(model + mesh));
    const Outcome run(make(device, batch + model + mesh), world);
    EXPECT_TRUE(all_close(run.start, alone.start, 0));
    EXPECT_TRUE(all_close(run.first_gradients, alone.first_gradients, 1e-4));
    EXPECT_TRUE(all_close(run.last_gradients, alone.last_gradients, 1e-4));
    EXPECT_TRUE(all_close(run.update, alone.update, 1e-4));
    for (int step = 0; step < 3; ++step) expect_same_metrics(run.metrics[step], alone.metrics[step]);
    EXPECT_EQ(run.is_captured, device == "cuda");
  }
}

std::vector<Strings> each_schedule(int degree, const Strings& more = {}) {
  std::vector<Strings> meshes;
  for (const std::string& schedule : kSchedules) meshes.push_back(pipeline(degree, schedule) + more);
  return meshes;
}

/// Every schedule, under AdamW and under Muon with a tied embedding. The layers never divide evenly.
void check_mesh(const std::string& device, int degree, int other_ranks, const Strings& model, const Strings& mesh) {
  on_ranks(degree * other_ranks, [&](const WorldPtr& world) {
    const Strings layers{str("model.n_layers=", 2 * degree + 1)};
    // With eps at 1e-8, a gradient that cancels to about that size would turn its rounding error into an update.
    for (const Strings& optimizer :
         {Strings{"optimizer.name=adamw", "optimizer.eps=1e-7"}, {"optimizer.name=muon", "model.tie_embeddings=true"}})
      check_parity(world, device, tiny_config, layers + model + optimizer, each_schedule(degree, mesh));
  });
}

ON_EACH_DEVICE(PipelineMesh);

TEST_P(PipelineMesh, Pipeline2) { check_mesh(device_name(), 2, 1, {}, {}); }
TEST_P(PipelineMesh, Pipeline3) { check_mesh(device_name(), 3, 1, {}, {}); }
TEST_P(PipelineMesh, Pipeline4) { check_mesh(device_name(), 4, 1, {}, {}); }
TEST_P(PipelineMesh, Pipeline2Shard2) { check_mesh(device_name(), 2, 2, {}, {}); }
TEST_P(PipelineMesh, Pipeline2Tp2) { check_mesh(device_name(), 2, 2, {}, {"parallelism.tensor_parallel_degree=2"}); }
TEST_P(PipelineMesh, Pipeline2Ep2) { check_mesh(device_name(), 2, 2, kMoe, {"parallelism.expert_parallel_degree=2"}); }

TEST_P(PipelineMesh, HsdpRecomputationAndResharding) {
  on_ranks(on_gpu() ? 4 : 8, [&](const WorldPtr& world) {
    const Strings model{"model.n_layers=4", "model.tie_embeddings=true", "training.global_batch_size=20"};
    const Strings replicas{"parallelism.data_parallel_replicate_degree=2"};
    const Strings by_op{"activation_checkpoint.mode=selective", "activation_checkpoint.selective_ac_option=op"};
    const Strings always{"parallelism.fsdp_reshard_after_forward=always"};
    check_parity(world, device_name(), tiny_config, model,
                 {pipeline(2, "1F1B") + replicas + Strings{"activation_checkpoint.mode=selective"},
                  pipeline(2, "ZBVZeroBubble") + replicas + Strings{"activation_checkpoint.mode=full"},
                  pipeline(2, "ZBVZeroBubble") + always + by_op,
                  pipeline(2, "Interleaved1F1B") + always + Strings{"compile.passes=[]"}});
  });
}

TEST_P(PipelineMesh, SideTensorsAndWeightsThatAllStagesShare) {
  on_ranks(4, [&](const WorldPtr& world) {
    const Strings full{"activation_checkpoint.mode=full"};
    check_parity(world, device_name(), relay_config, {"model.n_layers=8", "model.tied=true"},
                 {pipeline(4, "1F1B") + full, pipeline(4, "ZBVZeroBubble"),
                  pipeline(2, "Interleaved1F1B") + full +
                      Strings{"parallelism.pipeline_parallel_layers_per_stage=2",
                              "parallelism.pipeline_parallel_first_stage_less_layers=2",
                              "parallelism.pipeline_parallel_last_stage_less_layers=2"},
                  pipeline(2, "ZBVZeroBubble", 5) + full + Strings{"parallelism.tensor_parallel_degree=2"}});
  });
}

// A micro-batch has 2,048 choices for a rank's one expert, so it travels in halves. As every token takes all experts,
// the balance loss is constant, and its gradient would be rounding alone.
TEST_P(PipelineMesh, ExpertsInHalvesPutOffTheirWeightGradients) {
  on_ranks(4, [&](const WorldPtr& world) {
    const Strings model = kMoe + Strings{"model.n_layers=4",
                                         "model.num_experts=2",
                                         "model.top_k=2",
                                         "model.balance_loss_coeff=0",
                                         "model.num_shared_experts=0",
                                         "training.seq_len=256",
                                         "training.global_batch_size=16",
                                         "training.local_batch_size=8"};
    check_parity(world, device_name(), tiny_config, model,
                 {pipeline(2, "ZBVZeroBubble", 4) + Strings{"parallelism.expert_parallel_degree=2"}});
  });
}

TEST_P(PipelineMesh, EveryOptimizerWithNormTrackingValidationAndDocuments) {
  on_ranks(2, [&](const WorldPtr& world) {
    // A validation pass of 7 sequences leaves a micro-batch of 2.
    const Strings watched{"model.n_layers=4",
                          "metrics.log_norm_freq=3",
                          "metrics.norm_parameters=[wq, output]",
                          "validation.enable=true",
                          "validation.dataset=random",
                          "validation.freq=2",
                          "validation.steps=1",
                          "validation.local_batch_size=7",
                          "validation.seq_len=9",
                          "training.document_separator=5"};
    int turn = 0;
    for (const std::string name : {"lion", "normuon", "dion2", "dion3", "scion"}) {
      check_parity(world, device_name(), tiny_config, watched + Strings{"optimizer.name=" + name},
                   {pipeline(2, kSchedules[turn++ % 3], 5)});
    }
  });
}

TEST_P(PipelineMesh, Bf16AndFloat8RoundAsAccumulationDoes) {
  on_ranks(2, [&](const WorldPtr& world) {
    for (const std::string float8 : {"false", "true"}) {
      const Strings model{"model.n_layers=4",
                          "model.dim=32",
                          "model.ffn_dim=48",
                          "training.seq_len=16",
                          "training.float8=" + float8,
                          "training.mixed_precision_param=bfloat16",
                          "debug.deterministic=true",
                          "training.global_batch_size=4",
                          "training.local_batch_size=1",
                          "training.max_norm=0"};
      const Outcome alone(tiny_config(device_name(), model), nullptr);
      for (const Strings& mesh : each_schedule(2))
        EXPECT_TRUE(all_close(Outcome(tiny_config(device_name(), model + mesh), world).update, alone.update, 0))
            << join(mesh);
    }
  });
}

TEST_P(PipelineMesh, CheckpointsMoveBetweenDegrees) {
  on_ranks(4, [&](const WorldPtr& world) {
    for (const auto& [make, model] :
         {std::pair{&tiny_config, kMoe + Strings{"optimizer.name=normuon", "model.tie_embeddings=true"}},
          {&relay_config, Strings{}}}) {
      const Strings base =
          model + Strings{"model.n_layers=4", "training.global_batch_size=8", "training.local_batch_size=1"};
      const fs::path folder = shared_folder() / str(model.size());
      TestRun alone(make(device_name(), base));
      for (const Strings& mesh :
           {pipeline(4, "1F1B"), pipeline(2, "ZBVZeroBubble"), Strings{}, pipeline(2, "Interleaved1F1B")}) {
        SCOPED_TRACE(join(base + mesh));
        TestRun run(make(device_name(),
                         base + mesh + Strings{"checkpoint.enable=true", "checkpoint.folder=" + folder.string()}),
                    {.world = world});
        if (alone.trainer->steps_taken() == 1) {  // Each block's buffers have come from the rank that ran it.
          EXPECT_TRUE(all_close(run.trainer->model().buffers(), alone.trainer->model().buffers(), 1e-6));
        }
        EXPECT_TRUE(all_close(run.steps(1).weights(), alone.steps(1).weights(), 1e-5));
        EXPECT_TRUE(all_close(run.optimizer_state(), alone.optimizer_state(), 1e-4));
        run.trainer->finish();
      }
    }
  });
}

TEST(PipelineFaults, ATensorOrWeightThatBypassesTheStagesIsNamed) {
  const std::map<std::string, Strings> cases{
      {"member_value", {"layers.1 reads a tensor from the block layers.0", "pipeline"}},
      {"member_constant", {"layers.0 reads a tensor from before_blocks()"}},
      {"member_kept", {"layers.0 keeps a tensor"}},
      {"table", {"layers.0 changes a tensor"}},
      {"others_buffer", {"layers.3 reads the buffer layers.0.calls"}},
      {"embedding_again", {"tok_embeddings.weight", "lives on rank 0", "parts()"}}};
  for (const auto& [via, words] : cases) {
    const Config config = relay_config("cpu", pipeline(2, "1F1B") + Strings{"model.via=" + via});
    EXPECT_TRUE(throws([&] { make_plan(Options(config), 2, at::kFloat); }, words)) << via;
  }
  const Options statistics(relay_config("cpu", pipeline(2, "1F1B") + Strings{"model.via=own_buffer"}));
  EXPECT_EQ(make_plan(statistics, 2, at::kFloat).obstacle, "");
}

}  // namespace
}  // namespace rhea::test
