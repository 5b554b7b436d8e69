// Each rank trains the same config alone and as part of the mesh, and compares. On a GPU the ranks use NCCL and graphs.
#include "rhea/framework/job/step.h"
#include "support/parity.h"
#include "support/process.h"

namespace rhea::test {
namespace {

void check_bf16(const WorldPtr& world, const std::string& device, const Strings& mesh) {
  const Strings bf16{"training.mixed_precision_param=bfloat16"};
  TestRun alone(tiny_config(device, bf16 + Strings{"training.local_batch_size=24"}));
  TestRun run(tiny_config(device, bf16 + mesh), {.world = world});
  EXPECT_TRUE(all_close(run.steps(1).gradients(), alone.steps(1).gradients(), 3e-2));
  EXPECT_NEAR(run.steps(2).metrics.back().loss, alone.steps(2).metrics.back().loss, 1e-2);
}

void check_mesh(const std::string& device, const Degrees& degrees) {
  on_ranks(degrees.ranks(), [&](const WorldPtr& world) {
    const Strings features{"model.tie_embeddings=true", "model.qk_norm=true", "model.qkv_bias=true"};
    check_parity(world, device, tiny_config, {}, degrees.overrides(24, 1));
    check_parity(world, device, tiny_config, features, degrees.overrides(24, 2));
    check_bf16(world, device, degrees.overrides(24, 1));
  });
}

ON_EACH_DEVICE(MeshParity);

TEST_P(MeshParity, Shard2) { check_mesh(device_name(), {1, 2, 1}); }
TEST_P(MeshParity, Shard3) { check_mesh(device_name(), {1, 3, 1}); }
TEST_P(MeshParity, Shard4) { check_mesh(device_name(), {1, 4, 1}); }
TEST_P(MeshParity, Replicate2) { check_mesh(device_name(), {2, 1, 1}); }
TEST_P(MeshParity, Replicate2Shard2) { check_mesh(device_name(), {2, 2, 1}); }
TEST_P(MeshParity, Tp2) { check_mesh(device_name(), {1, 1, 2}); }
TEST_P(MeshParity, Shard2Tp2) { check_mesh(device_name(), {1, 2, 2}); }

TEST_P(MeshParity, Tp4) {
  on_ranks(4, [&](const WorldPtr& world) {
    const Strings heads{"model.n_heads=8", "model.n_kv_heads=4", "model.head_dim=8"};
    const Strings biases{"model.qkv_bias=true", "model.attention_output_bias=true",  "model.mlp_bias=true",
                         "model.qk_norm=true",  "model.rope_scaling.rope_type=yarn", "model.rope_scaling.factor=4"};
    const Degrees degrees{1, 1, 4};
    check_parity(world, device_name(), tiny_config, heads + Strings{"optimizer.name=muon"}, degrees.overrides(24, 1));
    check_parity(world, device_name(), tiny_config, heads + biases,
                 degrees.overrides(24, 2) + Strings{"activation_checkpoint.mode=selective"});
  });
}

TEST_P(MeshParity, EveryMemoryOptionAndAPluginModel) {
  on_ranks(4, [&](const WorldPtr& world) {
    const Strings mesh = Degrees{1, 2, 2}.overrides(24, 2);
    check_parity(world, device_name(), tiny_config, {},
                 mesh + Strings{"activation_checkpoint.mode=full", "compile.passes=[]"});
    check_parity(world, device_name(), tiny_config, {},
                 mesh + Strings{"activation_checkpoint.mode=selective", "activation_checkpoint.selective_ac_option=op",
                                "parallelism.fsdp_reshard_after_forward=always"});
    check_parity(world, device_name(), probe_config, {}, mesh);
    check_parity(world, device_name(), probe_config, {},
                 Degrees{2, 1, 2}.overrides(24, 1) + Strings{"activation_checkpoint.mode=selective"});
    check_parity(world, device_name(), probe_config, {},
                 Degrees{1, 4, 1}.overrides(24, 1) + Strings{"parallelism.fsdp_reshard_after_forward=never"});
  });
}

TEST_P(MeshParity, EmptyShards) {
  // 18 rows leave two of 8 ranks with nothing; on a GPU, 5 rows leave one of 4.
  const Degrees degrees{1, on_gpu() ? 4 : 8, 1};
  on_ranks(degrees.ranks(), [&](const WorldPtr& world) {
    check_parity(world, device_name(), probe_config, {on_gpu() ? "model.width=5" : "model.width=18"},
                 degrees.overrides(24, 1));
  });
}

TEST_P(MeshParity, AnOddVocabularyUnderTp) {
  on_ranks(2, [&](const WorldPtr& world) {
    const Strings model{"model.vocab_size=50257", "model.n_layers=1"};
    TestRun alone(tiny_config(device_name(), model));
    TestRun run(tiny_config(device_name(), model + Strings{"parallelism.tensor_parallel_degree=2"}), {.world = world});
    EXPECT_NEAR(run.steps(1).metrics[0].loss, alone.steps(1).metrics[0].loss, 1e-5);
    EXPECT_TRUE(all_close(run.gradients(), alone.gradients(), 1e-4));
    EXPECT_EQ(run.weights().at("output.weight").size(0), 50'257);
  });
}

TEST_P(MeshParity, AnInfInOneRanksShardMakesAllSkip) {
  on_ranks(4, [&](const WorldPtr& world) {
    const Strings settings =
        Degrees{2, 2, 1}.overrides(8, 1) + Strings{"grad_scaler.enable=true", "optimizer.name=dion3"};
    const TestRun connected(tiny_config(device_name(), settings), {.world = world});
    const at::Device local = connected.trainer->model().context().device;
    const c10::DeviceGuard guard(local);
    TrainStep step(connected.trainer->options(), connected.trainer->dims(), local, at::kFloat);
    step.set_inputs(at::randint(67, step.batch_plan().shape(), at::kLong), {{.lr_factor = 1, .decay_factor = 1}});
    const Tensor loss = step.compute_gradients();
    if (world->launch().rank == 3) step.model().parameters()[2]->grad.local()[0][0] = INFINITY;
    step.update(loss);

    const Named start = connected.weights();
    for (const Parameter* parameter : step.model().parameters())
      EXPECT_TRUE(is_close(parameter->master.gather(), start.at(parameter->name), 0));
    for (const StateTensor& state : step.optimizer().state())
      EXPECT_FALSE(state.value.local().any().item<bool>()) << state.name;
    EXPECT_EQ(step.scaler().scale().item<float>(), 32768);
    EXPECT_EQ(step.scaler().skipped().item<int>(), 1);
  });
}

}  // namespace
}  // namespace rhea::test
