// Indexed and masked files, mixtures, and document boundaries.
#include <fstream>
#include <numeric>

#include "rhea/framework/data/documents.h"
#include "rhea/framework/job/step.h"
#include "support/formulas.h"
#include "support/token_files.h"

namespace rhea::test {
namespace {

std::shared_ptr<DataSource> open_paths(const std::string& paths, int64_t length) {
  const Options options(Config().set("training.dataset_path", paths).set("training.shuffle", "false"));
  return open_data(options.training.data, length, 1000, 0);
}

Shape labels_of(const DataSource& source, int64_t sample, int64_t length) {
  Shape tokens(length);
  Shape labels(length);
  source.read(sample, tokens, labels);
  return labels;
}

TEST(Corpus, AMegatronPairIsFoundByAnyOfItsNames) {
  const TempDir dir;
  dir.write("a.b_text.bin", bytes_of<int32_t>({1, 2, 3, 4, 5}));
  dir.write("a.b_text.idx", megatron_index(4, 4, {2, 3}));
  for (const char* name : {"", "a.b_text", "a.b_text.idx", "a.b_text.bin", "*"}) {
    const auto source = open_paths(dir.path() / name, 4);
    EXPECT_EQ(source->summary(), "5 tokens in 1 file") << name;
    EXPECT_EQ(labels_of(*source, 0, 4), (Shape{2, 3, 4, 5}));
  }
  dir.write("a.b_text.bin", bytes_of<int32_t>({1, 2, 3, 4}));
  EXPECT_TRUE(throws([&] { open_paths(dir.path(), 2); }, {"a.b_text.idx", "cut short"}));
  dir.write("a.b_text.idx", megatron_index(7, 4, {4}));
  EXPECT_TRUE(throws([&] { open_paths(dir.path(), 2); }, {"type code 7"}));
}

TEST(Corpus, ATrillionTokensOpenWithoutBeingRead) {
  const TempDir dir;
  constexpr int64_t kSequences = 1'000'000'000;
  constexpr int64_t kBytes = 2000 * kSequences;
  std::ofstream(dir.path() / "huge.bin").seekp(kBytes - 4) << bytes_of<uint16_t>({7, 8});
  std::ofstream index(dir.path() / "huge.idx");
  index << megatron_index(8, 2, {}).substr(0, 18) << to_bytes(kSequences) << to_bytes(0L);
  index.seekp(34 + 4 * (kSequences - 1)) << to_bytes(1000);
  index.seekp(34 + 12 * kSequences - 8) << to_bytes(kBytes - 2000) << std::flush;
  const double before = peak_memory(at::kCPU).allocated_bytes;
  const auto source = open_paths(dir.path(), 1);
  EXPECT_EQ(source->summary(), "1,000,000,000,000 tokens in 1 file");
  EXPECT_EQ(labels_of(*source, kBytes / 2 - 2, 1), Shape{8});
  EXPECT_LT(peak_memory(at::kCPU).allocated_bytes - before, 200e6);
}

TEST(Corpus, MoreFilesThanLinuxCanMapAreReadAndOneThatIsCutShortIsNamed) {
  const TempDir dir;
  const fs::path first = dir.write("first", "abcde");
  const fs::path other = dir.write("other", "fghij");
  Strings paths(70'000, other);
  paths[0] = first;
  const auto source = open_data({.parts = {{paths}}, .shuffle = false}, 4, 1000, 0);
  EXPECT_EQ(labels_of(*source, 0, 4), (Shape{'b', 'c', 'd', 'e'}));
  EXPECT_EQ(labels_of(*source, 80'001, 4), (Shape{'f', 'g', 'h', 'i'}));
  for (const fs::path& path : {first, other}) fs::resize_file(path, 1);
  EXPECT_TRUE(throws([&] { labels_of(*source, 0, 4); }, {"first is cut short"}));
  EXPECT_TRUE(throws([&] { labels_of(*source, 80'001, 4); }, {"other is cut short"}));
}

TEST(Corpus, AMaskIsFoundAmongManyFiles) {
  const TempDir dir;
  for (int i = 100; i < 300; ++i) dir.write(str("a[1]/", i, ".txt"), "abcd");
  dir.write("a[1]/250.txt.mask", std::string("\1\1\0\1", 4));
  const auto source = open_data({.parts = {{{dir.path() / "a[1]"}}}, .shuffle = false}, 4, 1000, 0);
  EXPECT_EQ(labels_of(*source, 149, 4), (Shape{'b', 'c', 'd', 'a'}));
  EXPECT_EQ(labels_of(*source, 150, 4), (Shape{'b', kIgnoredLabel, 'd', 'a'}));
}

TEST(Corpus, IdsOfAnotherWidthAndSideFilesAreNotTakenForTokens) {
  const TempDir dir;
  const auto open_narrow = [](const fs::path& path) {
    return open_data({.parts = {{{path}, TokenFormat::kUint16}}}, 4, 1000, 0);
  };
  std::vector<uint32_t> ids(100);
  std::iota(ids.begin(), ids.end(), 500);
  EXPECT_TRUE(throws([&] { open_narrow(dir.write("wide", bytes_of(ids))); }, {"wide", "uint32"}));
  const fs::path widest = dir.write("widest", bytes_of(Shape(ids.begin(), ids.end())));
  EXPECT_TRUE(
      throws([&] { open_data({.parts = {{{widest}, TokenFormat::kUint32}}}, 4, 1000, 0); }, {"widest", "64 bits"}));
  EXPECT_TRUE(throws([&] { open_narrow(dir.write("meta.pkl", bytes_of<uint16_t>({128, 4, 9, 0, 7, 46}))); },
                     {"meta.pkl", "*.bin"}));
  std::vector<uint16_t> few_symbols;  // Every pair of eight.
  for (uint16_t pair = 0; pair < 64; ++pair)
    few_symbols.insert(few_symbols.end(), {static_cast<uint16_t>(pair / 8), static_cast<uint16_t>(pair % 8)});
  EXPECT_EQ(open_narrow(dir.write("narrow", bytes_of(few_symbols)))->summary(), "128 tokens in 1 file");
}

TEST(Corpus, DatatrovesIndexGivesTheWidthAndItsLossFileIsTheMask) {
  for (const std::string& ids : {bytes_of<uint16_t>({10, 11, 12, 13, 14}), bytes_of<uint32_t>({10, 11, 12, 13, 14})}) {
    const TempDir dir;
    dir.write("0.ds", ids);
    dir.write("0.ds.metadata", "gpt2|2\n5\n5 T");
    EXPECT_TRUE(throws([&] { open_paths(dir.path(), 4); }, {"0.ds", "dataset_format"}));
    dir.write("0.ds.index", bytes_of<uint64_t>({2, 5}));
    EXPECT_EQ(labels_of(*open_paths(dir.path(), 4), 0, 4), (Shape{11, 12, 13, 14}));
    dir.write("0.ds.loss", bytes_of<uint8_t>({1, 1, 0, 1, 1}));
    EXPECT_EQ(labels_of(*open_paths(dir.path(), 4), 0, 4), (Shape{11, kIgnoredLabel, 13, 14}));
    const TokenFormat other = ids.size() == 10 ? TokenFormat::kUint32 : TokenFormat::kUint16;
    EXPECT_TRUE(throws([&] { open_data({.parts = {{{dir.path()}, other}}}, 4, 1000, 0); }, {"0.ds.index", "bits"}));
    dir.write("0.ds", ids.substr(2));
    EXPECT_TRUE(throws([&] { open_paths(dir.path(), 2); }, {"0.ds.index", "cut short"}));
  }
}

TEST(Corpus, OlmosNpyFilesHaveNoHeaderAndNeedTheirWidth) {
  const TempDir dir;
  const fs::path file = dir.write("part-0.npy", bytes_of<uint32_t>({10, 11, 12, 13, 14}));
  EXPECT_TRUE(throws([&] { open_paths(file, 4); }, {"OLMo", "uint32"}));
  EXPECT_EQ(labels_of(*open_data({.parts = {{{file}, TokenFormat::kUint32}}}, 4, 1000, 0), 0, 4),
            (Shape{11, 12, 13, 14}));
}

TEST(Corpus, MasksKeepTargetsOutOfTheLoss) {
  const TempDir dir;
  constexpr int64_t kOut = kIgnoredLabel;
  const std::string ids = bytes_of<int32_t>({10, 11, 12, 13, 14, 15, 16, 17, 18, 19});
  EXPECT_EQ(labels_of(*open_paths(dir.write("plain.bin", llmq_header(1, 10, false) + ids), 3), 1, 3),
            (Shape{14, 15, 16}));
  const fs::path masked = dir.write("masked.bin", llmq_header(2, 10, true) + ids + "\x85\x01");
  EXPECT_EQ(labels_of(*open_paths(masked, 9), 0, 9), (Shape{11, kOut, 13, kOut, kOut, kOut, kOut, 18, 19}));

  dir.write("chat/a.txt", "abcde");
  dir.write("chat/a.txt.mask", bytes_of<uint8_t>({0, 0, 1, 0, 1}));
  EXPECT_EQ(labels_of(*open_paths(dir.path() / "chat", 4), 0, 4), (Shape{kOut, 'c', kOut, 'e'}));
  dir.write("chat/a.txt.mask", "1");
  EXPECT_TRUE(throws([&] { open_paths(dir.path() / "chat", 4); }, {"a.txt.mask", "5 tokens"}));
  fs::rename(dir.path() / "chat/a.txt.mask", dir.path() / "chat/a.mask");
  EXPECT_TRUE(throws([&] { open_paths(dir.path() / "chat", 4); }, {"a.mask belongs to no file", "a.txt.mask"}));
}

TEST(Corpus, SharesFollowTheWeightsAndASpentSourceWrapsVisibly) {
  const TempDir dir;
  const std::string paths =
      str("[{path: ", dir.write("tiny.txt", "abcd"),
          ", weight: 0.001}, {path: ", dir.write("large.txt", std::string(100'000, 'x')), ", weight: 0.666}, {path: [",
          dir.write("other.txt", std::string(100'000, 'y')), "], weight: 0.333}]");
  const auto source = open_paths(paths, 1);
  std::string drawn;
  for (int64_t sample = 0; sample < 10'000; ++sample) drawn += static_cast<char>(labels_of(*source, sample, 1)[0]);
  EXPECT_NEAR(std::erase(drawn, 'x'), 6660, 1);
  EXPECT_NEAR(std::erase(drawn, 'y'), 3330, 1);
  EXPECT_EQ(drawn, "bcdbcdbcdb");
  EXPECT_EQ(source->restarts(0, 3000), Strings{});
  EXPECT_EQ(source->restarts(3000, 4000), Strings{dir.path() / "tiny.txt"});

  TestRun run(tiny_config("cpu", {"model.vocab_size=256", "training.dataset=files", "training.seq_len=1",
                                  "training.local_batch_size=1000", "training.dataset_path=" + paths}));
  EXPECT_TRUE(mentions(run.steps(4).log->text, {"0.1% from 4 tokens", "step 4 starts to repeat", "tiny.txt"}));
  const std::string resolved = run.trainer->options().resolved;
  EXPECT_EQ(Options(Config::from_yaml(resolved)).resolved, resolved);
  EXPECT_TRUE(throws([] { open_paths("[{path: a, weight: 0}]", 1); }, {"dataset_path[0].weight", "above 0"}));
}

ON_EACH_DEVICE(Documents);

TEST_P(Documents, EditingTheFirstLeavesTheSecondsLogitsAlone) {
  TestRun run(tiny_config(device_name()));
  formula::enlarge_weights(run);
  const auto changed = [&](const DocumentOptions& documents) {
    const Tensor tokens = at::tensor({1L, 2L, 9L, 3L, 4L, 5L, 6L, 9L, 3L, 4L}).view({2, 5}).to(device());
    Batch batch{tokens};
    if (documents.separator) batch = make_batch(tokens, tokens, documents, run.trainer->model().context());
    const at::NoGradGuard no_grad;
    Model& model = run.trainer->model();
    const Tensor logits = model.head().logits(model.forward(batch)).view({2, 5, -1});
    return ((logits[0] - logits[1]).abs().amax(1) > 1e-4).sum().item<int>();
  };
  EXPECT_EQ(changed({}), 5);
  EXPECT_EQ(changed({.separator = 9}), 3);
  EXPECT_EQ(changed({.separator = 9, .separator_opens = true}), 2);
  EXPECT_EQ(changed({.separator = 8}), 5);
}

/// Rows of 64 tokens that hold two documents, or the same documents in rows of their own. The cut moves with each step.
struct Packed final : DataSource {
  explicit Packed(bool separately) : apart(separately) {}
  void read(int64_t sample, std::span<int64_t> tokens, std::span<int64_t> labels) const override {
    const int64_t row = apart ? sample / 2 : sample;
    const int64_t cut = 5 + 11 * row % 50;
    const int64_t first = apart && sample % 2 == 1 ? cut : 0;
    const int64_t end = apart && sample % 2 == 0 ? cut : 64;
    for (int64_t i = 0; i < 64; ++i) {
      tokens[i] = first + i == cut - 1 ? 0 : 1 + (7 * (first + i) + row) % 60;
      labels[i] = first + i < end ? (first + i + row) % 67 : kIgnoredLabel;
    }
  }
  bool apart;
};

TEST_P(Documents, PackedRowsTrainAsTheirDocumentsDoAlone) {
  for (const auto& [extra, tolerance] : std::vector<std::pair<Strings, double>>{
           {{}, 1e-4},
           {{"training.mixed_precision_param=bfloat16", "activation_checkpoint.mode=full"}, 3e-2},
           {{"training.mixed_precision_param=bfloat16", "debug.deterministic=true"}, 3e-2}}) {
    const Strings common = extra + Strings{"training.seq_len=64", "optimizer.lr=0"};
    TestRun packed(tiny_config(device_name(), common + Strings{"training.document_separator=0"}),
                   {.data = std::make_shared<Packed>(false)});
    TestRun apart(tiny_config(device_name(), common + Strings{"training.local_batch_size=8"}),
                  {.data = std::make_shared<Packed>(true)});
    EXPECT_TRUE(all_close(packed.steps(4).gradients(), apart.steps(4).gradients(), tolerance)) << join(extra);
    EXPECT_EQ(packed.trainer->is_captured(), on_gpu());
  }
}

}  // namespace
}  // namespace rhea::test
