#include "attention/cases.h"
#include "rhea/framework/runtime/autograd.h"
#include "rhea/framework/runtime/step_graph.h"
#include "rhea/kernels/attention/backend.h"
#include "rhea/kernels/common/slow_path.h"
#include "rhea/kernels/decode/decode.h"

namespace rhea::test {
namespace {

std::vector<AttentionCase> each_field_alone(at::ScalarType dtype) {
  std::vector<AttentionCase> cases{{},
                                   {.length = 1},
                                   {.size = 192, .value_size = 128},
                                   {.causal = false},
                                   {.document_length = 1},
                                   {.document_length = 60},
                                   {.document_length = 1e9},
                                   {.window = 1},
                                   {.window = 70},
                                   {.window = 301},
                                   {.scale = 0.2},
                                   {.softcap = 2},
                                   {.sinks = true},
                                   {.length = 256, .mask = true},
                                   {.max_score = true},
                                   {.uses_log_sum_exp = true}};
  for (AttentionCase& c : cases) c.dtype = dtype;
  return cases;
}

void check_random_cases(at::Device device, at::ScalarType dtype, int count, unsigned seed) {
  std::mt19937 chance(seed);
  for (int i = 0; i < count; ++i) check_case(device, AttentionCase::draw(chance, dtype, 1));
}

/// Cases that the back end cannot take go to the next one.
void check_backend(const kernels::AttentionBackend& backend, int random_cases) {
  const kernels::PreferredAttention preferred(backend);
  for (AttentionCase c : each_field_alone(at::kBFloat16)) {
    if (c.size == c.value_size) c.size = c.value_size = 128;
    check_case(at::kCUDA, c);
  }
  check_random_cases(at::kCUDA, at::kBFloat16, random_cases, 2);
  check_random_cases(at::kCUDA, at::kHalf, random_cases / 2, 3);
  if (preferred.passes == 0) GTEST_SKIP() << "this GPU or build lacks " << backend.name;
}

// cuDNN's backward pass gives NaN here if it is handed the mask.
TEST(AttentionGpu, AMaskOnHalfATileOfKeysWithScoresFarBelowZero) {
  REQUIRE_GPU();
  const auto random = [] { return 0.1 * at::randn({1, 192, 2, 64}, at::device(at::kCUDA).dtype(at::kBFloat16)); };
  const Tensors inputs{random(), random(), random()};
  inputs[0].select(3, 0).fill_(1);
  inputs[1].select(3, 0).fill_(-120 * 8);
  for (const Tensor& x : inputs) x.requires_grad_();
  attention(inputs[0], inputs[1], inputs[2], {.mask = inputs[0].new_zeros({1, 1, 192, 192})}).out.sum().backward();
  for (const Tensor& x : inputs) EXPECT_TRUE(x.grad().isfinite().all().item<bool>());
}

/// One captured forward and backward pass, replayed with other documents each time.
void check_replays(int64_t size) {
  constexpr int64_t kLength = 700;
  const Tensor is_first = at::zeros({2, kLength}, at::TensorOptions(at::kCUDA).dtype(at::kBool));
  const Tensor heads = random({2, kLength, 8, size}, at::kBFloat16).cuda();
  const Tensor grad_out = random({2, kLength, 4, size}, at::kBFloat16).cuda();
  const auto run = [&](const Tensor& input, const auto& attend) {
    const Tensors qkv = input.requires_grad_().split_with_sizes({4, 2, 2}, 2);
    const Tensor out = attend(qkv).out;
    backpropagate({out}, {grad_out});
    return at::cat({out.detach(), input.grad()}, 2);
  };
  const Tensor results = heads.new_empty({2, kLength, 12, size});
  Logger quiet;
  StepGraph graph(
      [&] {
        results.copy_(run(heads.detach(), [&](const Tensors& t) {
          return attention(t[0], t[1], t[2], {.documents = DocumentBounds(is_first)});
        }));
      },
      Toggle::kOn, heads.device(), quiet);
  for (int replay = 0; replay < 22; ++replay) {
    is_first.copy_(random_first_tokens(2, kLength, std::pow(1.5, replay)));
    graph.run();
    const Tensor expected = run(heads.to(at::kDouble),
                                [&](const Tensors& t) { return explicit_attention(t[0], t[1], t[2], {}, is_first); });
    EXPECT_TRUE(is_close(results, expected, 2 * tolerance(at::kBFloat16))) << "replay " << replay;
  }
  EXPECT_TRUE(graph.is_captured());
}

ON_EACH_DEVICE(AttentionFunction);

TEST_P(AttentionFunction, EachFieldAloneMatchesExplicitScores) {
  for (const auto dtype : {at::kFloat, at::kBFloat16}) {
    for (const AttentionCase& c : each_field_alone(dtype)) check_case(device(), c);
  }
}

TEST_P(AttentionFunction, RandomCombinationsMatchExplicitScores) {
  check_random_cases(device(), at::kFloat, 40, 0);
  check_random_cases(device(), at::kBFloat16, on_gpu() ? 40 : 10, 1);
}

TEST_P(AttentionFunction, OneNewTokenAttendsToItsRowOfACache) {
  for (const AttentionCase& c :
       std::vector<AttentionCase>{{.length = 40, .size = 20, .value_size = 36},
                                  {.dtype = at::kBFloat16, .length = 1500, .size = 128, .value_size = 128},
                                  {.dtype = at::kHalf, .size = 192, .value_size = 128, .window = 70},
                                  {.length = 700, .size = 256, .value_size = 256, .softcap = 2}}) {
    SCOPED_TRACE(c.text());
    const auto heads = [&](int64_t count, int64_t size) {
      return random({3, c.length, count, size}, c.dtype).to(device());
    };
    const Tensor q = heads(4, c.size), k = heads(2, c.size), v = heads(2, c.value_size);
    const Tensor places = at::tensor({0L, c.length / 3, c.length - 1}).to(device()).unsqueeze(1);
    const auto at_places = [&](const Tensor& x) { return x.take_along_dim(places.view({3, 1, 1, 1}), 1); };
    const Tensor is_later = (at::arange(c.length, device()) >= places).view({3, -1, 1, 1});
    const Tensor keys = k.masked_fill(is_later, 100), values = v.masked_fill(is_later, 100);
    const auto found = kernels::attend_to_cache({.q = at_places(q),
                                                 .k = at_places(k),
                                                 .v = at_places(v),
                                                 .scale = 0.1,
                                                 .window = c.window,
                                                 .softcap = c.softcap},
                                                keys, values, places);
    const Attended expected = explicit_attention(q.to(at::kDouble), k.to(at::kDouble), v.to(at::kDouble),
                                                 {.window = c.window, .scale = 0.1, .softcap = c.softcap}, {});
    EXPECT_TRUE(is_close(found.out, at_places(expected.out), tolerance(c.dtype)));
    EXPECT_TRUE(is_close(found.log_sum_exp, expected.log_sum_exp.take_along_dim(places.view({3, 1, 1}), 2), 1e-5));
    EXPECT_TRUE(at::equal(at_places(keys), at_places(k)) && at::equal(at_places(values), at_places(v)));
  }
}

TEST_P(AttentionFunction, DocumentsGivePositionsAndADenseMask) {
  const Tensor is_first = at::tensor({0, 0, 1, 1, 0}).view({1, 5}).to(device(), at::kBool);
  const DocumentBounds documents(is_first);
  const Batch batch{.tokens = is_first.to(at::kLong), .documents = documents};
  EXPECT_TRUE(at::equal(batch.positions()[0].cpu(), at::tensor({0, 1, 0, 0, 1})));
  EXPECT_TRUE(AttentionSpec::of(batch).documents && !AttentionSpec::of(batch).mask);
  const Tensor seen = at::block_diag({at::ones({2, 2}), at::ones({1, 1}), at::ones({2, 2})});
  EXPECT_TRUE(at::equal(document_mask(documents, at::kFloat)[0][0].exp().cpu(), seen));
}

TEST(AttentionMisuse, IsNamed) {
  const Tensor x = at::zeros({1, 4, 2, 8});
  const auto refused = [&](const Tensor& k, const AttentionSpec& spec, const Strings& words) {
    return throws<std::exception>([&] { attention(x, k, k, spec); }, words);
  };
  EXPECT_TRUE(refused(x[0], {}, {"[4, 2, 8]", "expected [batch, length, heads, size]"}));
  EXPECT_TRUE(refused(at::zeros({1, 4, 3, 8}), {}, {"3 key heads do not divide 2"}));
  EXPECT_TRUE(refused(x, {.window = 0}, {"window is 0"}));
  EXPECT_TRUE(refused(x, {.scale = NAN}, {"scale is nan"}));
  EXPECT_TRUE(refused(x, {.softcap = -1}, {"soft cap is -1"}));
  EXPECT_TRUE(refused(x, {.sinks = at::zeros({3})}, {"sinks are [3]", "2 heads"}));
  EXPECT_TRUE(refused(x, {.documents = DocumentBounds(at::zeros({1, 5}, at::kBool))}, {"cover 5 tokens", "has 4"}));
  EXPECT_TRUE(refused(x, {.mask = at::zeros({1, 1, 4, 4}).requires_grad_()}, {"mask needs a gradient"}));
  EXPECT_TRUE(
      refused(x, {.mask = at::zeros({1, 1, 4, 4}), .cp = {"cp", 2, 1, 0}}, {"context_parallel_degree 2", "dense"}));
}

TEST(AttentionGpu, OwnKernels) {
  REQUIRE_GPU();
  check_backend(kernels::kHopperAttention, 60);
}

TEST(AttentionGpu, WideHeadsTakeTheOwnKernelsWithEachField) {
  REQUIRE_GPU();
  const kernels::PreferredAttention own(kernels::kHopperAttention);
  int expected = 0;
  for (AttentionCase c : each_field_alone(at::kBFloat16)) {
    for (const auto& sizes : {std::pair{192, 128}, {256, 256}}) {
      std::tie(c.size, c.value_size) = sizes;
      check_case(at::kCUDA, c);
      expected += c.mask ? 0 : 2;
    }
  }
  if (own.passes == 0) GTEST_SKIP() << "this GPU or build lacks the kernels for Hopper";
  EXPECT_EQ(own.passes, expected);
}

TEST(AttentionGpu, Cudnn) {
  REQUIRE_GPU();
  check_backend(kernels::kCudnnAttention, 30);
}

TEST(AttentionGpu, Flash) {
  REQUIRE_GPU();
  check_backend(kernels::kFlashAttention, 30);
}

TEST(AttentionGpu, PackedDocuments) {
  REQUIRE_GPU();
  check_backend(kernels::kPackedAttention, 30);
}

TEST(AttentionGpu, AGraphIsReplayedWithOtherDocuments) {
  REQUIRE_GPU();
  for (const int64_t size : {64, 128, 256}) check_replays(size);
}

TEST(AttentionGpu, ASlowPathSaysSoOnce) {
  REQUIRE_GPU();
  Strings said;
  kernels::SlowPathLog log([&](const std::string& message) { said.push_back(message); });
  const kernels::SlowPathLog::Scope scope(log);
  check_case(at::kCUDA, {.dtype = at::kBFloat16});
  EXPECT_EQ(said, Strings{});
  for (int call = 0; call < 2; ++call) check_case(at::kCUDA, {.dtype = at::kBFloat16, .size = 264, .softcap = 5});
  ASSERT_EQ(said.size(), 1);
  EXPECT_TRUE(mentions(said[0], {"264 channels", "soft cap", "slow path"}));
}

}  // namespace
}  // namespace rhea::test
