#include "rhea/framework/plan/fit_to_memory.h"
#include "rhea/framework/plan/ways_to_fit.h"
#include "rhea/framework/runtime/host_memory.h"
#include "support/process.h"
#include "support/training.h"

namespace rhea::test {
namespace {

constexpr double kGib = 0x1p30;
const Strings k8b{"model.flavor=8b", "training.seq_len=4096", "training.local_batch_size=4"};

Plan planned(const Strings& overrides, int ranks = 1) {
  return make_plan(Options(Config::from_arguments(overrides)), ranks, at::kBFloat16);
}

TEST(Fitting, APlanCountsEachSettingsBytesOnTheDeviceAndOnTheHost) {
  const Strings job{"model.flavor=1b", "model.vocab_size=16", "training.global_batch_size=16"};
  const Strings compact{"optimizer.master_bits=24", "optimizer.state_dtype=int8", "training.gradient_dtype=bfloat16"};
  const Strings offload{"training.enable_cpu_offload=true"};
  constexpr double kScales = 2 * 2.0 / 128;
  const std::vector<std::tuple<Strings, double, double>> cases{
      {{}, 16, 0},
      {{"optimizer.ema.horizon=4"}, 20, 0},
      {{"optimizer.master_bits=16"}, 14, 0},
      {compact, 7 + kScales, 0},
      {offload, 6, 10},
      {offload + Strings{"optimizer.name=muon", "optimizer.ema.horizon=4"}, 6, 10},
      {offload + compact, 4 + kScales, 3},
      {compact + Strings{"checkpoint.enable=true", "checkpoint.async_mode=async"}, 7 + kScales, 5 + kScales}};
  for (const auto& [settings, on_device, on_host] : cases) {
    const Plan plan = planned(job + settings);
    EXPECT_NEAR(plan.persistent_bytes() / static_cast<double>(plan.parameters), on_device, 0.005) << join(settings);
    EXPECT_NEAR(plan.host_bytes() / static_cast<double>(plan.parameters), on_host, 0.005) << join(settings);
  }
}

TEST(Fitting, OffloadedInputsLeaveTheDeviceButForTwo) {
  const Strings job = k8b + Strings{"activation_checkpoint.mode=full"};
  const Plan kept = planned(job), offloaded = planned(job + Strings{"activation_checkpoint.offload_inputs=true"});
  constexpr double kInput = 4 * 4096 * 4096 * 2;
  EXPECT_EQ(offloaded.offloaded_bytes, 32 * kInput);
  EXPECT_NEAR((kept.peak_bytes - offloaded.peak_bytes) / kInput, 30, 0.2);  // The first step keeps a sample of each.
}

TEST(Fitting, TheSettingsThatItNamesDoFitAndKeepTheBatch) {
  const std::vector<std::tuple<Strings, int, double, size_t>> jobs{
      {k8b, 1, 67, 2},
      {k8b, 1, 35, 1},
      {k8b + Strings{"optimizer.name=schedule_free"}, 1, 35, 1},
      {k8b + Strings{"optimizer.name=muon", "optimizer.companion.state_dtype=float32"}, 1, 67, 2},
      {k8b + Strings{"lora.rank=16"}, 1, 22, 1},
      {k8b + Strings{"model.n_layers=8", "parallelism.pipeline_parallel_degree=2",
                     "parallelism.pipeline_parallel_microbatch_size=2"},
       4, 20, 2}};
  for (const auto& [job, ranks, gib, count] : jobs) {
    const Plan plan = planned(job, ranks);
    const std::vector<WayToFit> ways = ways_to_fit(Options(Config::from_arguments(job)), plan, gib * kGib);
    ASSERT_EQ(ways.size(), count) << join(job) << ", " << gib;
    for (const WayToFit& way : ways) {
      const Plan changed = planned(job + way.overrides, ranks);
      EXPECT_LE(changed.tensor_bytes(), gib * kGib) << join(way.overrides);
      EXPECT_EQ(changed.tensor_bytes(), way.peak_bytes);
      EXPECT_EQ(changed.samples_per_step(), plan.samples_per_step());
      const std::string text = join(way.overrides);
      EXPECT_EQ(way.changes_numerics, mentions(text, {"_dtype"}) || mentions(text, {"master_bits"})) << text;
    }
  }
}

TEST(Fitting, TheOutOfMemoryMessageNamesThemOrSaysThatThereAreNone) {
  const Options options(Config::from_arguments(k8b));
  const Plan plan = make_plan(options, 1, at::kBFloat16, /*with_passes=*/false);
  EXPECT_TRUE(mentions(memory_advice(options, plan, {.name = "H100", .memory_bytes = 79 * kGib}),
                       {"out of memory on H100", "--optimizer.master_bits=24", "--training.enable_cpu_offload=true",
                        "--activation_checkpoint.mode="}));
  EXPECT_TRUE(
      mentions(memory_advice(options, plan, {.name = "L4", .memory_bytes = 22 * kGib}), {"more ranks", "lora.rank"}));
}

TEST(Fitting, AModelThatCannotBePlannedGetsAListToTry) {
  Plan plan = planned(k8b);
  plan.obstacle = "a layer reads a value";
  EXPECT_TRUE(mentions(memory_advice(Options(Config::from_arguments(k8b)), plan, {.name = "L4", .memory_bytes = kGib}),
                       {"cannot be planned", "training.local_batch_size", "activation_checkpoint.mode=full"}));
}

TEST(HostMemory, TheLeastOfTheMachineAndItsControlGroupsIsAvailable) {
  const TempDir root;
  const auto write = [&](const fs::path& name, const std::string& text) {
    fs::create_directories((root.path() / name).parent_path());
    root.write(name, text);
  };
  write("proc/meminfo", "MemTotal:  900 kB\nMemFree:  100 kB\nMemAvailable:  500 kB\n");
  EXPECT_EQ(available_host_bytes(root.path()), 512'000);
  write("proc/self/cgroup", "0::/job/step\n");
  write("sys/fs/cgroup/job/step/memory.max", "max\n");
  write("sys/fs/cgroup/job/memory.max", "400000\n");
  write("sys/fs/cgroup/job/memory.stat", "file 300000\nanon 1000\n");
  EXPECT_EQ(available_host_bytes(root.path()), 399'000);
  write("proc/self/cgroup", "5:cpu,cpuacct:/\n4:memory:/slurm/job\n");
  write("sys/fs/cgroup/memory/memory.limit_in_bytes", "9223372036854771712\n");
  write("sys/fs/cgroup/memory/slurm/job/memory.limit_in_bytes", "300000\n");
  write("sys/fs/cgroup/memory/slurm/job/memory.stat", "rss 10\ntotal_rss 2000\n");
  EXPECT_EQ(available_host_bytes(root.path()), 298'000);
}

TEST(HostMemory, RanksOfOneHostAreRefusedIfTheyNeedTooMuchTogether) {
  on_ranks(2, [](const WorldPtr& world) {
    const TestRun run(tiny_config("cpu", {"training.enable_cpu_offload=true"}), {.world = world});
    Plan plan;
    plan.offloaded_bytes = 0.7 * available_host_bytes();
    const auto check = [&] { require_host_memory(plan, run.trainer->dims(), *world); };
    EXPECT_TRUE(throws(check, {"too little host memory", "are available", "2 ranks need", "state_dtype=int8"}));
    plan.async_save_bytes = plan.offloaded_bytes /= 2;
    EXPECT_TRUE(throws(check, {"checkpoint.async_mode=disabled"}));
    plan.async_save_bytes = 0;
    EXPECT_NO_THROW(check());
  });
}

}  // namespace
}  // namespace rhea::test
