// tests/interop compares these models with transformers and with plain PyTorch. Here each is compared with itself.
#include "rhea/framework/inference/trained_model.h"
#include "rhea/framework/plan/plan.h"
#include "support/formulas.h"
#include "support/parity.h"
#include "support/process.h"

namespace rhea::test {
namespace {

struct Family {
  std::string name;
  Strings sizes;
  bool has_experts = false;
};

std::vector<Family> small_families() {
  const Strings stream{"model.dim=32", "model.n_layers=2", "model.vocab_size=67", "model.ffn_dim=24"};
  const Strings dense = stream + Strings{"model.head_dim=8"};
  const Strings windowed = dense + Strings{"model.sliding_window=5", "model.full_attention_interval=2"};
  const Strings hybrid = dense + Strings{"model.full_attention_interval=2", "model.linear_key_heads=2",
                                         "model.linear_key_dim=6", "model.linear_value_dim=8"};
  return {{"qwen3", dense},
          {"qwen3_5",
           hybrid + Strings{"model.use_experts=true", "model.dense_layers=[1]", "model.moe_inter_dim=8",
                            "model.shared_expert_dim=8"},
           true},
          {"olmo_hybrid", hybrid},
          {"mistral", windowed},
          {"mixtral", dense, true},
          {"gemma3", windowed + Strings{"model.logit_softcap=2"}},
          {"olmo2", dense},
          {"olmo3", windowed},
          {"smollm3", dense + Strings{"model.no_rope_interval=2"}},
          {"gpt_oss", windowed, true},
          {"deepseek_v3", stream + Strings{"model.moe_inter_dim=16", "model.n_mtp_layers=2"}, true},
          {"modded_nanogpt", {"model.dim=32", "model.n_layers=2", "model.vocab_size=67"}},
          {"tutorial",
           {"model.dim=64", "model.n_layers=2", "model.vocab_size=67",
            "job.plugins=" + (build_dir() / "tutorial.so").string()}},
          {"nanochat",
           {"model.depth=3", "model.head_size=32", "model.vocab_size=67", "model.window=5",
            "job.plugins=" + (build_dir() / "nanochat.so").string()}}};
}

// AdamW's eps keeps rounding from deciding the step of a weight whose gradient is zero, such as a key's bias.
Config family_config(const std::string& device, const Strings& overrides) {
  return config_for(
      "", device,
      Strings{"training.document_separator=5", "metrics.activation_rms=true", "optimizer.eps=1e-4"} + overrides);
}

Strings options_of(const Family& family) { return family.sizes + Strings{"model.name=" + family.name}; }

void check_family(const WorldPtr& world, const std::string& device, const Family& family, const Strings& mesh) {
  check_parity(world, device, family_config, options_of(family), mesh, nullptr, /*noise=*/0.05F);
}

ON_EACH_DEVICE(Families);

/// A trained model's likeliest ids after a prompt, with the cache if it can, and from whole sequences.
void check_sampling(const Config& config, const Strings& obstacle, bool is_bf16 = false) {
  TestRun run(Config(config).set("checkpoint.enable", "true").set("training.steps", "1"));
  formula::enlarge_weights(run);
  run.trainer->train();
  const TrainedModel model(run.trainer->options());
  EXPECT_TRUE(mentions(model.cache_obstacle(), obstacle));
  EXPECT_EQ(model.cache_obstacle().empty(), obstacle.empty()) << model.cache_obstacle();
  const auto expect_likeliest = [&](const Shape& ids, int64_t id) {
    const Tensor logits = model.logits(std::span(ids).last(std::min<size_t>(ids.size(), 12)))[-1];
    EXPECT_NEAR(logits[id].item<float>(), logits.max().item<float>(),
                is_bf16 ? 0x1p-5 * logits.abs().max().item<float>() : 1e-4)
        << ids.size();
  };
  Shape ids{3, 60, 17};
  model.generate(ids, {.max_new_tokens = 12, .temperature = 0}, 67, [&](int64_t id) {
    expect_likeliest(ids, id);
    ids.push_back(id);
  });
  // Together, prompts of any lengths go on as they do alone. The third is longer than the model takes.
  const std::vector<Shape> prompts{{5}, {3, 60, 17}, Shape(14, 7), {9, 8, 7, 6, 5, 4, 3, 2, 1}};
  std::vector<Shape> together = prompts;
  model.generate(prompts, {.max_new_tokens = 6, .temperature = 0}, 67, [&](size_t i, int64_t id) {
    expect_likeliest(together[i], id);
    together[i].push_back(id);
  });
  for (size_t i = 0; i < prompts.size(); ++i) EXPECT_EQ(together[i].size(), prompts[i].size() + 6);
  Shape stopped{3, 60, 17};
  model.generate(stopped, {.max_new_tokens = 12, .temperature = 0, .stop = {ids[5]}}, 67,
                 [&](int64_t id) { stopped.push_back(id); });
  EXPECT_EQ(stopped, Shape(ids.begin(), std::find(ids.begin() + 3, ids.end(), ids[5]) + 1));
}

TEST_P(Families, SampleWithACacheAsWithout) {
  for (const Family& family : small_families()) {
    SCOPED_TRACE(family.name);
    check_sampling(family_config(device_name(), options_of(family)), {});
  }
}

// Rounding may swap two logits that nearly tie. It would swap experts too, so their families are left out.
TEST_P(Families, SampleWithACacheInBf16) {
  for (const Family& family : small_families()) {
    SCOPED_TRACE(family.name);
    if (family.has_experts) continue;
    check_sampling(
        family_config(device_name(), options_of(family) + Strings{"training.mixed_precision_param=bfloat16"}), {},
        /*is_bf16=*/true);
  }
}

TEST_P(Families, AModelThatMixesTokensOutsideAttentionSamplesWithoutTheCache) {
  const ProbeHook hook([](const Tensor& hidden, Weight& /*spare*/) { return hidden.cumsum(0); });
  check_sampling(probe_config(device_name()), {"other results"});
}

TEST_P(Families, GiveTheSameUnderShardingTpAndEp) {
  on_ranks(4, [&](const WorldPtr& world) {
    for (const Family& family : small_families()) {
      const Strings experts{str("parallelism.expert_parallel_degree=", family.has_experts ? 2 : 1)};
      check_family(world, device_name(), family,
                   Degrees{1, 2, 2}.overrides(24, 2) + experts +
                       Strings{"activation_checkpoint.mode=selective", "activation_checkpoint.selective_ac_option=op"});
    }
  });
}

TEST_P(Families, GiveTheSameInAPipelineWithContextParallelismAndRecomputation) {
  const Strings mesh = Degrees{1, 1, 1}.overrides(24, 1) + Strings{"parallelism.pipeline_parallel_degree=2",
                                                                   "parallelism.pipeline_parallel_microbatch_size=12",
                                                                   "parallelism.context_parallel_degree=2",
                                                                   "activation_checkpoint.mode=full"};
  on_ranks(4, [&](const WorldPtr& world) {
    for (const Family& family : small_families()) check_family(world, device_name(), family, mesh);
  });
}

// One rank has no key head, and the model has no attention.
TEST_P(Families, RecurrentLayersShareSequencesWithAnyNumberOfHeads) {
  on_ranks(4, [&](const WorldPtr& world) {
    const Family recurrent{
        "qwen3_5", small_families()[2].sizes + Strings{"model.full_attention_interval=null", "model.linear_key_heads=3",
                                                       "model.linear_value_heads=6", "training.seq_len=16"}};
    check_family(world, device_name(), recurrent,
                 Degrees{1, 1, 1}.overrides(24, 1) + Strings{"parallelism.context_parallel_degree=4",
                                                             "activation_checkpoint.mode=selective",
                                                             "activation_checkpoint.selective_ac_option=op"});
  });
}

TEST_P(Families, HybridsInFloat8FollowBf16AndKeepTheirGatesOutOfIt) {
  for (const char* name : {"qwen3_5", "olmo_hybrid"}) {
    const Strings model{str("model.name=", name),
                        "model.dim=64",
                        "model.n_layers=2",
                        "model.vocab_size=67",
                        "model.ffn_dim=64",
                        "model.head_dim=16",
                        "model.full_attention_interval=2",
                        "model.linear_key_heads=9",
                        "model.linear_value_heads=18",
                        "model.linear_key_dim=16",
                        "model.linear_value_dim=16",
                        "training.seq_len=64",
                        "training.mixed_precision_param=bfloat16"};
    const Named plain = TestRun(family_config(device_name(), model)).steps(1).gradients();
    const Named quantized =
        TestRun(family_config(device_name(), model + Strings{"training.float8=true"})).steps(1).gradients();
    for (const char* matrix :
         {"layers.0.delta_net.wv.weight", "layers.0.delta_net.wb.weight", "layers.1.attention.wq.weight"}) {
      EXPECT_TRUE(is_close(quantized.at(matrix), plain.at(matrix), 0.25)) << name << " " << matrix;
      EXPECT_FALSE(at::equal(quantized.at(matrix), plain.at(matrix)));
    }
  }
}

TEST_P(Families, HiddenUnitsOfAnyNumberFollowFp32AloneAndUnderTp) {
  const auto flat = [](const Named& gradients) {
    Tensors all;
    for (const auto& [name, gradient] : gradients) {
      if (name.find("feed_forward") != std::string::npos) all.push_back(gradient.flatten());
    }
    return at::cat(all);
  };
  for (const Strings& form : {Strings{}, Strings{"model.mlp_bias=true", "model.activation=relu_squared"}}) {
    const Strings model = form + Strings{"model.dim=128",
                                         "model.n_heads=4",
                                         "model.n_kv_heads=4",
                                         "model.n_layers=2",
                                         "model.vocab_size=67",
                                         "model.ffn_dim=277",
                                         "training.seq_len=64",
                                         "training.local_batch_size=2",
                                         "training.global_batch_size=4"};
    const Strings bf16 = model + Strings{"training.mixed_precision_param=bfloat16"};
    const Tensor exact = flat(TestRun(family_config(device_name(), model)).steps(3).gradients());
    EXPECT_TRUE(is_close(flat(TestRun(family_config(device_name(), bf16)).steps(3).gradients()), exact, 5e-2));
    EXPECT_TRUE(is_close(
        flat(TestRun(family_config(device_name(), bf16 + Strings{"training.float8=true"})).steps(3).gradients()), exact,
        0.25));
    on_ranks(2, [&](const WorldPtr& world) {
      TestRun run(family_config(device_name(), bf16 + Strings{"parallelism.tensor_parallel_degree=2"}),
                  {.world = world});
      EXPECT_TRUE(is_close(flat(run.steps(3).gradients()), exact, 5e-2));
    });
  }
}

TEST_P(Families, InBf16FollowFp32AndTakeNoSlowPath) {
  for (const Family& family : small_families()) {
    SCOPED_TRACE(family.name);
    // With all experts chosen, rounding cannot send a token elsewhere.
    Strings model = options_of(family) + Strings{"training.seq_len=64", "optimizer.lr=1e-3"};
    if (family.has_experts)
      model = model + Strings{"model.num_experts=4", "model.top_k=4", "model.num_expert_groups=1",
                              "model.num_limited_groups=1"};
    TestRun exact(family_config(device_name(), model));
    TestRun run(family_config(device_name(), model + Strings{"training.mixed_precision_param=bfloat16"}));
    const auto flat = [](const Named& gradients) {
      Tensors all;
      for (const auto& entry : gradients) all.push_back(entry.second.flatten());
      return at::cat(all);
    };
    EXPECT_TRUE(is_close(flat(run.steps(4).gradients()), flat(exact.steps(4).gradients()), 5e-2));
    EXPECT_EQ(run.trainer->is_captured(), on_gpu());
    EXPECT_FALSE(mentions(run.log->text, {"slow path"})) << run.log->text;
    EXPECT_FALSE(mentions(run.log->text, {"fused"})) << run.log->text;
  }
}

TEST(FamilyFlavors, HaveThePublishedNumberOfParametersAndCanBePlanned) {
  for (const auto& [name, flavor, parameters] : std::initializer_list<std::tuple<const char*, const char*, int64_t>>{
           {"qwen3", "0.6b", 596'049'920},          {"qwen3", "8b", 8'190'735'360},
           {"qwen3", "32b", 32'762'123'264},        {"mistral", "7b", 7'248'023'552},
           {"mistral", "nemo-12b", 12'247'782'400}, {"mixtral", "8x7b", 46'702'792'704},
           {"gemma3", "270m", 268'098'176},         {"gemma3", "1b", 999'885'952},
           {"gemma3", "4b", 3'880'263'168},         {"olmo2", "1b", 1'484'916'736},
           {"olmo2", "7b", 7'298'617'344},          {"olmo3", "7b", 7'298'011'136},
           {"olmo_hybrid", "7b", 7'430'870'688},    {"qwen3_5", "0.8b", 752'393'024},
           {"qwen3_5", "9b", 8'953'803'264},        {"qwen3_5", "35b-a3b", 34'660'610'688},
           {"smollm3", "3b", 3'075'098'624},        {"gpt_oss", "20b", 20'914'757'184},
           {"gpt_oss", "120b", 116'829'156'672},    {"deepseek_v3", "16b", 15'706'484'224}}) {
    const Plan plan =
        make_plan(Options(Config().set("model.name", name).set("model.flavor", flavor)), 8, at::kBFloat16);
    EXPECT_EQ(plan.parameters, parameters) << name << " " << flavor;
    EXPECT_EQ(plan.obstacle, "") << name << " " << flavor;
  }
  for (const Family& family : small_families())
    EXPECT_EQ(make_plan(Options(family_config("cpu", options_of(family))), 2, at::kBFloat16).obstacle, "")
        << family.name;
}

}  // namespace
}  // namespace rhea::test
