#include "rhea/framework/inference/validation_set.h"

#include <ATen/ATen.h>

#include <numbers>

#include "rhea/framework/base/error.h"
#include "rhea/framework/inference/corpus_text.h"

namespace rhea {
namespace {

/// The first samples of some sources, one source after the other. Later samples have no targets, so that all ranks can
/// take the same number of passes.
class Excerpt final : public DataSource {
 public:
  void append(std::shared_ptr<DataSource> source, int64_t samples) {
    parts_.emplace_back(std::move(source), samples);
    size_ += samples;
  }

  void read(int64_t sample, std::span<int64_t> tokens, std::span<int64_t> labels) const override {
    for (const auto& [source, samples] : parts_) {
      if (sample < samples) return source->read(sample, tokens, labels);
      sample -= samples;
    }
    std::ranges::fill(tokens, 0);
    std::ranges::fill(labels, kIgnoredLabel);
  }

  std::string summary() const override { return "the validation data"; }
  std::optional<int64_t> epoch_size() const override { return size_; }

  std::vector<const CorpusSource*> corpora() const override {
    std::vector<const CorpusSource*> all;
    for (const auto& part : parts_) std::ranges::copy(part.first->corpora(), std::back_inserter(all));
    return all;
  }

 private:
  std::vector<std::pair<std::shared_ptr<DataSource>, int64_t>> parts_;
  int64_t size_ = 0;
};

/// The first sample usually has one.
void require_a_target(const DataSource& source, int64_t length, const std::string& name) {
  Shape tokens(length);
  Shape labels(length);
  for (int64_t sample = 0; sample < source.epoch_size(); ++sample) {
    source.read(sample, tokens, labels);
    if (std::ranges::max(labels) >= 0) return;
  }
  throw InputError("the validation data ", name, name.empty() ? "" : " ", "has no target that its masks leave in");
}

/// A run's token files all have one tokenizer, so the first tells.
std::vector<HfTokenizer::Spelling> spellings_in(const DataSource& source, const EvaluationSetup& setup) {
  const std::vector<const CorpusSource*> corpora = source.corpora();
  const auto is_text = [](const CorpusSource* corpus) { return corpus->stream().files()[0].is_text(); };
  if (corpora.empty() || std::ranges::count(corpora, !is_text(corpora[0]), is_text) > 0) return {};
  std::vector<HfTokenizer::Spelling> spellings = spellings_of(*corpora[0], setup.assets);
  if (!spellings.empty()) spellings.resize(setup.vocab_size);
  return spellings;
}

/// The bytes of text that a label stands for. A text starts after a special token.
int64_t text_bytes(const HfTokenizer::Spelling& label, const HfTokenizer::Spelling& before) {
  return label.is_special ? 0 : std::ssize(label.bytes) - (label.loses_space && before.is_special ? 1 : 0);
}

}  // namespace

ValidationSet::ValidationSet(const std::string& name, const DataOptions& data, int64_t steps,
                             const EvaluationSetup& setup)
    : suffix_(name.empty() ? "" : "/" + name), pass_(setup.pass), vocab_size_(setup.vocab_size) {
  const auto excerpt = std::make_shared<Excerpt>();
  const auto append = [&](const DataOptions& options, int64_t most) {
    const auto source = open_data(options, pass_.length, vocab_size_, ~setup.seed);
    excerpt->append(source, std::min(most, source->epoch_size().value_or(most)));
  };
  if (steps > 0) append(data, steps * setup.samples_per_step);
  for (size_t i = 0; steps < 0 && i < data.parts.size(); ++i) {
    DataOptions single = data;
    single.parts = {data.parts[i]};
    append(single, INT64_MAX);
  }
  source_ = excerpt;
  require_a_target(*source_, pass_.length, name);
  spellings_ = spellings_in(*source_, setup);
}

bool ValidationSet::evaluate(const EvaluatedModel& model, EvaluationResults& results) const {
  const ParallelDims& dims = model.context.dims;
  const at::Device device = model.context.device;
  Loader loader(source_, pass_, dims.batch, vocab_size_, device);
  const Tensor loss = at::zeros({1}, at::TensorOptions(device).dtype(at::kDouble));
  double targets = 0;
  double bytes = 0;
  const bool counts = dims.tp.rank() == 0 && dims.cp.rank() == 0 && dims.pp.rank() == 0;  // The others have copies.
  for (int64_t first = 0; first < source_->epoch_size(); first += pass_.size * dims.batch.size()) {
    Tensor batch;
    if (!model.read([&] { batch = loader.load(first).squeeze(1); })) return false;
    const auto* tokens = batch[0].const_data_ptr<int64_t>();
    for (const int64_t label : std::span(batch[1].const_data_ptr<int64_t>(), counts ? batch[1].numel() : 0)) {
      const int64_t token = *tokens++;
      if (label < 0) continue;
      ++targets;
      if (!spellings_.empty()) bytes += static_cast<double>(text_bytes(spellings_[label], spellings_[token]));
    }
    batch = batch.to(device, /*non_blocking=*/true);
    loss.add_(model.loss(batch[0], batch[1]));
  }
  const Tensor totals = at::cat({loss, at::tensor({targets, bytes}, loss.options())});
  dims.world.all_reduce(totals);
  const auto total = [&](int place) { return totals[place].item<double>(); };
  results.metrics.emplace_back("val_loss" + suffix_, total(0) / total(1));
  if (total(2) > 0) results.metrics.emplace_back("val_bpb" + suffix_, total(0) / total(2) / std::numbers::ln2);
  return true;
}

}  // namespace rhea
