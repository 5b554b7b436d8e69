#include "rhea/framework/train/callbacks/validator.h"

#include <ATen/ATen.h>

#include "rhea/framework/train/trainer.h"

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
void require_a_target(const DataSource& source, int64_t length) {
  Shape tokens(length);
  Shape labels(length);
  for (int64_t sample = 0; sample < source.epoch_size(); ++sample) {
    source.read(sample, tokens, labels);
    if (std::ranges::max(labels) >= 0) return;
  }
  throw InputError("the validation data has no target that its masks leave in");
}

}  // namespace

void ValidationOptions::describe(Schema& s) {
  constexpr int kMost = 1 << 24;
  s.field("enable", enable, "Log `val_loss`");
  data.describe(s);
  const bool is_random = data.kind == DataOptions::Kind::kRandom;
  s.require(!enable || is_random || !data.parts.empty(), "dataset_path", "is not set");
  s.field("local_batch_size", local_batch_size, "Sequences in one pass of a rank; null means as in training")
      .between(1, kMost);
  s.field("seq_len", seq_len, "Tokens in a sequence; null means as in training").between(1, kMost);
  s.field("freq", freq, "Validate every this many steps, and at the last").at_least(1);
  s.field("steps", steps, "Take this many of training's global batches; -1 takes every token once").between(-1, kMost);
  s.require(steps > 0 || (steps < 0 && !is_random), "steps", "must be at least 1",
            is_random ? " for random data" : ", or -1");
}

Validator::Validator(const ValidationOptions& options, const BatchPlan& pass, int64_t samples_per_step,
                     int64_t vocab_size, uint64_t seed)
    : pass_(pass) {
  const auto excerpt = std::make_shared<Excerpt>();
  const auto append = [&](const DataOptions& data, int64_t most) {
    const auto source = open_data(data, pass.length, vocab_size, ~seed);
    excerpt->append(source, std::min(most, source->epoch_size().value_or(most)));
  };
  if (options.steps > 0) append(options.data, options.steps * samples_per_step);
  for (size_t i = 0; options.steps < 0 && i < options.data.parts.size(); ++i) {
    DataOptions single = options.data;
    single.parts = {options.data.parts[i]};
    append(single, INT64_MAX);
  }
  source_ = excerpt;
  require_a_target(*source_, pass.length);
}

void Validator::after_step(Trainer& trainer) {
  const Options& options = trainer.options();
  const int64_t step = trainer.steps_taken();
  if (step % options.validation.freq != 0 && step != options.training.steps) return;

  const Context& context = trainer.model().context();
  const ParallelDims& dims = trainer.dims();
  Loader loader(source_, pass_, dims.batch, trainer.model().head().vocab_size(), context.device);
  const Tensor totals = at::zeros({2}, context.options().dtype(at::kDouble));
  bool is_cut_short = false;
  trainer.with_evaluated_weights([&] {
    for (int64_t first = 0; first < source_->epoch_size(); first += pass_.size * dims.batch.size()) {
      Tensor batch;
      trainer.defer_errors([&] { batch = loader.load(first); });
      is_cut_short = !trainer.may_go_on();
      if (is_cut_short) return;
      batch = batch.to(context.device, /*non_blocking=*/true).squeeze(1);
      totals[0] += trainer.evaluate(batch[0], batch[1]);
      if (dims.tp.rank() == 0 && dims.cp.rank() == 0 && dims.pp.rank() == 0) totals[1] += (batch[1] >= 0).sum();
    }
  });
  if (is_cut_short) return;
  dims.world.all_reduce(totals);
  trainer.report("val_loss", (totals[0] / totals[1]).item<double>());
}

}  // namespace rhea
