// Named sets, bits per byte, and tasks. tests/interop holds the tasks against lm-eval.
#include <numbers>

#include "rhea/framework/inference/evaluation.h"

#include "rhea/framework/inference/saved_model.h"
#include "rhea/framework/inference/trained_model.h"
#include "support/formulas.h"
#include "support/process.h"

namespace rhea::test {
namespace {

std::string task_file(const std::vector<Json>& items) {
  const Json header{{"format", "rhea task 1"}, {"items", items.size()},   {"tokenizer", "any"},      {"vocab_size", 67},
                    {"eos_token_id", 5},       {"bos_token_id", nullptr}, {"tokens", Json::object()}};
  std::string lines = header.dump() + "\n";
  for (const Json& item : items) lines += item.dump() + "\n";
  return lines;
}

/// Seven items of many lengths, of which the last does not fit in 40 tokens.
std::vector<Json> choice_items() {
  std::vector<Json> items;
  for (int64_t i = 0; i < 7; ++i) {
    Shape context(1 + i * i + i);
    std::ranges::generate(context, [id = i]() mutable { return id = (id * 5 + 3) % 67; });
    items.push_back({{"context", context},
                     {"choices", {Shape{i + 1}, Shape{5, 60 - i}, Shape{9, i, 33}}},
                     {"characters", {1, 4, 20}},
                     {"answer", i % 3}});
  }
  return items;
}

/// By whole logits: the log-likelihood of `choice` after as much of `ids` as fits.
double log_likelihood(const TrainedModel& model, Shape ids, const Shape& choice) {
  ids.insert(ids.end(), choice.begin(), choice.end() - 1);
  const Tensor logits = model.logits(std::span(ids).last(std::min<size_t>(ids.size(), 40)));
  const Tensor rows = logits.slice(0, -std::ssize(choice)).to(at::kDouble).log_softmax(1);
  return rows.gather(1, at::tensor(choice).unsqueeze(1)).sum().item<double>();
}

std::map<std::string, double> by_name(const StepMetrics::Values& values) { return {values.begin(), values.end()}; }

ON_EACH_DEVICE(EvaluationMesh);

TEST_P(EvaluationMesh, SetsAndTasksScoreAsWholeLogitsDoInTheLoopAndFromACheckpoint) {
  on_ranks(2, [&](const WorldPtr& world) {
    const Strings model{"model.name=moe",
                        "model.moe_inter_dim=24",
                        "model.num_experts=4",
                        "training.seq_len=40",
                        "training.steps=1",
                        "optimizer.lr=0",
                        "training.document_separator=5",
                        "training.global_batch_size=4",
                        "training.local_batch_size=2"};
    const fs::path folder = shared_folder();
    const Strings saved{"checkpoint.initial_load_path=" + (folder / "checkpoint").string()};
    const std::string bytes = "0 < 9: A + B = 11; A * B > 3/8";  // Each is below 67.
    world->join({}, device(), *std::make_shared<Logger>());
    world->on_rank_0([&] {
      TestRun source(tiny_config("cpu", model + Strings{"checkpoint.enable=true"}));
      formula::enlarge_weights(source);
      source.trainer->train();
      fs::copy(source.folder.path() / "checkpoint", folder / "checkpoint", fs::copy_options::recursive);
      write_durably(folder / "a.txt", bytes);
      write_durably(folder / "choose.jsonl", task_file(choice_items()));
    });
    const TrainedModel reference{Options(tiny_config("cpu", model + saved))};
    std::vector<Json> completions;  // Two of the five are what the model would write.
    for (int64_t i = 0; i < 5; ++i) {
      Shape ids;
      reference.generate({i, 7}, {.max_new_tokens = 2, .temperature = 0}, 67, [&](int64_t id) { ids.push_back(id); });
      ids[i % 2] = (ids[i % 2] + i / 2) % 67;
      completions.push_back({{"context", {i, 7}}, {"choices", {ids}}, {"characters", {1}}, {"answer", 0}});
    }
    world->on_rank_0([&] { write_durably(folder / "complete.jsonl", task_file(completions)); });

    std::map<std::string, double> expected{{"acc/complete", 0.4}, {"perplexity/complete", 1}};
    const Shape ids(bytes.begin(), bytes.end());
    expected["val_loss/a"] = -log_likelihood(reference, {ids[0]}, {ids.begin() + 1, ids.end()}) / 29;
    expected["val_bpb/a"] = expected["val_loss/a"] / std::numbers::ln2;
    for (const Json& item : completions)
      expected["perplexity/complete"] *= std::exp(-log_likelihood(reference, item["context"], item["choices"][0]) / 5);
    std::vector<std::vector<double>> likelihoods;
    for (const Json& item : choice_items()) {
      std::vector<double>& own = likelihoods.emplace_back();
      for (const Json& choice : item["choices"]) own.push_back(log_likelihood(reference, item["context"], choice));
      const auto share = [&](const Tensor& scores) {
        return scores.argmax().item<int>() == item["answer"] ? 1 / 7.0 : 0;
      };
      expected["acc/choose"] += share(at::tensor(own));
      expected["acc_norm/choose"] += share(at::tensor(own) / at::tensor({1, 4, 20}));
    }

    const Strings scored{"validation.enable=true", str("validation.tasks=", (folder / "c*.jsonl").string()),
                         str("validation.sets=[{name: a, dataset_path: ", folder / "a.txt", "}]")};
    for (const char* kind :
         {"data_parallel_shard", "tensor_parallel", "context_parallel", "pipeline_parallel", "expert_parallel"}) {
      SCOPED_TRACE(kind);
      const Config config =
          tiny_config(device_name(), model + saved + scored + Strings{str("parallelism.", kind, "_degree=2")});
      const EvaluationResults alone = evaluate_saved_model(Options(config), *world, std::make_shared<Logger>());
      for (size_t i = 0; i < likelihoods.size(); ++i)
        EXPECT_TRUE(is_close(at::tensor(alone.log_likelihoods.at("choose")[i]), at::tensor(likelihoods[i]), 1e-5));
      TestRun run(config, {.world = world});
      for (const auto& found : {by_name(alone.metrics), by_name(run.steps(1).metrics.back().extra)}) {
        ASSERT_EQ(found.size(), expected.size());
        for (const auto& [key, value] : expected) EXPECT_NEAR(found.at(key), value, 1e-4 * value) << key;
      }
      EXPECT_TRUE(
          mentions(run.log->text, {"a: val_loss ", "  val_bpb ", "choose: acc ", "complete: acc 0.4000  perplexity"}));
      EXPECT_TRUE(world->launch().rank > 0 || mentions(run.log->text, {"1 of the ", " items of the task choose"}));
    }
  });
}

TEST(Evaluation, BadSetsAndTasksAreNamedBeforeTheFirstStep) {
  const TempDir dir;
  const std::string whole = task_file(choice_items());
  const auto with = [](const char* key, const Json& value) {
    Json item = choice_items()[0];
    item[key] = value;
    return task_file({item});
  };
  for (const auto& [content, message] : std::vector<std::pair<std::string, std::string>>{
           {R"({"text": "a b"})", "prepare_task.py"},
           {"", "prepare_task.py"},
           {whole.substr(0, whole.rfind("{\"answer")), "6 of its 7 items"},
           {whole.substr(0, whole.size() - 9), "line 8"},
           {with("context", Shape{67}), "model.vocab_size 67"},
           {with("context", Shape()), "no tokens"},
           {with("answer", 3), "do not agree"},
           {with("choices", {Shape{1}, Shape{2}, Shape(13, 1)}), "validation.seq_len is 12"}}) {
    const Strings task{"validation.enable=true", "validation.tasks=" + dir.write("bad.jsonl", content).string()};
    EXPECT_TRUE(throws([&] { TestRun(tiny_config("cpu", task)); }, {"bad.jsonl", message}));
  }
  const std::string twins = "validation.sets=[{name: a, dataset_path: x}, {name: a, dataset_path: y}]";
  EXPECT_TRUE(throws([&] { Options(tiny_config("cpu", {twins})); }, {"sets[1].name", "another set"}));
}

}  // namespace
}  // namespace rhea::test
