// rhea data: the documents that a step of a run was trained on, or will be.
#include <iostream>

#include "commands.h"
#include "rhea/framework/checkpoint/folder.h"
#include "rhea/framework/data/tokenizer_record.h"
#include "rhea/framework/inference/corpus_text.h"
#include "rhea/framework/train/data_progress.h"
#include "rhea/framework/train/starting_point.h"

namespace rhea::cli {
namespace {

/// Prints one corpus's tokens, with a line for each document or part of one.
class DocumentPrinter {
 public:
  DocumentPrinter(const CorpusSource& corpus, const Options& options, int64_t characters)
      : stream_(corpus.stream()),
        spellings_(spellings_of(corpus, options.model.hf_assets_path)),
        characters_(characters) {
    if (corpus.packing()) return;  // Each of its ranges is one document.
    documents_ = options.training.documents;
    const auto record = TokenizerRecord::read(fs::path(stream_.files()[0].path()).parent_path());
    if (!documents_.separator && record) documents_ = {.separator = record->eos_token_id};
  }

  void print(const TokenRange& range) const {
    Shape ids(range.count);
    stream_.read(range.first, ids);
    for (int64_t first = 0, end = 1; end <= range.count; ++end) {
      if (end < range.count && stream_.place_of(range.first + end).second > 0 &&
          ids[documents_.separator_opens ? end : end - 1] != documents_.separator)
        continue;
      const auto [file, offset] = stream_.place_of(range.first + first);
      std::cout << "  " << file->path() << ", tokens " << offset << " to " << offset + end - first - 1 << ": "
                << text_of(std::span(ids).subspan(first, end - first)) << '\n';
      first = end;
    }
  }

 private:
  /// As a JSON string, so that it stays on one line and cannot steer the terminal.
  std::string text_of(std::span<const int64_t> ids) const {
    std::string text;
    for (; !ids.empty() && (characters_ == 0 || std::ssize(text) < characters_); ids = ids.subspan(1))
      text += ids[0] < std::ssize(spellings_) ? spellings_[ids[0]].bytes : str(text.empty() ? "" : " ", ids[0]);
    return Json(text).dump(-1, ' ', false, Json::error_handler_t::replace) + (ids.empty() ? "" : "...");
  }

  const TokenStream& stream_;
  std::vector<HfTokenizer::Spelling> spellings_;
  int64_t characters_;
  DocumentOptions documents_;
};

/// The first checkpoint that has taken the step, since it knows the options and the mesh of that time. Else the last.
std::optional<CheckpointReader> checkpoint_near(int64_t step, const Options& options) {
  const CheckpointFolder folder(options.checkpoint_folder());
  if (folder.steps().empty()) return std::nullopt;
  return open_despite_pruning([&] {
    const Shape saved = folder.steps_up_to_current(options.checkpoint.load_step);
    return folder.of_step(*std::lower_bound(saved.begin(), saved.end() - 1, step));
  });
}

}  // namespace

void show_data(Config config) {
  int64_t step = 0;
  int64_t characters = 200;
  std::optional<int64_t> world_size;
  take_arguments(config, [&](Schema& s) {
    s.field("step", step, "Counted from 1, as in the log").between(0, INT32_MAX);
    s.field("characters", characters, "About how much of each document to show; 0 is all").at_least(0);
    s.field("world_size", world_size, "The run's ranks, if it has no checkpoint").between(1, 1 << 24);
  });
  if (step == 0)
    throw InputError("--step must name a step, as in rhea data --job.config_file=outputs/run/config.yaml --step=120");
  Options options(config);
  options.require_ready();
  const std::optional<CheckpointReader> checkpoint = checkpoint_near(step, options);
  const Progress known = checkpoint ? checkpoint->manifest().progress : Progress();
  if (checkpoint && step <= known.step) {
    options.training = Schema::read_known<TrainingOptions>(checkpoint->config().at("training"));
    options.parallelism = Schema::read_known<ParallelismOptions>(checkpoint->config().at("parallelism"));
    options.debug = Schema::read_known<DebugOptions>(checkpoint->config().at("debug"));
  }
  if (options.training.data.kind == DataOptions::Kind::kRandom) throw InputError("this run's tokens are random");
  int64_t& batch = options.training.global_batch_size;
  if (batch < 0 && checkpoint) batch = batch_size_of(*checkpoint);
  if (batch < 0 && !world_size)
    throw InputError(
        "the run has no checkpoint, and its batch follows its ranks. Give their number with --world_size.");
  if (batch < 0)
    batch = options.samples_at(INT64_MAX, ParallelDims(options.parallelism, static_cast<int>(*world_size), 0));

  const ParallelDims dims;  // Any mesh has the same samples.
  options.training.local_batch_size = 1;
  const auto data = open_data(options.training.data, options.training.seq_len, INT64_MAX, options.data_seed());
  if (checkpoint) DataProgress(*data).resume(*checkpoint, *console_logger());
  const auto used_by = [&](int64_t any) {
    return options.samples_skipped_at(any, dims) + options.samples_at(any, dims);
  };
  int64_t end = known.samples;
  for (int64_t later = known.step + 1; later <= step; ++later) end += used_by(later);
  for (int64_t later = step + 1; later <= known.step; ++later) end -= used_by(later);

  const int64_t count = options.samples_at(step, dims);
  const auto is_before_start = [](const DataBookmark& bookmark) { return bookmark.next < 0; };
  if (end < count || std::ranges::any_of(data->bookmarks(end - count), is_before_start))
    throw InputError("the data or the batch has changed between step ", step, " and the checkpoint of step ",
                     known.step);
  std::map<const CorpusSource*, DocumentPrinter> printers;
  for (int64_t i = 0; i < count; ++i) {
    std::cout << "Step " << step << ", sequence " << i + 1 << " of " << count << '\n';
    const auto [corpus, ranges] = data->origin_of(end - count + i);
    const DocumentPrinter& printer = printers.try_emplace(corpus, *corpus, options, characters).first->second;
    for (const TokenRange& range : ranges) printer.print(range);
  }
}

}  // namespace rhea::cli
