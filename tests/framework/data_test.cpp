#include <fstream>
#include <numeric>
#include <set>

#include "rhea/framework/data/loader.h"
#include "rhea/framework/data/token_stream.h"
#include "support/support.h"
#include "support/token_files.h"

namespace rhea::test {
namespace {

Shape read_all(const Strings& paths, TokenFormat format = TokenFormat::kAuto, int64_t vocab_size = 100'000) {
  const TokenStream stream(expand_paths(paths), format, vocab_size);
  Shape tokens(stream.size());
  stream.read(0, tokens);
  return tokens;
}

std::shared_ptr<DataSource> counting_source(const TempDir& folder, int tokens, uint64_t seed, bool shuffle = true) {
  std::vector<uint16_t> ids(tokens);
  std::iota(ids.begin(), ids.end(), 0);
  return open_data(
      {.parts = {{{folder.write(str("ids", seed), bytes_of(ids))}, TokenFormat::kUint16}}, .shuffle = shuffle}, 4,
      tokens, seed);
}

TEST(Data, ReadsEveryFormat) {
  const TempDir dir;
  const Shape ids{7, 65'535, 0, 2};
  const std::string narrow = bytes_of<uint16_t>({7, 65'535, 0, 2});
  const std::string wide = bytes_of<uint32_t>({7, 65'535, 0, 2});
  EXPECT_EQ(read_all({dir.write("gpt2.bin", llm_c_header(20240520, 1, 4) + narrow)}), ids);
  EXPECT_EQ(read_all({dir.write("llama.bin", llm_c_header(20240801, 7, 4) + wide)}), ids);
  EXPECT_EQ(read_all({dir.write("raw.bin", narrow)}, TokenFormat::kUint16), ids);
  EXPECT_EQ(read_all({dir.write("raw32.bin", wide)}, TokenFormat::kUint32), ids);
  EXPECT_EQ(
      read_all({dir.write("a.npy", npy_header("{'descr': '<u2', 'fortran_order': False, 'shape': (4,), }") + narrow)}),
      ids);
  EXPECT_EQ(read_all({dir.write(
                "b.npy", npy_header("{'shape': (2, 2), 'fortran_order': False, 'descr': '<i8'}") + bytes_of(ids))}),
            ids);
  EXPECT_EQ(read_all({dir.write("text.txt", "a\xC3\xA9\n")}), (Shape{'a', 0xC3, 0xA9, '\n'}));
}

TEST(Data, JoinsFilesFoldersAndGlobsInOrder) {
  const TempDir dir;
  for (const std::string name : {"b", "a", ".hidden", "sub/c", "[x]"})
    dir.write("d/" + name, name.substr(name.size() - 1));
  dir.write("d/empty", "");
  const std::string root = dir.path();
  EXPECT_EQ(read_all({root + "/d", root + "/*/sub/{c,z}", root + "/d/[x]"}), (Shape{']', 'a', 'b', 'c', ']'}));
  EXPECT_TRUE(throws([&] { read_all({root + "/*.bin"}); }, {"no data file matches", "*.bin"}));
  EXPECT_TRUE(throws([&] { read_all({root}); }, {"Name one of its folders: d"}));
}

TEST(Data, GlobsWorkUnderAFolderWithGlobCharacters) {
  const TempDir dir;
  EXPECT_EQ(read_all({dir.write("p[1]{a}/a.txt", "a").parent_path() / "*.txt"}), (Shape{'a'}));
}

TEST(Data, TextAndHeadersAreNeverTakenForTokens) {
  const TempDir dir;
  const std::string tokens = dir.write("a.bin", llm_c_header(20240520, 1, 1) + "ab");
  dir.write("README.md", "notes");
  EXPECT_TRUE(throws([&] { read_all({dir.path()}); }, {"README.md", "cannot be mixed"}));
  EXPECT_TRUE(throws([&] { read_all({tokens}, TokenFormat::kUint16); }, {"a.bin", "has a header"}));
  EXPECT_TRUE(throws([&] { read_all({dir.write("a.json", "{}")}); }, {"prepare_data.py"}));
}

TEST(Data, DamagedFilesAreNamed) {
  const TempDir dir;
  const auto refuses = [&](const std::string& name, const std::string& bytes, const std::string& reason) {
    return throws([&] { const TokenStream stream({dir.write(name, bytes)}, TokenFormat::kAuto, 1000); },
                  {name, reason});
  };
  const std::string two = bytes_of<uint16_t>({1, 1000});
  EXPECT_TRUE(refuses("short.bin", llm_c_header(20240520, 1, 3) + two, "cut short"));
  EXPECT_TRUE(refuses("negative.bin", llm_c_header(20240520, 1, -1), "damaged"));
  EXPECT_TRUE(refuses("stub.bin", "ab", "cut short"));
  EXPECT_TRUE(refuses("magic.bin", llm_c_header(123, 1, 2) + two, "magic number 123"));
  EXPECT_TRUE(refuses("eval.bin", llm_c_header(20240522, 1, 2) + two, "evaluation"));
  EXPECT_TRUE(refuses("big.bin", llm_c_header(20240520, 1, 2) + two, "token 1 has the id 1000"));
  EXPECT_TRUE(refuses("float.npy", npy_header("{'descr': '<f4', 'fortran_order': False, 'shape': (1,)}") + two, "<f4"));
  EXPECT_TRUE(refuses("minus.npy", npy_header("{'descr': '<i2', 'fortran_order': False, 'shape': (1,)}") + "\xff\xff",
                      "id -1"));
  EXPECT_TRUE(refuses(
      "huge.npy", npy_header("{'descr': '<u2', 'fortran_order': False, 'shape': (4294967296, 4294967296)}"), "shape"));
  EXPECT_TRUE(refuses("corpus.gz", "\x1f\x8b...", "prepare_data.py"));
  EXPECT_TRUE(refuses("tokens", two, "dataset_format"));
}

TEST(Data, ReachesPastFourGibAndChecksIdsThere) {
  const TempDir dir;
  constexpr int64_t kFar = (int64_t{1} << 31) + 12;
  const fs::path path = dir.path() / "sparse.bin";
  std::ofstream(path, std::ios::binary).seekp(2 * kFar) << bytes_of<uint16_t>({11, 12, 13, 14, 15, 16, 17, 18, 999});
  const auto source = open_data({.parts = {{{path}, TokenFormat::kUint16}}, .shuffle = false}, 4, 100, 0);
  Shape tokens(4);
  Shape labels(4);
  source->read(kFar / 4, tokens, labels);
  EXPECT_EQ(tokens, (Shape{11, 12, 13, 14}));
  EXPECT_EQ(labels, (Shape{12, 13, 14, 15}));
  EXPECT_TRUE(throws([&] { source->read(kFar / 4 + 1, tokens, labels); }, {"sparse.bin", "2,147,483,668", "999"}));
}

TEST(Data, ShufflingIsAPermutation) {
  for (const int64_t size : {1, 2, 3, 64, 65, 1000}) {
    std::set<int64_t> places;
    for (int64_t i = 0; i < size; ++i) places.insert(shuffled(i, size, 5));
    EXPECT_EQ(std::ssize(places), size);
    EXPECT_EQ(*places.rbegin(), size - 1);
  }
}

TEST(Data, EachEpochAndSeedHasItsOwnOrder) {
  const TempDir dir;
  const auto order = [&](uint64_t seed, int64_t epoch) {
    Loader loader(counting_source(dir, 203, seed), {1, 50, 4}, {}, 203, at::kCPU);
    const Tensor batch = loader.load(50 * epoch);
    EXPECT_TRUE(at::equal(batch[0] + 1, batch[1]));
    EXPECT_TRUE(at::equal(batch[0].flatten().msort(), at::arange(200)));
    return batch;
  };
  EXPECT_TRUE(at::equal(order(1, 0), order(1, 0)));
  EXPECT_FALSE(at::equal(order(1, 0), order(1, 1)));
  EXPECT_FALSE(at::equal(order(1, 0), order(2, 0)));
  EXPECT_TRUE(throws([&] { counting_source(dir, 4, 3); }, {"holds 4 tokens", "needs 5"}));
}

TEST(Data, AStepHasTheSameSamplesOnEveryMeshAndWithAnyAccumulation) {
  const TempDir dir;
  const auto source = counting_source(dir, 1000, 1);
  const auto third_step = [&](int ranks, int tp, int tp_rank, int64_t passes) {
    Tensors parts;
    for (int rank = 0; rank < ranks; ++rank) {
      Loader loader(source, {passes, 8 / ranks / passes, 4}, {"batch", ranks, tp, rank * tp + tp_rank}, 1000, at::kCPU);
      loader.load(8);
      parts.push_back(loader.load(16).flatten(1, 2));
    }
    return at::cat(parts, 1);
  };
  const Tensor alone = Loader(source, {1, 8, 4}, {}, 1000, at::kCPU).load(16).flatten(1, 2);
  EXPECT_TRUE(at::equal(third_step(1, 1, 0, 4), alone));
  EXPECT_TRUE(at::equal(third_step(2, 2, 0, 2), alone));
  EXPECT_TRUE(at::equal(third_step(2, 2, 1, 1), alone));
  EXPECT_TRUE(at::equal(third_step(4, 1, 0, 2), alone));
}

}  // namespace
}  // namespace rhea::test
