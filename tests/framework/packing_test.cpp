// Documents that are packed whole, as conversations are.
#include "rhea/framework/data/corpus.h"
#include "support/formulas.h"
#include "support/parity.h"
#include "support/process.h"
#include "support/token_files.h"

namespace rhea::test {
namespace {

/// Each has the end token 5 in its middle too, and a loss only after that.
fs::path write_conversations(const TempDir& dir, const Shape& lengths) {
  std::vector<uint16_t> ids;
  std::vector<uint8_t> mask;
  Shape ends;
  for (const int64_t length : lengths) {
    for (int64_t i = 0; i < length; ++i) {
      ids.push_back(i == 1 || i == length - 1 ? 5 : 6 + ids.size() * 7 % 61);
      mask.push_back(i > 1 ? 1 : 0);
    }
    ends.push_back(std::ssize(ids));
  }
  dir.write("chat/0.bin.mask", bytes_of(mask));
  dir.write("chat/0.bin.ends", bytes_of(ends));
  return dir.write("chat/0.bin", llm_c_header(20240520, 1, static_cast<int>(ids.size())) + bytes_of(ids)).parent_path();
}

TEST(Packing, PlacesEachDocumentOnceAndLeavesLittleRoom) {
  Shape ends;
  for (int64_t i = 1, end = 0; i <= 2000; ++i) ends.push_back(end += 1 + i * i * 31 % 701);
  const Packing packing(ends, 690);
  std::map<int64_t, int64_t> placed;
  int64_t tokens = 0;
  for (int64_t sequence = 0; sequence < packing.sequences(); ++sequence) {
    const int64_t before = tokens;
    for (const auto& [first, count] : packing.documents_of(sequence)) {
      EXPECT_TRUE(placed.emplace(first, count).second);
      tokens += count;
    }
    EXPECT_LE(tokens - before, 690);
  }
  for (int64_t first = 0; const int64_t end : ends) {
    EXPECT_EQ(placed[first], end - first <= 690 ? end - first : 0);
    first = end;
  }
  EXPECT_EQ(packing.documents() + packing.left_out(), 2000);
  EXPECT_GT(tokens, packing.sequences() * 690 * 9 / 10);
}

TEST(Packing, FilesThatCannotBePackedAreNamed) {
  const TempDir dir;
  const DataOptions data{.parts = {{{write_conversations(dir, {4, 6})}}}};
  EXPECT_TRUE(throws([&] { open_data(data, 3, 67, 0); }, {"no document", "seq_len 3"}));
  for (const Shape& ends : {Shape{4}, {6, 4, 10}, {0, 10}, {}}) {
    dir.write("chat/0.bin.ends", bytes_of(ends));
    EXPECT_TRUE(throws([&] { open_data(data, 8, 67, 0); }, {"0.bin.ends", "damaged"}));
  }
  dir.write("chat/1.bin", llm_c_header(20240520, 1, 1) + bytes_of<uint16_t>({1}));
  EXPECT_TRUE(throws([&] { open_data(data, 8, 67, 0); }, {"1.bin", "mixture"}));
}

ON_EACH_DEVICE(Conversations);

// The reference takes them one at a time. The separator must not cut them, and the longest does not fit.
TEST_P(Conversations, TrainAsTheyDoAlone) {
  const TempDir dir;
  const Shape lengths{7, 4, 13, 5, 3, 4};
  const fs::path folder = write_conversations(dir, lengths);
  const Strings options{"training.dataset=files", "training.dataset_path=" + folder.string(),
                        "training.local_batch_size=2", "training.document_separator=5", "optimizer.lr=0"};
  TestRun run(tiny_config(device_name(), options));
  formula::enlarge_weights(run);
  Named weights = run.weights();
  for (auto& entry : weights) entry.second = entry.second.to(at::kDouble).requires_grad_();
  const auto sizes = Schema::read_known<llama::Options>(parse_yaml(run.trainer->options().resolved, "").at("model"));
  const TokenStream stream(expand_paths({folder}), TokenFormat::kAuto, 67);
  Tensor loss = at::zeros({}, at::kDouble);
  for (int64_t first = 0; const int64_t length : lengths) {
    Shape ids(length);
    stream.read(std::exchange(first, first + length), ids);
    const Tensor all = at::tensor(ids).unsqueeze(0);
    const Tensor labels = all.slice(1, 1).clone();
    labels[0][0] = kIgnoredLabel;
    if (length <= 12)
      loss = loss + formula::llama_loss(weights, sizes, all.slice(1, 0, -1), labels) * (length - 2) / 13;
  }
  loss.backward();
  for (auto& entry : weights) entry.second = entry.second.grad();
  EXPECT_TRUE(all_close(run.steps(3).gradients(), weights, 1e-4));
  EXPECT_NEAR(run.metrics.back().loss, loss.item<double>(), 1e-5);
  EXPECT_TRUE(mentions(run.log->text, {"5 whole documents in 2 sequences", "1 of the 6 documents", "has 13 tokens"}));
}

TEST_P(Conversations, GiveTheSameOnAnyMesh) {
  on_ranks(2, [&](const WorldPtr& world) {
    const TempDir dir;
    const fs::path folder = shared_folder() / "chat";
    world->join({}, device(), *std::make_shared<Logger>());
    world->on_rank_0([&] { fs::copy(write_conversations(dir, {7, 4, 12, 5, 3, 4, 9}), folder); });
    const auto data = open_data({.parts = {{{folder}}}}, 12, 67, 0);
    for (const char* kind : {"context", "tensor", "pipeline"}) {
      const Strings mesh{str("parallelism.", kind, "_parallel_degree=2"), "training.local_batch_size=24",
                         "parallelism.pipeline_parallel_microbatch_size=12"};
      check_parity(world, device_name(), tiny_config, {}, mesh, data);
    }
  });
}

}  // namespace
}  // namespace rhea::test
