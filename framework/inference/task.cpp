#include "rhea/framework/inference/task.h"

#include <ATen/ATen.h>

#include <numeric>
#include <set>

#include "rhea/framework/base/plugin.h"

namespace rhea {

// The first line describes the file, and each other one is an item.
Task::Task(const fs::path& path, const EvaluationSetup& setup) : name_(path.stem()), pass_(setup.pass) {
  const Strings lines = split(read_text(path, INT32_MAX), '\n');
  const Json header = Json::parse(lines.empty() ? "" : lines[0], nullptr, /*allow_exceptions=*/false);
  if (!header.is_object() || header.value("format", Json()) != "rhea task 1") {
    throw InputError(path.string(), " is not a prepared task. Tokenize it with ", prepare_task_command(), " FILE ",
                     "--tokenizer TOKENIZER --output TASK, and name that output in validation.tasks.");
  }
  for (size_t i = 1; i < lines.size(); ++i) {
    if (lines[i].empty()) continue;
    naming_source(str(path.string(), ", line ", i + 1), [&] { add_item(parse_json(lines[i]), setup.vocab_size); });
  }
  naming_source(path, [&] {
    record_ = TokenizerRecord::parse(header, path);
    if (items_.empty() || header.at("items") != items_.size())
      throw InputError("it has ", items_.size(), " of its ", header.at("items").dump(), " items");
  });
  std::ranges::stable_sort(rows_, std::greater(), &Row::length);
}

void Task::add_item(const Json& line, int64_t vocab_size) {
  const Item& item =
      items_.emplace_back(Item{line.at("context"), line.at("choices"), line.at("characters"), line.at("answer")});
  if (item.answer >= item.choices.size() || item.characters.size() != item.choices.size())
    throw InputError("its answer, choices and characters do not agree");
  const auto check = [&](const Shape& ids) {
    if (ids.empty()) throw InputError("its context or one of its choices has no tokens");
    if (std::ranges::min(ids) < 0 || std::ranges::max(ids) >= vocab_size)
      throw InputError("it has an id outside model.vocab_size ", vocab_size);
  };
  check(item.context);
  for (size_t choice = 0; const Shape& ids : item.choices) {
    check(ids);
    if (std::ssize(ids) > pass_.length)
      throw InputError("a choice has ", ids.size(), " tokens, but validation.seq_len is ", pass_.length);
    rows_.push_back({items_.size() - 1, choice++, std::ssize(item.context) + std::ssize(ids) - 1});
  }
}

int64_t Task::truncated() const {
  std::set<size_t> items;
  for (const Row& row : rows_) {
    if (row.length > pass_.length) items.insert(row.item);
  }
  return std::ssize(items);
}

/// Tokens and labels, [2, size, length]. Padding comes last, where the causal mask hides it.
Tensor Task::batch_of(std::span<const Row> rows, int64_t size, int64_t length) const {
  const Tensor batch = at::zeros({2, size, length}, at::kLong);
  batch[1].fill_(kIgnoredLabel);
  for (int64_t place = 0; const Row& row : rows) {
    const Shape& choice = items_[row.item].choices[row.choice];
    Shape ids = items_[row.item].context;
    ids.insert(ids.end(), choice.begin(), choice.end() - 1);
    const int64_t kept = std::min(row.length, length);
    std::ranges::copy(std::span(ids).last(kept), batch[0][place].data_ptr<int64_t>());
    std::ranges::copy(choice, batch[1][place++].data_ptr<int64_t>() + kept - choice.size());
  }
  return batch;
}

// A pass has as many tokens as one of validation, in as many rows as fit.
bool Task::evaluate(const EvaluatedModel& model, EvaluationResults& results) const {
  constexpr int64_t kLengthStep = 32;  // Kernels are planned for each length, so there should be few.
  const ParallelDims& dims = model.context.dims;
  const int64_t multiple = std::lcm(kLengthStep, 2 * dims.cp.size() * dims.tp.size());
  const int64_t count = std::ssize(rows_);
  const Tensor scores = at::zeros({count, 2}, model.context.options().dtype(at::kDouble));
  for (int64_t first = 0; first < count;) {
    const int64_t length = std::min(round_up(rows_[first].length, multiple), pass_.length);
    const int64_t size = length % multiple != 0
                             ? pass_.size
                             : std::min(pass_.size * pass_.length / length, ceil_div(count - first, dims.batch.size()));
    const int64_t own_first = std::min(first + dims.batch.rank() * size, count);
    const int64_t own_rows = std::min(size, count - own_first);
    Tensor batch;
    if (!model.read([&] { batch = batch_of(std::span(rows_).subspan(own_first, own_rows), size, length); }))
      return false;
    batch = batch.to(model.context.device);
    scores.narrow(0, own_first, own_rows) =
        model.scores(batch[0], batch[1]).sum(1, false, at::kDouble).narrow(0, 0, own_rows);
    first += size * dims.batch.size();
  }
  dims.world.all_reduce(scores);
  summarise(scores.cpu(), results);
  return true;
}

/// scores: for each row, its choice's log-likelihood, and how many of its tokens were not the likeliest.
void Task::summarise(const Tensor& scores, EvaluationResults& results) const {
  auto& likelihoods = results.log_likelihoods[name_];
  for (const Item& item : items_) likelihoods.emplace_back(item.choices.size());
  double exact = 0;
  for (const auto* score = scores.const_data_ptr<double>(); const Row& row : rows_) {
    likelihoods[row.item][row.choice] = score[0];
    exact += score[1] == 0 ? 1 : 0;
    score += 2;
  }
  const auto report = [&](const char* metric, double value) {
    results.metrics.emplace_back(str(metric, "/", name_), scores.isfinite().all().item<bool>() ? value : NAN);
  };
  const auto count = static_cast<double>(items_.size());
  if (rows_.size() == items_.size()) {  // Completions.
    report("acc", exact / count);
    return report("perplexity", std::exp(-scores.select(1, 0).mean().item<double>()));
  }
  for (const bool per_character : {false, true}) {
    double right = 0;
    for (size_t i = 0; i < items_.size(); ++i) {
      std::vector<double> values = likelihoods[i];
      if (per_character) std::ranges::transform(values, items_[i].characters, values.begin(), std::divides());
      right += std::ranges::max_element(values) == values.begin() + static_cast<int64_t>(items_[i].answer) ? 1 : 0;
    }
    report(per_character ? "acc_norm" : "acc", right / count);
  }
}

}  // namespace rhea
