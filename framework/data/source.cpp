#include "rhea/framework/data/source.h"

#include <bit>

#include "rhea/framework/base/error.h"
#include "rhea/framework/data/corpus.h"
#include "rhea/framework/data/mixture.h"
#include "rhea/kernels/random/counter.h"

namespace rhea {
namespace {

class RandomSource final : public DataSource {
 public:
  RandomSource(int64_t vocab_size, uint64_t seed) : vocab_size_(vocab_size), key_(random_key(seed, "tokens")) {}

  void read(int64_t sample, std::span<int64_t> tokens, std::span<int64_t> labels) const override {
    const uint64_t key = random_bits(key_, sample);
    const auto draw = [&](size_t i) { return static_cast<int64_t>(random_bits(key, i) % vocab_size_); };
    for (size_t i = 0; i < tokens.size(); ++i) {
      tokens[i] = i == 0 ? draw(0) : labels[i - 1];
      labels[i] = draw(i + 1);
    }
  }

  std::string summary() const override { return "uniform random tokens"; }

 private:
  uint64_t vocab_size_, key_;
};

void describe_format(Schema& s, TokenFormat& format) {
  s.choice("dataset_format", format,
           {{"auto", TokenFormat::kAuto},
            {"text", TokenFormat::kText},
            {"llmc", TokenFormat::kLlmC},
            {"llmq", TokenFormat::kLlmq},
            {"npy", TokenFormat::kNpy},
            {"uint16", TokenFormat::kUint16},
            {"uint32", TokenFormat::kUint32}},
           "`auto` recognises llm.c, llmq, Megatron and datatrove files, .npy and text (read as bytes); bare ids need "
           "their width");
}

}  // namespace

bool DataSource::marks_documents() const {
  return std::ranges::any_of(corpora(), [](const CorpusSource* corpus) { return corpus->packing().has_value(); });
}

void DataOptions::describe(Schema& s) {
  constexpr std::string_view kPathHelp =
      "Files, folders or globs (`**` descends), read as one stream, or a list of `{path, weight}` to mix; a leading "
      "`$CONFIG_DIR` is "
      "the config file's folder";
  s.choice("dataset", kind, {{"files", Kind::kFiles}, {"random", Kind::kRandom}},
           "`files` reads dataset_path; `random` draws uniform tokens, for benchmarks");
  Part plain;
  describe_format(s, plain.format);
  if (!s.has_sections("dataset_path")) {
    s.path("dataset_path", plain.paths, kPathHelp);
    if (!plain.paths.empty()) parts = {plain};
    return;
  }
  s.list("dataset_path", kPathHelp, [&](Schema& entry) {
    Part& part = parts.emplace_back(plain);
    entry.path("path", part.paths, "Files, folders or globs");
    entry.require(!part.paths.empty(), "path", "is not set");
    entry.field("weight", part.weight, "Its share of the samples, over the sum of the weights").above(0).below(1e30);
    describe_format(entry, part.format);
  });
}

std::shared_ptr<DataSource> open_data(const DataOptions& options, int64_t length, int64_t vocab_size, uint64_t seed) {
  if (options.kind == DataOptions::Kind::kRandom) return std::make_shared<RandomSource>(vocab_size, seed);
  if (options.parts.empty())
    throw InputError("training.dataset_path is not set. Name a text or token file, a folder or a glob.");
  std::vector<Ingredient> ingredients;
  for (const DataOptions::Part& part : options.parts) {
    const auto corpus = std::make_shared<CorpusSource>(options, ingredients.size(), length, vocab_size, seed);
    ingredients.push_back({entry_name(part.paths), corpus, part.weight});
  }
  return mix(std::move(ingredients));
}

int64_t shuffled(int64_t index, int64_t size, uint64_t key) {
  // A Feistel network permutes a range of under 4 * size numbers; applied until the result fits, it permutes [0, size).
  constexpr int kRounds = 8;
  const auto half_bits = (std::bit_width(static_cast<uint64_t>(size - 1)) + 1) / 2;
  const uint64_t mask = (uint64_t{1} << half_bits) - 1;
  auto place = static_cast<uint64_t>(index);
  do {
    for (int round = 0; round < kRounds; ++round) {
      const uint64_t low = place & mask;
      place = (low << half_bits) | (((place >> half_bits) ^ random_bits(key, low * kRounds + round)) & mask);
    }
  } while (place >= static_cast<uint64_t>(size));
  return static_cast<int64_t>(place);
}

}  // namespace rhea
