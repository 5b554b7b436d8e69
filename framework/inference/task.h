#pragma once

#include "rhea/framework/data/tokenizer_record.h"
#include "rhea/framework/inference/evaluated_model.h"

namespace rhea {

/// A multiple-choice or completion task, as scripts/prepare_task.py writes it. It is scored as lm-eval scores it.
class Task {
 public:
  /// Throws InputError, naming the file.
  Task(const fs::path& path, const EvaluationSetup& setup);

  /// Returns false if it was cut short.
  bool evaluate(const EvaluatedModel& model, EvaluationResults& results) const;

  const std::string& name() const { return name_; }
  const TokenizerRecord& record() const { return record_; }

  int64_t size() const { return std::ssize(items_); }

  /// How many items lose the start of their context, because they do not fit in a sequence.
  int64_t truncated() const;

 private:
  struct Item {
    Shape context;
    std::vector<Shape> choices;      // A completion has one.
    std::vector<double> characters;  // In each choice.
    size_t answer;
  };

  /// One choice after its context, which is one row of a pass.
  struct Row {
    size_t item, choice;
    int64_t length;  // Its last token is only a label, and does not count.
  };

  void add_item(const Json& line, int64_t vocab_size);
  Tensor batch_of(std::span<const Row> rows, int64_t size, int64_t length) const;
  void summarise(const Tensor& scores, EvaluationResults& results) const;

  std::string name_;
  BatchPlan pass_;
  TokenizerRecord record_;
  std::vector<Item> items_;
  std::vector<Row> rows_;  // From the longest to the shortest, so that a pass has little padding.
};

}  // namespace rhea
