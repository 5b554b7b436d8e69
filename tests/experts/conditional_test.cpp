#include "rhea/framework/runtime/conditional.h"

#include "rhea/framework/runtime/step_graph.h"
#include "support/kernel_check.h"

namespace rhea::test {
namespace {

ON_EACH_DEVICE(Conditionals);

TEST_P(Conditionals, WorkRunsOnlyInTheStepsThatNeedIt) {
  for (const Toggle mode : {Toggle::kAuto, Toggle::kOff}) {
    const Tensor level = at::full({}, 2, device());
    const Tensor sums = at::zeros({2, 1000}, device());
    const auto step = [&] {
      for (int i = 0; i < 2; ++i) run_if(level > i, [&] { sums[i].add_(at::ones({1000}, device()) * level); });
    };
    Logger quiet;
    StepGraph graph(step, mode, device(), quiet);
    for (const int value : {2, 0, 1, 3, 0}) {
      level.fill_(value);
      graph.run();
    }
    EXPECT_EQ(graph.is_captured(), sums.is_cuda() && mode == Toggle::kAuto);
    EXPECT_TRUE(at::equal(sums.cpu(), at::tensor({6.0F, 5.0F}).unsqueeze(1).expand({2, 1000})));
  }
}

}  // namespace
}  // namespace rhea::test
