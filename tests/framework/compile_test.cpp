// What holds with or without the fuser.
#include "support/training.h"

namespace rhea::test {
namespace {

class Doubling final : public CompileBackend {
 public:
  Tensors run(const Region& region, const Region::Arguments& arguments) override {
    return {2 * region.function(arguments)[0]};
  }
};

RHEA_REGISTER_COMPILE_BACKEND("doubling", Doubling);

TEST(Compile, TheConfigPicksAnyRegisteredBackEnd) {
  const auto same = compile([](const Tensor& x) { return x * 1; });
  double factor = 0;
  const ProbeHook hook([&](const Tensor& hidden, Weight& /*spare*/) {
    factor = (same(hidden).norm() / hidden.norm()).item<double>();
    return hidden;
  });
  for (const auto& [name, expected] : {std::pair{"auto", 1}, {"eager", 1}, {"doubling", 2}}) {
    TestRun run(probe_config("cpu", {str("compile.backend=", name)}));
    run.steps(1);
    EXPECT_EQ(std::exchange(factor, 0), expected);
    run.trainer->evaluate(at::ones({1, 4}, at::kLong), at::ones({1, 4}, at::kLong));
    EXPECT_EQ(factor, expected) << "in evaluate()";
  }
}

TEST(Compile, ABuildWithoutTheFuserSaysSo) {
  if (CompileSettings::default_backend() == "fuse") GTEST_SKIP() << "needs RHEA_ENABLE_FUSER=OFF";
  EXPECT_TRUE(throws([] { TestRun(tiny_config("cpu", {"compile.backend=fuse"})); }, {"RHEA_ENABLE_FUSER=OFF"}));
}

}  // namespace
}  // namespace rhea::test
