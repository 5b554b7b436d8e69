#include <ATen/Parallel.h>

#include <fstream>

#include "rhea/framework/checkpoint/reader.h"
#include "rhea/framework/checkpoint/writer.h"
#include "rhea/framework/hugging_face/export.h"
#include "rhea/framework/inference/trained_model.h"
#include "support/process.h"
#include "support/training.h"

namespace rhea::test {
namespace {

const Strings kMoe{"model.name=moe", "model.num_experts=4", "model.moe_inter_dim=24", "model.tie_embeddings=true"};

Strings saving_to(const fs::path& folder) { return {"checkpoint.enable=true", "checkpoint.folder=" + folder.string()}; }

Strings continuing(const fs::path& checkpoint) {
  return {"checkpoint.initial_load_path=" + checkpoint.string(), "checkpoint.initial_load_model_only=false"};
}

/// Everything that the next step depends on.
Named state(const TestRun& run) {
  Named all = run.weights();
  all.merge(run.optimizer_state());
  for (const Named& part : {run.trainer->model().buffers(), run.trainer->scaler().state()}) {
    for (const auto& [name, tensor] : part) all[name] = tensor.cpu().clone();
  }
  return all;
}

void train_and_save(const Config& config, int steps, TrainerParts parts = {}) {
  TestRun(config, std::move(parts)).steps(steps).trainer->finish();
}

ON_EACH_DEVICE(Resume);

TEST_P(Resume, IsBitExact) {
  const ProbeHook dropout([](const Tensor& hidden, Weight& /*spare*/) { return at::dropout(hidden, 0.2, true); });
  const Strings fp16{"training.mixed_precision_param=float16", "grad_scaler.growth_interval=3",
                     "grad_scaler.init_scale=1e6"};
  const Strings bf16{"training.mixed_precision_param=bfloat16", "training.seq_len=64"};
  for (const auto& [make, options] :
       {std::pair{&tiny_config, fp16},
        {&tiny_config, kMoe + bf16 + Strings{"optimizer.name=normuon"}},
        {&tiny_config, bf16 + Strings{"optimizer.name=dion3", "training.document_separator=3"}},
        {&probe_config, Strings{"checkpoint.async_mode=async"}}}) {
    SCOPED_TRACE(join(options));
    const TempDir dir;
    const Strings exact = options + Strings{"debug.deterministic=true", "training.steps=10"};
    TestRun unbroken(make(device_name(), exact));
    train_and_save(make(device_name(), exact + saving_to(dir.path())), 5);
    TestRun resumed(make(device_name(), exact + saving_to(dir.path())));
    EXPECT_TRUE(all_close(state(resumed), state(unbroken.steps(5)), 0));
    EXPECT_TRUE(all_close(state(resumed.steps(5)), state(unbroken.steps(5)), 0));
    const auto values = [](const StepMetrics& m) {
      return std::tie(m.step, m.loss, m.lr, m.tokens, m.loss_scale, m.skipped);
    };
    for (int i = 0; i < 5; ++i) EXPECT_EQ(values(resumed.metrics[i]), values(unbroken.metrics[5 + i]));
    EXPECT_EQ(resumed.trainer->is_captured(), on_gpu());
  }
}

TEST_P(Resume, StepsTakenDuringASaveDoNotLeakIntoIt) {
  const TempDir dir;
  const Strings wide{"model.vocab_size=100000", "checkpoint.async_mode=async", "checkpoint.interval=1"};
  std::vector<Named> states;
  {
    TestRun run(tiny_config(device_name(), wide + saving_to(dir.path())));
    while (states.size() < 3) states.push_back(state(run.steps(1)));
    run.trainer->finish();
  }
  for (int step = 1; step <= 3; ++step) {
    const TestRun loaded(tiny_config(device_name(), wide + continuing(dir.path() / str("step-", step))));
    EXPECT_TRUE(all_close(state(loaded), states[step - 1], 0));
  }
}

void check_resharding(const std::string& device, const Strings& model, const std::vector<Strings>& meshes) {
  on_ranks(4, [&](const WorldPtr& world) {
    const Strings one_rank{"training.local_batch_size=8"};
    const Strings saving = saving_to(shared_folder()) + Strings{"checkpoint.async_mode=async"};
    TestRun alone(tiny_config(device, model + one_rank));
    Named saved;
    for (const Strings& mesh : meshes) {
      SCOPED_TRACE(join(mesh));
      TestRun run(tiny_config(device, model + mesh + saving), {.world = world});
      if (!saved.empty()) {
        EXPECT_TRUE(all_close(state(run), saved, 0));
      }
      EXPECT_TRUE(
          all_close(run.steps(2).gradients(), alone.steps(2).gradients(), 2e-3));  // So the samples are the same.
      run.trainer->finish();
      saved = state(run);
      EXPECT_TRUE(all_close(saved, state(alone), 2e-3));
    }
    EXPECT_TRUE(
        all_close(state(TestRun(tiny_config(device, model + one_rank + continuing(shared_folder())))), saved, 0));
  });
}

ON_EACH_DEVICE(ResumeMesh);

TEST_P(ResumeMesh, MuonAndTiedWeights) {
  check_resharding(
      device_name(),
      {"optimizer.name=normuon", "optimizer.ns_dtype=float32", "model.tie_embeddings=true", "model.ffn_dim=6"},
      {Degrees{1, 4, 1}.overrides(8, 1), Degrees{1, 2, 2}.overrides(8, 1), Degrees{2, 2, 1}.overrides(8, 2)});
}

TEST_P(ResumeMesh, Experts) {
  const auto with_ep = [](const Degrees& degrees, int ep) {
    return degrees.overrides(8, 1) + Strings{str("parallelism.expert_parallel_degree=", ep)};
  };
  check_resharding(device_name(), kMoe, {with_ep({1, 4, 1}, 4), with_ep({1, 2, 2}, 2), with_ep({2, 2, 1}, 1)});
}

TEST(ResumeOptions, NewValuesApplyAfterAFinishedRunAndAreLogged) {
  const TempDir dir;
  const Strings constant = saving_to(dir.path()) + Strings{"lr_scheduler.decay_ratio=0"};
  TestRun(tiny_config("cpu", constant + Strings{"training.steps=4"})).trainer->train();
  TestRun run(tiny_config("cpu", constant + Strings{"training.steps=6", "optimizer.lr=0.125",
                                                    "training.local_batch_size=2", "training.global_batch_size=2"}));
  run.trainer->train();
  ASSERT_EQ(run.metrics.size(), 2);
  EXPECT_EQ(run.metrics[0].lr, 0.125);
  EXPECT_EQ(CheckpointReader(dir.path() / "step-6").manifest().progress.samples, 4 * 4 + 2 * 2);
  EXPECT_TRUE(mentions(run.log->text, {"optimizer.lr: 0.003 -> 0.125", "training.steps: 4 -> 6"}));
}

TEST(ResumeOptions, AnotherModelOrOptimizerIsRefusedUnlessLeftOut) {
  const TempDir dir;
  const Strings saving = saving_to(dir.path());
  train_and_save(tiny_config("cpu", saving), 2);
  const auto start = [&](const Strings& changes) {
    return TestRun(tiny_config("cpu", saving + changes)).trainer->steps_taken();
  };
  EXPECT_TRUE(
      throws([&] { start({"model.n_layers=1", "checkpoint.allow_changes=model"}); }, {"step-2", "layers.1.", "lacks"}));
  EXPECT_TRUE(
      throws([&] { start({"model.ffn_dim=51", "checkpoint.allow_changes=ffn_dim"}); }, {"[50, 40]", "[51, 40]"}));
  EXPECT_TRUE(throws([&] { start({"optimizer.name=lion"}); }, {"optimizer/adamw/", "exclude_from_loading=optimizer"}));
  EXPECT_EQ(start({"optimizer.name=lion", "checkpoint.exclude_from_loading=optimizer"}), 2);

  const TestRun fresh(
      tiny_config("cpu", {"checkpoint.initial_load_path=" + dir.path().string(), "optimizer.name=lion"}));
  EXPECT_EQ(fresh.trainer->steps_taken(), 0);
  EXPECT_TRUE(all_close(fresh.weights(), TestRun(tiny_config("cpu")).steps(2).weights(), 0));
}

TEST(ResumeOptions, WindingBackKeepsTheLaterCheckpointsAside) {
  const TempDir dir;
  const Strings saving = saving_to(dir.path()) + Strings{"checkpoint.interval=2", "checkpoint.keep_latest_k=3"};
  train_and_save(tiny_config("cpu", saving), 8);
  EXPECT_EQ(CheckpointFolder(dir.path()).steps(), (Shape{4, 6, 8}));
  train_and_save(tiny_config("cpu", saving + Strings{"checkpoint.load_step=4"}), 1);
  EXPECT_EQ(CheckpointFolder(dir.path()).steps(), (Shape{4, 5}));
  EXPECT_EQ(CheckpointFolder(dir.path() / "superseded/1").steps(), (Shape{6, 8}));
}

TEST(ResumeOptions, WindingBackAndExclusionsActOnce) {
  const TempDir dir;
  const Strings saving = saving_to(dir.path()) + Strings{"checkpoint.interval=2"};
  train_and_save(tiny_config("cpu", saving), 4);
  const Strings job = saving + Strings{"checkpoint.load_step=2", "checkpoint.exclude_from_loading=dataloader"};
  for (int launch = 0; launch < 2; ++launch) train_and_save(tiny_config("cpu", job), 3);
  EXPECT_EQ(CheckpointReader(dir.path() / "step-8").manifest().progress.samples, 6 * 4);
  const Strings retuned{"optimizer.lr=1", "metrics.log_freq=5", "checkpoint.timeout_seconds=7"};
  train_and_save(tiny_config("cpu", job + retuned), 1);
  EXPECT_EQ(CheckpointReader(dir.path() / "step-9").manifest().progress.samples, 7 * 4);
  EXPECT_EQ(TestRun(tiny_config("cpu", job + Strings{"checkpoint.load_step=4"})).trainer->steps_taken(), 4);

  train_and_save(tiny_config("cpu", saving), 1);  // A job without the key does not make it act again.
  EXPECT_EQ(TestRun(tiny_config("cpu", job)).trainer->steps_taken(), 10);
  fs::remove(dir.path() / "wound-back-to-2");
  EXPECT_EQ(TestRun(tiny_config("cpu", job)).trainer->steps_taken(), 2);
}

TEST(ResumeOptions, AStoredConfigMayBeLargerThanAConfigFile) {
  const TempDir dir;
  const Strings job = saving_to(dir.path()) + Strings{"job.description=" + std::string(2 * kMaxConfigBytes, 'x')};
  train_and_save(tiny_config("cpu", job), 1);
  const TestRun resumed(tiny_config("cpu", saving_to(dir.path())));
  EXPECT_EQ(resumed.trainer->steps_taken(), 1);
  EXPECT_EQ(TrainedModel(resumed.trainer->options()).vocab_size(), 67);
  EXPECT_EQ(parse_resolved("[" + join(Strings(200'000, "a")) + "]", "").items.size(), 200'000);
}

TEST_P(Resume, StateThatIsNotFiniteIsNeverSaved) {
  for (const bool in_weights : {true, false}) {
    const TempDir dir;
    TestRun run(tiny_config(device_name(), saving_to(dir.path()) + Strings{"checkpoint.keep_latest_k=1"}));
    run.steps(1).trainer->save();
    Trainer& trainer = *run.steps(1).trainer;
    const ShardedTensor tensor =
        in_weights ? trainer.model().parameters()[3]->master : trainer.optimizer().state()[2].value;
    tensor.local().view(-1)[5] = in_weights ? NAN : -INFINITY;
    EXPECT_TRUE(throws<Error>([&] { trainer.save(); },
                              {"step 2 was not saved", in_weights ? "model/" : "optimizer/", "not finite"}));
    EXPECT_EQ(CheckpointFolder(dir.path()).steps(), Shape{1});
  }
}

TEST(Export, RefusesAValueThatItsDtypeCannotHold) {
  const TempDir dir;
  TestRun run(tiny_config("cpu", saving_to(dir.path())));
  run.steps(1).trainer->model().parameters()[0]->master.local()[1][1] = -70'000;
  run.trainer->save();
  CheckpointReader checkpoint(dir.path() / "step-1");
  EXPECT_TRUE(throws([&] { export_hf(checkpoint, dir.path() / "out", {at::kHalf}); },
                     {"tok_embeddings.weight", "70000", "float16"}));
  for (const auto& entry : fs::directory_iterator(dir.path())) EXPECT_FALSE(mentions(entry.path().filename(), {"out"}));
  EXPECT_TRUE(mentions(export_hf(checkpoint, dir.path() / "out", {at::kBFloat16}), {"Exported"}));
}

TEST(ResumeOptions, AnotherSourceOfDataIsNamed) {
  const TempDir dir;
  train_and_save(tiny_config("cpu", saving_to(dir.path())), 1);
  const TestRun other(tiny_config("cpu", saving_to(dir.path())),
                      {.data = masked_source(67, [](int64_t) { return 1; })});
  EXPECT_TRUE(mentions(other.log->text, {"the data was uniform random tokens"}));
}

TEST(ResumeOptions, AModelOnlyCheckpointDisplacesNoOther) {
  const TempDir dir;
  const Strings saving = saving_to(dir.path()) + Strings{"checkpoint.interval=2", "checkpoint.keep_latest_k=1"};
  train_and_save(tiny_config("cpu", saving + Strings{"training.steps=3", "checkpoint.last_save_model_only=true"}), 3);
  EXPECT_EQ(CheckpointFolder(dir.path()).steps(), (Shape{2, 3}));
  EXPECT_TRUE(throws([&] { TestRun(tiny_config("cpu", saving)); }, {"step-3 holds only the model"}));
}

TEST(CheckpointFormat, ARankReadsOnlyTheBlocksThatItNeeds) {
  const TempDir dir;
  const Tensor values = at::randn({3, kChecksumBlock / 4});
  World world{Launch{}};
  State saved;
  add_replicated(saved, "", {{"w", values}});
  CheckpointWriter(saved, CheckpointFolder(dir.path()), world, false).save({}, 0);
  std::fstream(dir.path() / "step-0" / Manifest::shard_name(0)).seekp(kChecksumBlock / 2) << "damage";
  CheckpointReader reader(dir.path() / "step-0");
  const Tensor part = at::empty({2, 5});
  reader.read("w", {{1, 7}, {2, 5}}, part);
  EXPECT_TRUE(at::equal(part, values.slice(0, 1).slice(1, 7, 12)));
  const Tensor rows = at::empty({2, kChecksumBlock / 4});
  reader.read("w", {{1, 0}, rows.sizes().vec()}, rows);  // In place.
  EXPECT_TRUE(at::equal(rows, values.slice(0, 1)));
  EXPECT_TRUE(throws([&] { reader.read("w", {{0, 7}, {2, 5}}, part); }, {"rank-00000", "checksum of w"}));
}

TEST(CheckpointFormat, RowsMayStartAndEndInsideBlocks) {
  const TempDir dir;
  const Tensor values = at::randn({7, 500'001});
  World world{Launch{}};
  State saved;
  add_replicated(saved, "", {{"w", values}});
  CheckpointWriter(saved, CheckpointFolder(dir.path()), world, false).save({}, 0);
  CheckpointReader reader(dir.path() / "step-0");
  for (const int threads : {1, 3}) {
    const int before = at::get_num_threads();
    at::set_num_threads(threads);
    for (const auto& [first, count] : {std::pair{0, 7}, {1, 5}, {3, 1}, {6, 1}}) {
      const Tensor rows = at::empty({count, values.size(1)});
      reader.read("w", {{first, 0}, rows.sizes().vec()}, rows);
      EXPECT_TRUE(at::equal(rows, values.narrow(0, first, count)));
    }
    at::set_num_threads(before);
  }
}

}  // namespace
}  // namespace rhea::test
