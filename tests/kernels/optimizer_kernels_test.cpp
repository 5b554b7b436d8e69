#include "rhea/kernels/gemm/batched/batched_matmul.h"
#include "rhea/kernels/matrix_step/matrix_step.h"
#include "rhea/kernels/slices/slices.h"
#include "support/kernel_check.h"

namespace rhea::test {
namespace {

const std::vector<Shape> kStacks{{1, 1, 1}, {3, 7, 13}, {2, 300, 72}, {2, 9, 4099}};

ON_EACH_DEVICE(OptimizerKernels);

TEST_P(OptimizerKernels, BatchedMatmulInEveryLayout) {
  // Sizes below and above a tile, fewer and more steps of k than a tile has pieces, and more tiles than clusters.
  for (const Shape& size : {Shape{2, 5, 9, 7}, {2, 136, 264, 200}, {on_gpu() ? 12 : 1, 520, 392, 1096}}) {
    for (const int layout : {0, 1, 2, 3}) {
      const at::ScalarType dtype = layout % 3 == 0 ? at::kHalf : at::kBFloat16;
      SCOPED_TRACE(str(at::IntArrayRef(size), " layout ", layout));
      const auto operand = [&](int64_t rows, int64_t columns, bool transposed) {
        const Tensor x =
            random({size[0], transposed ? columns : rows, transposed ? rows : columns}, dtype).to(device());
        return transposed ? x.mT() : x;
      };
      const Tensor a = operand(size[1], size[3], layout % 2 == 1);
      const Tensor b = operand(size[3], size[2], layout / 2 == 1);
      const Tensor addend = operand(size[1], size[2], false);
      const Tensor product = a.to(at::kDouble).bmm(b.to(at::kDouble));
      EXPECT_TRUE(is_close(kernels::batched_matmul(a, b, {.alpha = 0.5, .addend = addend, .beta = -8}),
                           0.5 * product - 8 * addend, tolerance(dtype) / 2));
      EXPECT_TRUE(
          is_close(kernels::batched_matmul(a, b, {.dtype = at::kBFloat16}), product, tolerance(at::kBFloat16) / 2));
    }
  }
}

TEST_P(OptimizerKernels, SymmetricProducts) {
  for (const auto dtype : kDtypes) {
    for (const Shape& size : {Shape{3, 6, 11}, {1, 128, 128}, {2, 264, 1160}, {on_gpu() ? 15 : 1, 776, 136}}) {
      SCOPED_TRACE(str(dtype, " ", at::IntArrayRef(size)));
      const Tensor x = (at::randn(size) / std::sqrt(size[2])).to(device(), dtype);
      const Tensor tall = x.mT().contiguous();
      const Tensor gram = kernels::batched_matmul(x, x.mT(), {.symmetric = true});
      const Tensor exact = x.to(at::kDouble).bmm(x.mT().to(at::kDouble));
      EXPECT_TRUE(is_close(gram, exact, tolerance(dtype) / 2));
      EXPECT_TRUE(is_close(kernels::batched_matmul(tall.mT(), tall, {.symmetric = true}), exact, tolerance(dtype) / 2));
      const Tensor wide = gram.to(at::kDouble);
      EXPECT_TRUE(
          is_close(kernels::batched_matmul(gram, gram, {.alpha = 2, .addend = gram, .beta = 3, .symmetric = true}),
                   2 * wide.bmm(wide) + 3 * wide, tolerance(dtype) / 2));
    }
  }
}

TEST_P(OptimizerKernels, SumsAndScalesSlices) {
  for (const auto dtype : kDtypes) {
    for (const Shape& size : kStacks) {
      const Tensors in{random(size, dtype), at::randn({size[0], size[1]})};
      const Tensor x = in[0].to(at::kDouble);
      const Op sums = [](const Tensors& t) {
        return Tensors{kernels::slice_sums(t[0], 1, 1), kernels::slice_sums(t[0], 1, 2),
                       kernels::slice_sums(t[0], 2, 1), kernels::frobenius_norms(t[0])};
      };
      check_op(device(), in, sums, {x.abs().sum(2), x.square().sum(2), x.abs().sum(1), x.flatten(1).norm(2, 1)},
               tolerance(at::kFloat));
      const Op scale = [&](const Tensors& t) {
        const Tensor in_place = t[0].clone();
        const Tensor out = in_place.view(dtype == at::kBFloat16 ? at::kHalf : dtype);
        kernels::scale_rows_into(out, in_place, t[1]);
        return Tensors{out};
      };
      check_op(device(), in, scale, {x * in[1].unsqueeze(2)}, tolerance(dtype == at::kFloat ? dtype : at::kHalf));
    }
  }
}

TEST_P(OptimizerKernels, TakesSlicesAndDecaysOnlyTheTakenOnes) {
  for (const auto dtype : kDtypes) {
    for (const Shape& size : kStacks) {
      for (const int64_t axis : {1, 2}) {
        const Tensors in{random(size, dtype).relu(),
                         at::randint(-1, size[axis], {size[0], size[axis] / 2 + 3}, at::kLong), at::full({1}, 0.25F)};
        Tensors taken;
        for (int64_t i = 0; i < size[0]; ++i) taken.push_back(in[0][i].index_select(axis - 1, in[1][i].clamp_min(0)));
        const Tensor selected = (in[1] >= 0).unsqueeze(3 - axis).expand_as(at::stack(taken));
        const Op op = [&](const Tensors& t) {
          const Tensor out = kernels::take_slices(t[0], axis, t[1]);
          const Tensor state = at::ones_like(out, at::kFloat);
          const Tensor control = state.new_zeros({sizeof(kernels::UpdateControl) / sizeof(float)});
          const kernels::CompactTensor codes{
              at::empty_like(state, at::kChar),
              state.new_empty({size[0], ceil_div(state[0].numel(), 128)}, at::kBFloat16)};
          codes.store(state);
          kernels::decay_marked_({state}, out, t[2], control);
          kernels::decay_marked_(codes, out, t[2], control);
          return Tensors{out, state, codes.float32()};
        };
        check_op(device(), in, op, {at::stack(taken) * selected, 1 - 0.75 * selected, 1 - 0.75 * selected}, 0);
      }
    }
  }
}

TEST_P(OptimizerKernels, MomentumAndStep) {
  for (const auto dtype : kDtypes) {
    for (const Shape& size : kStacks) {
      const Tensors in{at::randn(size), at::randn(size), at::randn(size),
                       at::tensor({0.5F, 0.0F, 2.0F, 3.0F, 1.0F, 7.0F})};
      const Tensor momentum = 0.9 * in[1] + 0.2 * 0.5 * in[0];
      const Tensor x = 0.7 * momentum + 0.3 * 0.5 * in[0];
      const Op op = [&](const Tensors& t) {
        const Tensor state = t[1].clone();
        const auto result = kernels::accumulate_momentum(t[0].unbind(), {state}, {0.9F, 0.2F, 0.7F, 0.3F}, t[3], dtype);
        EXPECT_TRUE(at::equal(result.norms, kernels::frobenius_norms(result.x)));
        const Tensor weights = t[2].clone();
        const Tensor updates = at::zeros_like(weights);
        std::vector<kernels::UpdateTarget> targets(size[0]);
        for (int64_t i = 0; i < size[0]; ++i)
          targets[i] = {{weights[i].data_ptr()}, nullptr, updates[i].data_ptr<float>()};
        kernels::apply_directions(targets, result.x, 4,
                                  {static_cast<kernels::UpdateControl*>(t[3].data_ptr()), 0.1F, 0.5F});
        return Tensors{state, result.x, updates, weights - 0.7 * t[2]};
      };
      check_op(device(), in, op, {momentum, x, -0.8 * x, -0.8 * x}, tolerance(dtype));
    }
  }
}

}  // namespace
}  // namespace rhea::test
