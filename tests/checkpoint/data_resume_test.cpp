// Which samples a run trains on after a resume with other data options, and what it says about them.
#include <numeric>

#include "rhea/framework/checkpoint/format/manifest.h"
#include "support/process.h"
#include "support/token_files.h"
#include "support/training.h"

namespace rhea::test {
namespace {

constexpr int kSamplesInAFile = 100;

/// Each sample is one token, and no two samples of the files a to z have the same. So the rows of the embedding that
/// get a gradient are the samples of a step.
class DataResume : public testing::Test {
 protected:
  std::string file(char name) const {
    std::vector<uint16_t> ids(kSamplesInAFile + 1);
    std::iota(ids.begin(), ids.end(), (name - 'a') * kSamplesInAFile);
    return dir.write(str("data/", name), bytes_of(ids));
  }

  std::string mixture(const std::vector<std::pair<char, double>>& entries) const {
    Strings parts;
    for (const auto& [name, weight] : entries) parts.push_back(str("{path: ", file(name), ", weight: ", weight, "}"));
    return str("training.dataset_path=[", join(parts), "]");
  }

  /// Resumes if it can, takes steps, saves, and returns the log.
  std::string train(int steps, const Strings& overrides) {
    TestRun run(
        tiny_config("cpu", Strings{"model.vocab_size=2601", "model.n_layers=1", "training.dataset=files",
                                   "training.seq_len=1", "training.dataset_format=uint16", "training.steps=1000",
                                   "checkpoint.enable=true", "checkpoint.folder=" + (dir.path() / "saved").string()} +
                               overrides));
    for (int step = 0; step < steps; ++step) {
      const Tensor rows = run.steps(1).gradients().at("tok_embeddings.weight").any(1).nonzero().flatten();
      for (int64_t i = 0; i < rows.numel(); ++i)
        seen[static_cast<char>('a' + rows[i].item<int>() / kSamplesInAFile)].insert(rows[i].item<int>());
    }
    run.trainer->finish();
    return run.log->text;
  }

  void expect_no_repeats() const {
    for (const auto& [name, ids] : seen) EXPECT_EQ(std::set(ids.begin(), ids.end()).size(), ids.size()) << name;
  }

