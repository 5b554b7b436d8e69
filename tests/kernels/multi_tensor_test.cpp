#include "rhea/kernels/multi_tensor/multi_tensor.h"

#include "rhea/framework/runtime/step_graph.h"
#include "support/kernel_check.h"

namespace rhea::test {
namespace {

Tensor new_flag(at::Device device) { return at::zeros({1}, at::TensorOptions(device).dtype(at::kInt)); }

/// More tensors than one launch takes, with sizes around a chunk's edge, at every alignment.
Tensors awkward_list(at::ScalarType dtype, at::Device device, int64_t shift) {
  const Shape sizes{0, 1, 3, 4095, 4096, 4097, 0, 0, 12'289, 77};
  Tensors list;
  for (int64_t k = 0; k < 140; ++k) {
    const int64_t offset = (k + shift) % 9;
    list.push_back(at::randn({sizes[k % sizes.size()] + offset}).to(device, dtype).slice(0, offset));
  }
  return list;
}

ON_EACH_DEVICE(MultiTensor);

TEST_P(MultiTensor, ScalesByANumberOrATensor) {
  for (const auto in : kDtypes) {
    for (const auto out : kDtypes) {
      const Tensors inputs = awkward_list(in, device(), 0);
      for (const ScaleFactor& scale : {ScaleFactor(0.3F), ScaleFactor(at::full({}, 0.3F).to(device()))}) {
        const Tensors outputs = awkward_list(out, device(), 4);
        const Tensor flag = new_flag(device());
        multi_tensor_scale(inputs, outputs, scale, flag);
        EXPECT_TRUE(at::equal(at::cat(outputs).cpu(), (at::cat(inputs).cpu().to(at::kFloat) * 0.3F).to(out)))
            << str(in, " to ", out);
        EXPECT_EQ(flag.item<int>(), 0);
      }
    }
  }
}

TEST_P(MultiTensor, FlagsANonFiniteInputScaleOrResult) {
  const auto flagged = [&](float input, float scale, at::ScalarType out, int64_t size = 5000) {
    const Tensor x = at::ones({size}, device());
    x.slice(0, -1).fill_(input);
    const Tensor y = at::zeros_like(x, out);
    const Tensor flag = new_flag(device());
    multi_tensor_scale({x}, {y}, at::full({1}, scale, device()), flag);
    EXPECT_TRUE(at::allclose(y, (x * scale).to(out), 0, 0, /*equal_nan=*/true));
    return flag.item<int>() == 1;
  };
  EXPECT_FALSE(flagged(1e5, 1, at::kFloat));
  EXPECT_TRUE(flagged(INFINITY, 0, at::kFloat));
  EXPECT_TRUE(flagged(NAN, 1, at::kBFloat16));
  EXPECT_TRUE(flagged(0, INFINITY, at::kFloat));
  EXPECT_TRUE(flagged(0, NAN, at::kFloat, 0));
  EXPECT_TRUE(flagged(1e30, 1e30, at::kFloat));
  EXPECT_TRUE(flagged(1e5, 1, at::kHalf));
}

TEST_P(MultiTensor, WorksInPlaceAndNeverClearsOrObeysTheFlag) {
  const Tensor x = at::ones({9}, device());
  const Tensor flag = new_flag(device()) + 1;
  multi_tensor_scale({x}, {x}, 2.0F, flag);
  EXPECT_EQ(x.sum().item<float>(), 18);
  EXPECT_EQ(flag.item<int>(), 1);
}

TEST_P(MultiTensor, RefusesBadArguments) {
  const Tensor x = at::ones({4}, device());
  const auto refuses = [&](const Tensors& outputs, const ScaleFactor& scale, const std::string& reason) {
    return throws<std::invalid_argument>([&] { multi_tensor_scale({x}, outputs, scale, new_flag(device())); },
                                         {reason});
  };
  EXPECT_TRUE(refuses({x}, x.new_ones({1}, at::kDouble), "scale has dtype Double"));
  EXPECT_TRUE(refuses({x}, x, "expected one element"));
  EXPECT_TRUE(refuses({x}, at::ones({1}, on_gpu() ? at::kCPU : at::kMeta), "scale has device"));
  EXPECT_TRUE(refuses({x, x}, 1.0F, "1 inputs but 2 outputs"));
  EXPECT_TRUE(refuses({x.slice(0, 1)}, 1.0F, "outputs[0] has shape [3]"));
}

TEST_P(MultiTensor, L2Norm) {
  for (const auto dtype : kDtypes) {
    const Tensors list = awkward_list(dtype, device(), 0);
    Tensors expected;
    for (const Tensor& tensor : list) expected.push_back(tensor.cpu().to(at::kDouble).norm() / 4);
    const Tensor flag = new_flag(device());
    const L2Norms norms = multi_tensor_l2_norm(list, at::full({1}, 0.25F, device()), flag, /*per_tensor=*/true);
    EXPECT_TRUE(is_close(norms.per_tensor, at::stack(expected), 1e-6));
    EXPECT_TRUE(is_close(norms.total, at::stack(expected).norm(), 1e-6));
    EXPECT_EQ(flag.item<int>(), 0);
    list.back()[76] = INFINITY;
    multi_tensor_l2_norm(list, 1.0F, flag);
    EXPECT_EQ(flag.item<int>(), 1);
  }
}

TEST(MultiTensorGpu, ReachesPastTwoToThe31Elements) {
  REQUIRE_GPU();
  const Tensor x = at::zeros({(int64_t{1} << 31) + 4099}, at::TensorOptions(at::kCUDA).dtype(at::kHalf));
  x[1] = 3;
  x[-1] = 4;
  const Tensor flag = new_flag(x.device());
  multi_tensor_scale({x}, {x}, 2.0F, flag);
  EXPECT_EQ(x[-1].item<float>(), 8);
  EXPECT_EQ(multi_tensor_l2_norm({x}, 1.0F, flag).total.item<float>(), 10);
}

TEST(MultiTensorGpu, AGraphSeesLaterScales) {
  REQUIRE_GPU();
  const Tensor x = at::ones({10}, at::kCUDA);
  const Tensor scale = x.new_ones({1});
  const Tensor flag = new_flag(x.device());
  Logger quiet;
  StepGraph graph([&] { multi_tensor_scale({x}, {x}, scale, flag); }, Toggle::kOn, x.device(), quiet);
  for (const int factor : {2, 3, 5, 7}) {
    scale.fill_(factor);
    graph.run();
  }
  EXPECT_TRUE(graph.is_captured());
  EXPECT_EQ(x[9].item<float>(), 210);
}

}  // namespace
}  // namespace rhea::test
