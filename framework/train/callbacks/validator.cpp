#include "rhea/framework/train/callbacks/validator.h"

#include "rhea/framework/train/evaluation/evaluation.h"
#include "rhea/framework/train/trainer.h"

namespace rhea {

void ValidationOptions::describe(Schema& s) {
  constexpr int kMost = 1 << 24;
  s.field("enable", enable, "Log `val_loss`, and the scores of any sets and tasks");
  data.describe(s);
  bool is_random = data.kind == DataOptions::Kind::kRandom;
  s.list("sets", "Further sets, each with a `name` and the three keys above", [&](Schema& entry) {
    auto& [name, set] = sets.emplace_back("", DataOptions{.shuffle = false, .keep_tail = true});
    entry.field("name", name, "For the log");
    entry.require(!name.empty(), "name", "is not set");
    entry.require(std::ranges::count(sets, name, &decltype(sets)::value_type::first) == 1, "name",
                  "is that of another set");
    set.describe(entry);
    entry.require(set.kind == DataOptions::Kind::kRandom || !set.parts.empty(), "dataset_path", "is not set");
    is_random |= set.kind == DataOptions::Kind::kRandom;
  });
  s.path("tasks", tasks, "Files from scripts/prepare_task.py, or their folder; a task has its file's name");
  s.require(!enable || is_random || !data.parts.empty() || !sets.empty() || !tasks.empty(), "dataset_path",
            "is not set");
  s.field("local_batch_size", local_batch_size, "Sequences in one pass of a rank; null means as in training")
      .between(1, kMost);
  s.field("seq_len", seq_len, "Tokens in a sequence; null means as in training").between(1, kMost);
  s.field("freq", freq, "Validate every this many steps, and at the last").at_least(1);
  s.field("steps", steps, "Take this many of training's global batches; -1 takes every token once").between(-1, kMost);
  s.require(steps > 0 || (steps < 0 && !is_random), "steps", "must be at least 1",
            is_random ? " for random data" : ", or -1");
}

Validator::Validator(const ValidationOptions& options, const BatchPlan& pass, int64_t samples_per_step,
                     int64_t vocab_size, uint64_t seed, const std::string& assets)
    : evaluation_(
          std::make_shared<Evaluation>(options, EvaluationSetup{pass, samples_per_step, vocab_size, seed, assets})) {}

const DataSource& Validator::source() const { return evaluation_->sets().at(0).source(); }

bool Validator::validate(Trainer& trainer) const {
  const EvaluatedModel model{.context = trainer.model().context(),
                             .loss = std::bind_front(&Trainer::evaluate, &trainer),
                             .scores = std::bind_front(&Trainer::score, &trainer),
                             .read = [&](const std::function<void()>& reading) {
                               trainer.defer_errors(reading);
                               return trainer.may_go_on();
                             }};
  EvaluationResults results;
  trainer.with_evaluated_weights([&] { results = evaluation_->run(model); });
  for (const auto& [key, value] : results.metrics) trainer.report(key, value);
  return !results.metrics.empty();
}

}  // namespace rhea
