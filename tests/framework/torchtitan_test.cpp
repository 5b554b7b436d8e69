#include "support/training.h"

namespace rhea::test {
namespace {

constexpr std::string_view kToml = R"(
[job]
description = "As a user of torchtitan would write it"
[model]
name = "llama3"
flavor = "debugmodel"
hf_assets_path = "./my tokenizer"
[optimizer]
name = "AdamW"
lr = 2.5e-4
implementation = "foreach"
[training]
seq_len = 16
steps = 1_000
dataset = "c4_test"
[training.dataloader]
num_workers = 4
[metrics]
enable_wandb = false
[compile]
enable = true
components = ["model", "loss"]
[quantize.linear.float8]
filter_fqns = ["output"]
)";

Config toml_config(const TempDir& folder, const Strings& overrides = {}, std::string_view text = kToml) {
  folder.write("job.toml", std::string(text));
  return Config::from_arguments(Strings{"--job.device=cpu", "--job.config_file", folder.path() / "job.toml"} +
                                overrides);
}

TEST(Torchtitan, ItsKeysAreHonouredOrNotedAndItsDefaultsHold) {
  const TempDir folder;
  const Options options(toml_config(folder));
  EXPECT_EQ(options.optimizer.main().step.lr, 2.5e-4);
  EXPECT_EQ(options.training.steps, 1000);
  EXPECT_EQ(options.metrics.log_freq, 10);
  EXPECT_TRUE(options.checkpoint.last_save_model_only);
  EXPECT_EQ(options.activation_checkpoint.mode, RecomputeOptions::Mode::kSelective);
  const std::string notes = join(options.notes, "\n");
  EXPECT_TRUE(mentions(notes, {"rope_scaling.factor 8", "optimizer.implementation has no effect", "num_workers",
                               "compile.enable, compile.components have no effect", "filter_fqns"}));
  EXPECT_FALSE(mentions(notes, {"wandb"})) << "it asks for nothing";
  const Options again(Config::from_yaml(options.resolved));
  EXPECT_EQ(again.resolved, options.resolved);
  EXPECT_TRUE(again.notes.empty());
}

TEST(Torchtitan, RawTextCanBePlannedAndTrainsOnceItIsPrepared) {
  const TempDir folder;
  EXPECT_EQ(make_plan(Options(toml_config(folder)), 8, at::kBFloat16).parameters, 6'163'712);
  EXPECT_TRUE(throws([&] { TestRun(toml_config(folder)); },
                     {"scripts/prepare_data.py tests/assets/c4_test --tokenizer './my tokenizer' --output data/c4_test",
                      "--training.dataset_path=data/c4_test/train"}));
  fs::create_directories(folder.path() / "it's/en");
  write_durably(folder.path() / "it's/en/part.json", "{\"text\": \"never read as bytes\"}");
  EXPECT_TRUE(throws([&] { TestRun(toml_config(folder, {"--training.dataset_path", folder.path() / "it's"})); },
                     {R"(/it'\''s' --tokenizer)"}));
  const Strings as_glob{"--training.dataset_path", folder.path() / "it's/*/*"};
  EXPECT_TRUE(throws([&] { TestRun(toml_config(folder, as_glob)); }, {"is raw text"}));
  write_durably(folder.path() / "it's/en/0.bin", "");
  EXPECT_EQ(Options(toml_config(folder, as_glob)).needs, Strings());
  const Strings data{"--training.dataset_path", source_dir() / "LICENSE"};
  EXPECT_TRUE(throws([&] { TestRun(toml_config(folder, data + Strings{"--validation.enable"})); }, {"c4_validation"}));
  EXPECT_TRUE(throws([&] { TestRun(toml_config(folder, data + Strings{"--model.flavor=debugmodel_flex_attn"})); },
                     {"training.document_separator"}));
  TestRun run(toml_config(folder, data));
  EXPECT_TRUE(std::isfinite(run.steps(1).metrics.at(0).loss));
  EXPECT_TRUE(mentions(run.log->text, {"Config: optimizer.implementation"}));
}

// The counts are those of torchtitan 0.2.2's own models.
TEST(Torchtitan, FlavorsHaveItsSizesAndRheasOwnAreUnchanged) {
  const TempDir folder;
  for (const auto& [model, flavor, parameters] :
       std::vector<std::tuple<std::string, std::string, int64_t>>{{"llama3", "8B_flex", 8'030'261'248},
                                                                  {"llama3", "405B", 405'853'388'800},
                                                                  {"qwen3", "debugmodel", 31'987'968},
                                                                  {"qwen3", "0.6B", 596'049'920},
                                                                  {"qwen3", "debugmodel_moe", 315'758'848},
                                                                  {"qwen3", "235B-A22B", 235'093'634'560},
                                                                  {"deepseek_v3", "debugmodel", 33'014'016},
                                                                  {"deepseek_v3", "16B", 15'706'484'224},
                                                                  {"deepseek_v3", "236B", 235'741'434'880},
                                                                  {"deepseek_v3", "671B", 671'026'404'352},
                                                                  {"gpt_oss", "debugmodel", 183'397'920},
                                                                  {"gpt_oss", "120b", 116'829'156'672}}) {
    const Options options(toml_config(folder, {"--model.name", model, "--model.flavor", flavor}));
    EXPECT_EQ(make_plan(options, 1, at::kBFloat16, false).parameters, parameters) << model << " " << flavor;
  }
  const auto factor = [](const Config& config) {
    return parse_yaml(Options(config).resolved, "").at("model").at("rope_scaling").at("factor").text;
  };
  EXPECT_EQ(factor(toml_config(folder)), "8.0");
  EXPECT_EQ(factor(toml_config(folder, {"--model.rope_scaling.factor=2"})), "2.0");
  EXPECT_EQ(factor(Config::from_yaml("model: {flavor: debugmodel}")), "1.0");
  EXPECT_EQ(factor(Config::from_yaml("model: {flavor: 405B}")), "8.0");
  EXPECT_EQ(factor(toml_config(folder, {"--model.name=deepseek_v3"})), "1.0");
  EXPECT_EQ(factor(toml_config(folder, {"--model.name=deepseek_v3", "--training.seq_len=8192"})), "40.0");
}

TEST(Torchtitan, ValuesThatRheaLacksAreReplacedOnlyIfTheResultIsTheSame) {
  const TempDir folder;
  const Options options(toml_config(
      folder, {"--model.converters=quantize.linear.float8", "--optimizer.name=Adam", "--optimizer.weight_decay=0",
               "--activation_checkpoint.mode=memory_budget", "--parallelism.pipeline_parallel_schedule=GPipe"}));
  EXPECT_TRUE(options.training.float8);
  EXPECT_TRUE(mentions(options.resolved, {"name: adamw", "pipeline_parallel_schedule: 1F1B", "mode: auto"}));
  const Strings changing{"--model.converters=quantize.linear.float8,quantize.linear.mx",
                         "--optimizer.name=Adam",
                         "--quantize.linear.float8.recipe_name=rowwise",
                         "--quantize.linear.float8.filter_fqns=wq",
                         "--fault_tolerance.enable",
                         "--training.dtype=bfloat16"};
  EXPECT_TRUE(
      throws([&] { Options(toml_config(folder, changing)); }, {"6 errors", "quantize.linear.mx", "Adam adds", "rowwise",
                                                               "\"wq\"", "fault_tolerance.enable", "training.dtype"}));
}

TEST(Toml, ErrorsHaveTheirLines) {
  const TempDir folder;
  const auto refuses = [&](const std::string& text, const Strings& parts) {
    return throws([&] { Options(toml_config(folder, {}, text)); }, parts);
  };
  EXPECT_TRUE(refuses("[training]\nsteps = 1\nsteps = 2\n", {"job.toml:3", "not valid TOML"}));
  EXPECT_TRUE(refuses("[job]\ndescription = 2024-05-01\n", {"job.toml:2", "date"}));
  EXPECT_TRUE(refuses("[optimizer]\n\nlr = nan\n", {"job.toml:3", "optimizer.lr"}));
  EXPECT_TRUE(refuses("[training.dataloader]\nworkers = 2\n", {"unknown key", "training.dataloader"}));
}

TEST(ConfigErrors, AreAllReportedTogetherAndNoneFollowsFromAnother) {
  const std::string yaml = R"(
model: {dim: 100, n_heads: four}
training: {stepz: 3, seq_len: 0}
optimizer: {name: mion, mu: 0.9}
metrics: {log_norm_freq: 1, norms_to_log: []}
trainning: {}
)";
  EXPECT_TRUE(throws([&] { Options(Config::from_yaml(yaml, "a.yaml")); },
                     {"6 errors", "a.yaml:2: model.n_heads", "a.yaml:3: training.seq_len", "training.stepz",
                      "a.yaml:4: optimizer.name", "metrics.norms_to_log", "trainning"}));
}

}  // namespace
}  // namespace rhea::test
