#include "rhea/framework/inference/evaluation.h"

#include "rhea/framework/data/file_search.h"

namespace rhea {

Evaluation::Evaluation(const ValidationOptions& options, const EvaluationSetup& setup) {
  if (options.data.kind == DataOptions::Kind::kRandom || !options.data.parts.empty())
    sets_.emplace_back("", options.data, options.steps, setup);
  for (const auto& [name, data] : options.sets) sets_.emplace_back(name, data, options.steps, setup);
  for (const fs::path& path : expand_paths(options.tasks)) {
    const std::string name = tasks_.emplace_back(path, setup).name();
    if (std::ranges::count(tasks_, name, &Task::name) > 1)
      throw InputError("validation.tasks has two files with the name ", quote(name), ". Rename one.");
  }
}

EvaluationResults Evaluation::run(const EvaluatedModel& model) const {
  EvaluationResults results;
  const auto evaluate = [&](const auto& part) { return part.evaluate(model, results); };
  return std::ranges::all_of(sets_, evaluate) && std::ranges::all_of(tasks_, evaluate) ? results : EvaluationResults();
}

Strings Evaluation::metric_names() const {
  Strings names;
  for (const ValidationSet& set : sets_) {
    for (const char* metric : {"val_loss", "val_bpb"}) names.push_back(metric + set.suffix());
  }
  for (const Task& task : tasks_) {
    for (const char* metric : {"acc/", "acc_norm/", "perplexity/"}) names.push_back(metric + task.name());
  }
  return names;
}

std::vector<const CorpusSource*> Evaluation::corpora() const {
  std::vector<const CorpusSource*> all;
  for (const ValidationSet& set : sets_) std::ranges::copy(set.source().corpora(), std::back_inserter(all));
  return all;
}

bool Evaluation::marks_documents() const {
  return std::ranges::any_of(sets_, [](const ValidationSet& set) { return set.source().marks_documents(); });
}

Strings evaluation_lines(const StepMetrics::Values& metrics) {
  Strings lines;
  for (const auto& [key, value] : metrics) {
    const std::string metric = key.substr(0, key.find('/'));
    const std::string text = str(metric, " ", fixed(value, 4));
    if (metric == "val_loss" || metric == "acc") {
      lines.push_back(key == metric ? text : str(key.substr(metric.size() + 1), ": ", text));
    } else if (!lines.empty() && (metric == "val_bpb" || metric == "acc_norm" || metric == "perplexity")) {
      lines.back() += "  " + text;
    }
  }
  return lines;
}

}  // namespace rhea
