// rhea rehearse, automatic recomputation, and rhea check --cluster.
#include "rhea/framework/plan/rehearsal.h"

#include "rhea/framework/plan/fit_to_memory.h"
#include "rhea/kernels/link/link.h"
#include "support/kernel_check.h"
#include "support/process.h"
#include "support/training.h"

namespace rhea::test {
namespace {

TEST(LinkSpeeds, ARingUsesTheNetworkCardOfEachMemberInANode) {
  const LinkSpeeds links;
  const auto speed = [&](int size, int stride) {
    return 1 / (links.ring_seconds(1e9, size, stride) - LinkSpeeds::latency(size));
  };
  EXPECT_NEAR(speed(8, 1), 360, 1e-6);
  EXPECT_NEAR(speed(32, 8), 45, 1e-6);
  EXPECT_NEAR(speed(8, 4), 90, 1e-6);
  EXPECT_NEAR(speed(256, 1), 360, 1e-6);
}

ON_EACH_DEVICE(Rehearse);

TEST_P(Rehearse, TheStandInRepeatsAShortSourceAndCutsALongOne) {
  for (const int64_t size : {5, 100'000}) {
    const Tensor piece = at::randn({size}, device());
    const Tensor whole = at::zeros({3 * size + 2}, device());
    const Tensor many = at::randn({4 * size}, device());
    const Tensor one = at::zeros({size}, device());
    kernels::occupy_link(device(), {kernels::link_copy(whole, piece), kernels::link_copy(one, many)},
                         size == 5 ? 0 : 1e-4);
    EXPECT_TRUE(at::equal(whole, piece.repeat({4}).slice(0, 0, 3 * size + 2)));
    EXPECT_TRUE(at::equal(one, many.slice(0, 0, size)));

    // FSDP in PyTorch gathers in place.
    kernels::occupy_link(device(), {kernels::link_copy(many, many.slice(0, 0, size))}, 0);
    EXPECT_TRUE(at::equal(many, one.repeat({4})));
  }
}

TEST_P(Rehearse, ItMeetsTheCollectivesOfThePlan) {
  const Strings experts{"model.name=moe", "model.num_experts=4", "parallelism.expert_parallel_degree=2"};
  for (const Strings& mesh :
       {Degrees{2, 4, 2}.overrides(16, 1), experts,
        Strings{"parallelism.pipeline_parallel_degree=2", "parallelism.context_parallel_degree=2"}}) {
    SCOPED_TRACE(join(mesh));
    const Options options(mesh == experts ? config_for("model: {name: moe, dim: 32, n_layers: 2}", device_name(), mesh)
                                          : tiny_config(device_name(), mesh));
    const auto log = std::make_shared<Messages>();
    const Rehearsal rehearsal = rehearse(options, {.world_size = 16, .seconds = 1e-3}, log);
    EXPECT_EQ(log->text.find("not finite"), std::string::npos);
    const Plan plan = make_plan(options, 16, at::kFloat);
    for (const Plan::Traffic& planned : plan.traffic) {
      if (plan.pipeline) continue;  // Its ranks differ.
      const auto found = std::ranges::find(rehearsal.collectives, str(planned.collective, " on ", planned.mesh),
                                           &Rehearsal::Collective::kind);
      ASSERT_NE(found, rehearsal.collectives.end());
      EXPECT_EQ(found->launches, planned.launches) << found->kind;
    }
    ASSERT_EQ(rehearsal.ranks.size(), plan.pipeline ? 2 : 0);
    if (plan.pipeline) {
      // The slower rank may never wait. The other one then does.
      const auto [least, most] = std::minmax(rehearsal.ranks[0].busy_seconds, rehearsal.ranks[1].busy_seconds);
      EXPECT_GT(rehearsal.step_seconds, least);
      EXPECT_GE(rehearsal.step_seconds, most * (1 - 1e-9));
    }
    EXPECT_TRUE(mentions(rehearsal.to_string(), {"modelled", "tokens/s", "with free links", "all-gather on dp_shard"}));
  }
}

TEST(AutoRecomputation, RecomputesNoMoreThanTheLimitDemands) {
  const Strings job{"model.n_layers=8", "training.seq_len=256"};
  const auto fitted = [&](double limit) {
    Options options(tiny_config("cpu", job + Strings{"activation_checkpoint.mode=auto"}));
    options.training.memory_limit_gib = limit / 0x1p30;
    const std::string said = fit_to_memory(options, 1, at::kFloat, 0).at(0).to_string();
    return std::pair(options, said);
  };
  const auto peak = [](const Options& options) { return make_plan(options, 1, at::kFloat).peak_bytes; };
  const double most = peak(Options(tiny_config("cpu", job)));
  const double least = peak(Options(tiny_config("cpu", job + Strings{"activation_checkpoint.mode=full"})));
  EXPECT_TRUE(mentions(fitted(most).second, {"none"}));
  EXPECT_EQ(fitted(most - 1).first.activation_checkpoint.auto_blocks, 0);
  EXPECT_TRUE(mentions(fitted(least / 2).second, {"8 of 8 blocks", "still above"}));
  for (const double limit : {0.7 * least + 0.3 * most, 0.4 * least + 0.6 * most}) {
    Options options = fitted(limit).first;
    EXPECT_LE(peak(options), limit);
    ASSERT_GT(options.activation_checkpoint.auto_blocks--, 0);
    EXPECT_GT(peak(options), limit);
  }
  const Strings limited{"activation_checkpoint.mode=auto", str("training.memory_limit_gib=", (least + most) / 0x1p31)};
  EXPECT_TRUE(all_close(TestRun(tiny_config("cpu", job + limited)).steps(3).weights(),
                        TestRun(tiny_config("cpu", job)).steps(3).weights(), 0));
}

TEST_P(Rehearse, TheClusterCheckPassesOnTwoRanks) {
  const TempDir folder;
  Process check({"NGPU=2", launch_script(), rhea_program(), "check", "--cluster", "--job.device=" + device_name(),
                 "--job.dump_folder=" + folder.path().string()});
  EXPECT_EQ(check.wait(), 0) << check.output();
  EXPECT_TRUE(
      mentions(check.output(), {"2 ranks", "TP 2", "EP 2", "pipeline 2", "inside a node", "--node_bandwidth="}));
}

}  // namespace
}  // namespace rhea::test
