#pragma once

#include "rhea/framework/inference/task.h"
#include "rhea/framework/inference/validation_set.h"
#include "rhea/framework/job/monitoring.h"

namespace rhea {

/// All the sets and tasks of the section `validation`. Their results are the same on any mesh.
class Evaluation {
 public:
  /// Throws InputError for a file that cannot be used.
  Evaluation(const ValidationOptions& options, const EvaluationSetup& setup);

  /// Every rank must call it, and gets the results. They are empty if it was cut short.
  EvaluationResults run(const EvaluatedModel& model) const;

  const std::vector<ValidationSet>& sets() const { return sets_; }
  const std::vector<Task>& tasks() const { return tasks_; }

  /// The keys that run() may give.
  Strings metric_names() const;

  std::vector<const CorpusSource*> corpora() const;
  bool marks_documents() const;

 private:
  std::vector<ValidationSet> sets_;
  std::vector<Task> tasks_;
};

/// For the console: a line for each set and task among these metrics.
Strings evaluation_lines(const StepMetrics::Values& metrics);

}  // namespace rhea