  TempDir dir;
  std::map<char, std::multiset<int>> seen;
};

TEST_F(DataResume, NewWeightsBatchSizesAndEntriesNeitherRepeatNorSkip) {
  std::string log = train(10, {mixture({{'a', 1}, {'b', 1}})});
  log += train(5, {mixture({{'c', 1}, {'b', 1}, {'a', 6}}), "training.global_batch_size=8"});
  log += train(5, {mixture({{'c', 1}}), "training.global_batch_size=4"});
  EXPECT_EQ(std::tuple(seen['a'].size(), seen['b'].size(), seen['c'].size()), std::tuple(50, 25, 25));
  log += train(10, {mixture({{'b', 3}, {'a', 2}, {'c', 3}}), "training.global_batch_size=20"});
  expect_no_repeats();
  for (const char name : {'a', 'b', 'c'}) EXPECT_EQ(seen[name].size(), kSamplesInAFile) << name;
  EXPECT_TRUE(mentions(log, {"/c is new since the checkpoint", "training.global_batch_size: -1 -> 8"}));
  EXPECT_FALSE(mentions(log, {"repeat"})) << log;
  EXPECT_TRUE(mentions(train(1, {mixture({{'a', 1}, {'d', 1}})}), {"starts to repeat " + file('a')}));
}

TEST_F(DataResume, AnUnchangedOrMovedMixtureGoesOnAsIfUnbroken) {
  const std::vector<std::pair<char, double>> entries{{'a', 1}, {'b', 2}, {'c', 3}, {'d', 1}, {'e', 1}, {'f', 30}};
  train(9, {mixture(entries)});
  const auto unbroken = std::exchange(seen, {});
  fs::remove_all(dir.path() / "saved");
  train(4, {mixture(entries)});
  std::string moved = mixture(entries);
  fs::rename(dir.path() / "data", dir.path() / "DATA");
  for (size_t at = 0; (at = moved.find("/data/")) != std::string::npos;) moved.replace(at, 6, "/DATA/");
  EXPECT_FALSE(mentions(train(5, {moved}), {"repeat"}));
  EXPECT_EQ(seen, unbroken);
}

TEST_F(DataResume, Format1GetsItsBookmarksFromTheOrderThatItWasTrainedIn) {
  // Format 1's order, by its definition: each entry in turn takes its share, evenly spaced, of the samples left to it.
  std::vector<std::pair<char, double>> entries;
  for (char name = 'a'; name < 'u'; ++name) entries.emplace_back(name, 1);
  entries.emplace_back('u', 20.3);  // With a whole number, some shares would end in exactly a half.
  constexpr int kTrained = 28;
  std::map<char, int64_t> given;
  double weight_left = 40.3;
  for (int64_t left = kTrained; const auto& [name, weight] : entries) {
    left -= given[name] = std::llround(static_cast<double>(left) * weight / weight_left);
    weight_left -= weight;
  }

  const Strings in_order{mixture(entries), "training.shuffle=false"};
  train(kTrained / 4, in_order);
  const std::string manifest = str("saved/step-", kTrained / 4, "/manifest.json");
  Json content = Json::parse(read_file(dir.path() / manifest));
  content.erase("bookmarks");
  content.erase("crc32c");
  content["version"] = 1;
  dir.write(manifest, seal_manifest(content));
  EXPECT_NE(seen['u'].size(), given['u']) << "the two orders must differ for this test to tell them apart";

  seen.clear();
  EXPECT_FALSE(mentions(train(25, in_order), {"repeat"}));
  for (const auto& [name, count] : given)
    EXPECT_EQ(*seen[name].begin(), (name - 'a') * kSamplesInAFile + count) << name;
  expect_no_repeats();
}

TEST_F(DataResume, EveryChangeThatMakesSamplesRepeatIsNamed) {
  const Strings folder{"training.dataset_path=" + (dir.path() / "data").string()};
  const auto log_after = [&](const std::function<void()>& change, const Strings& overrides = {}) {
    for (const char* name : {"data", "saved"}) fs::remove_all(dir.path() / name);
    file('a');
    file('b');
    train(1, folder);
    change();
    return train(1, folder + overrides);
  };
  const Strings other_files{"rewritten, masked, or renamed", "may repeat any of the 4 samples"};
  EXPECT_TRUE(mentions(log_after([&] { fs::rename(file('a'), dir.path() / "data/c"); }), other_files));
  EXPECT_TRUE(mentions(log_after([&] { fs::rename(file('c'), file('b')); }), other_files));
  EXPECT_TRUE(
      mentions(log_after([&] { dir.write("data/b.mask", std::string(kSamplesInAFile, '\1') + '\0'); }), other_files));
  EXPECT_TRUE(mentions(log_after([&] { file('c'); }), {"it had 202 tokens in 2 files and now has 303"}));
  EXPECT_TRUE(mentions(log_after([] {}, {"debug.seed=1"}), {"debug.seed has changed", "repeat"}));
  EXPECT_TRUE(mentions(log_after([] {}, {"training.shuffle=false"}), {"training.shuffle has changed", "repeat"}));
  EXPECT_TRUE(mentions(log_after([] {}, {"training.seq_len=2"}), {"training.seq_len has changed", "repeat"}));
  EXPECT_FALSE(mentions(log_after([&] { fs::rename(file('b'), dir.path() / "data/c"); }), {"repeat"}));
}

TEST_F(DataResume, EntriesThatMergeAndFilesThatAreReadTwiceAreNamed) {
  train(2, {mixture({{'a', 1}, {'b', 1}})});
  EXPECT_TRUE(mentions(train(1, {str("training.dataset_path=[", file('a'), ", ", file('b'), ", ", file('a'), "]")}),
                       {"any of the 4 samples", "data/b has become part of another entry, so the 4 samples",
                        "more than one path", "leads to " + file('a')}));
}

TEST_F(DataResume, SamplesInOrderGoOnAtTheSameTokenWhateverTheirLength) {
  const Strings in_order{mixture({{'a', 1}}), "training.shuffle=false"};
  train(3, in_order + Strings{"training.seq_len=2"});
  train(2, in_order + Strings{"training.seq_len=3"});
  expect_no_repeats();
  EXPECT_EQ(std::tuple(seen['a'].size(), *seen['a'].rbegin()), std::tuple(48, 47));
}

TEST(BatchSize, AResumeKeepsItOnAnyMesh) {
  on_ranks(2, [](const WorldPtr& world) {
    const Strings saving{"checkpoint.enable=true", "checkpoint.folder=" + shared_folder().string()};
    const Strings one_data_rank{"parallelism.tensor_parallel_degree=2"};
    TestRun unbroken(tiny_config("cpu"));
    for (const Strings& mesh : {one_data_rank, {}, {"training.local_batch_size=3"}, one_data_rank}) {
      TestRun run(tiny_config("cpu", saving + mesh), {.world = world});
      EXPECT_TRUE(all_close(run.steps(1).gradients(), unbroken.steps(1).gradients(), 2e-3)) << join(mesh);
      EXPECT_EQ(run.metrics.back().tokens, unbroken.metrics.back().tokens);
      run.trainer->finish();
    }
    EXPECT_FALSE(fs::exists(shared_folder() / "step-1/keep")) << "that is no change to the run";

    TestRun(tiny_config(
                "cpu", saving + one_data_rank + Strings{"training.global_batch_size=3", "training.local_batch_size=3"}),
            {.world = world})
        .steps(1)
        .trainer->finish();
    EXPECT_TRUE(throws([&] { TestRun(tiny_config("cpu", saving), {.world = world}); },
                       {"3 sequences", "2 data-parallel ranks", "training.global_batch_size"}));
  });
}

}  // namespace
}  // namespace rhea::test
