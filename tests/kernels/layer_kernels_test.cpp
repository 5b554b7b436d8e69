// On the CPU these test each op's plain twin against a formula in double precision. On a GPU they test its kernel
// against both.
#include "rhea/framework/nn/attention/function.h"
#include "rhea/kernels/activation/activation.h"
#include "rhea/kernels/cross_entropy/cross_entropy.h"
#include "rhea/kernels/embedding/embedding.h"
#include "rhea/kernels/gemm/dense/matmul.h"
#include "rhea/kernels/random/random.h"
#include "rhea/kernels/rms_norm/rms_norm.h"
#include "rhea/kernels/rope/rope.h"
#include "support/formulas.h"
#include "support/kernel_check.h"

namespace rhea::test {
namespace {

using formula::leaf;

ON_EACH_DEVICE(Kernels);

TEST_P(Kernels, Swiglu) {
  for (const auto dtype : kDtypes) {
    for (const auto& [rows, width] : {std::pair{1, 1}, {0, 8}, {5, 7}, {33, 264}, {3, 4099}}) {
      SCOPED_TRACE(str(dtype, " ", rows, " x ", width));
      const Tensors in{random({rows, 2L * width}, dtype) * 4, random({rows, width}, dtype)};
      const Tensor x = leaf(in[0]);
      const Tensor gate = x.slice(1, 0, width);
      const Tensor y = gate / (1 + (-gate).exp()) * x.slice(1, width);
      y.backward(in[1].to(at::kDouble));
      const Op op = [](const Tensors& t) {
        return Tensors{kernels::activate(t[0], {}), kernels::activate_backward(t[1], t[0], {}).x};
      };
      check_op(device(), in, op, {y, x.grad()}, tolerance(dtype));
    }
  }
}

TEST_P(Kernels, AddRmsNorm) {
  for (const auto dtype : kDtypes) {
    for (const auto& [rows, width] :
         {std::pair{2, 3}, {4300, 40}, {9, 256}, {1100, 771}, {5, 4096}, {3, 4104}, {2, 16'383}}) {
      for (const bool adds : {false, true}) {
        SCOPED_TRACE(str(dtype, " ", rows, " x ", width, adds ? " with a residual" : ""));
        Tensors in{random({width}, dtype)};
        for (int i = 0; i < 4; ++i) in.push_back(random({rows, width}, dtype));
        const Tensor weight = leaf(in[0]);
        const Tensor sum = leaf(adds ? in[1] + in[2] : in[1]);
        const Tensor y = formula::rms_norm(sum, weight, 1e-3);
        (y * in[3] + sum * in[4] * (adds ? 1 : 0)).sum().backward();
        const Op op = [&](const Tensors& t) {
          const auto out = kernels::add_rms_norm(t[1], adds ? OptionalTensor(t[2]) : std::nullopt, t[0], 1e-3);
          const auto grad = kernels::add_rms_norm_backward(t[3], adds ? OptionalTensor(t[4]) : std::nullopt, out.sum,
                                                           out.inverse_rms, t[0]);
          return Tensors{out.normed, out.sum, grad.input, grad.weight};
        };
        check_op(device(), in, op, {y, sum, sum.grad(), weight.grad()}, tolerance(dtype));
      }
    }
  }
}

void check_rope(at::Device device, at::ScalarType dtype, const Shape& sizes, bool norm) {
  const auto [length, heads, kv_heads, size] = std::tuple{sizes[0], sizes[1], sizes[2], sizes[3]};
  const Tensor angles = formula::rope_angles(length, size, {.theta = 100});
  const Tensors in{random({2, length, heads + 2 * kv_heads, size}, dtype),
                   at::cat({angles.cos(), angles.sin()}, 1).to(at::kFloat),
                   random({2, size}, dtype),
                   random({2, length, heads, size}, dtype),
                   random({2, length, kv_heads, size}, dtype),
                   random({2, length, kv_heads, size}, dtype)};
  const Tensor x = leaf(in[0]);
  const Tensor weight = leaf(in[2]);
  Tensors parts = x.split_with_sizes({heads, kv_heads, kv_heads}, 2);
  for (const int i : {0, 1})
    parts[i] = formula::rotate(norm ? formula::rms_norm(parts[i], weight[i], 1e-3) : parts[i], angles);
  const Tensor y = at::cat(parts, 2);
  y.backward(at::cat({in[3], in[4], in[5]}, 2).to(at::kDouble));
  const Op op = [&](const Tensors& t) {
    const OptionalTensor gains = norm ? OptionalTensor(t[2]) : std::nullopt;
    const Tensor out = at::full_like(t[0], NAN);
    const Tensor in_place = t[0].clone();
    kernels::rope_into(out, t[0], sizes[1], t[1], gains, 1e-3);
    kernels::rope_into(in_place, in_place, sizes[1], t[1], gains, 1e-3);
    const auto grad = kernels::rope_backward(t[3], t[4], t[5], t[1], t[0], gains, 1e-3);
    return Tensors{out, in_place, grad.qkv, norm ? grad.norm_weight : t[2]};
  };
  check_op(device, in, op, {y, y, x.grad(), norm ? weight.grad() : weight}, tolerance(dtype));
}

TEST_P(Kernels, Rope) {
  for (const auto dtype : kDtypes) {
    for (const Shape& sizes : {Shape{3, 1, 1, 4}, {7, 6, 2, 16}, {5, 3, 3, 22}, {33, 4, 1, 80}, {601, 4, 2, 256}}) {
      for (const bool norm : {false, true}) {
        SCOPED_TRACE(str(dtype, " ", at::IntArrayRef(sizes), norm ? " with q/k norm" : ""));
        check_rope(device(), dtype, sizes, norm);
      }
    }
  }
}

void check_attention(at::Device device, at::ScalarType dtype, const Shape& sizes, bool masked) {
  const Shape heads{sizes[1], sizes[2], sizes[2]};
  const Tensors in{random({2, sizes[0], c10::sum_integers(heads), sizes[3]}, dtype),
                   random({2, sizes[0], sizes[1], sizes[3]}, dtype)};
  const Tensor x = leaf(in[0]);
  const Tensors parts = x.split_with_sizes(heads, 2);
  // The second document begins here.
  const int64_t cut = masked ? sizes[0] * 3 / 4 : 0;
  const auto within = [&](int64_t first, int64_t end) {
    return formula::attention(parts[0].slice(1, first, end), parts[1].slice(1, first, end),
                              parts[2].slice(1, first, end));
  };
  const Tensor y = at::cat({within(0, cut), within(cut, sizes[0])}, 1);
  y.backward(in[1].to(at::kDouble));
  const Op op = [&](const Tensors& t) {
    const at::AutoGradMode recording(true);
    const Tensor joined = t[0].detach().requires_grad_();
    const Tensors qkv = joined.split_with_sizes(heads, 2);
    AttentionSpec spec;
    if (masked)
      spec.mask = document_mask(DocumentBounds((at::arange(sizes[0], t[0].device()) == cut).expand({2, -1})), dtype);
    const Tensor out = attention(qkv[0], qkv[1], qkv[2], spec).out;
    out.backward(t[1]);
    return Tensors{out.detach(), joined.grad()};
  };
  check_op(device, in, op, {y, x.grad()}, 2 * tolerance(dtype), /*misalign=*/false);  // Probabilities are rounded too.
}

TEST_P(Kernels, Attention) {
  for (const auto dtype : {at::kFloat, at::kBFloat16}) {
    for (const Shape& sizes : {Shape{1, 2, 1, 8},
                               {37, 4, 2, 16},
                               {9, 3, 3, 22},
                               {130, 2, 1, 160},
                               {70, 4, 2, 256},
                               {256, 4, 2, 64},
                               {64, 2, 1, 256}}) {
      SCOPED_TRACE(str(dtype, " ", at::IntArrayRef(sizes)));
      for (const bool masked : {false, true}) check_attention(device(), dtype, sizes, masked);
    }
  }
  check_attention(device(), at::kHalf, {200, 4, 1, 64}, false);
  check_attention(device(), at::kHalf, {192, 4, 1, 64}, true);
}

TEST_P(Kernels, CrossEntropyWholeAndInParts) {
  for (const auto dtype : kDtypes) {
    for (const int64_t vocab : {2, 67, 2048, 50'257, 128'256}) {
      SCOPED_TRACE(str(dtype, " ", vocab));
      const Tensors in{random({6, vocab}, dtype) * 5, at::tensor({0L, vocab - 1, -100L, vocab / 2, vocab / 3, 1L}),
                       at::full({1}, 64.0F)};
      const Tensor x = leaf(in[0]);
      const Tensor losses = at::cross_entropy_loss(x, in[1], {}, at::Reduction::None);
      (losses.sum() * 64).backward();
      const Op op = [&](const Tensors& t) {
        const Tensor whole = t[0].clone();
        const Tensor split = t[0].clone();
        const Tensors parts = split.tensor_split(2, 1);
        const Tensor lse = at::logaddexp(kernels::row_log_sum_exp(parts[0]), kernels::row_log_sum_exp(parts[1]));
        const Tensor first = kernels::cross_entropy_(parts[0], t[1], t[2], 0, lse);
        return Tensors{kernels::cross_entropy_(whole, t[1], t[2]),
                       whole,
                       kernels::cross_entropy_(t[0], t[1], {}),
                       t[0],
                       first + kernels::cross_entropy_(parts[1], t[1], t[2], parts[0].size(1), lse),
                       split};
      };
      check_op(device(), in, op, {losses, x.grad(), losses, in[0], losses, x.grad()}, tolerance(dtype));
    }
  }
}

TEST_P(Kernels, EmbeddingWithRepeatedUnusedAndForeignIds) {
  for (const auto dtype : kDtypes) {
    for (const auto& [tokens, width] : {std::pair{1, 1}, {40, 13}, {5000, 264}}) {
      SCOPED_TRACE(str(dtype, " ", tokens, " x ", width));
      const Tensor ids = at::randint(60, {tokens}, at::kLong).masked_fill(at::arange(tokens) % 3 == 0, 17);
      const Tensors in{random({90, width}, dtype), ids, random({tokens, width}, dtype)};
      const Tensor table = leaf(in[0]);
      const Tensor y = at::embedding(at::cat({at::zeros({10, width}, at::kDouble), table}), ids);
      y.backward(in[2].to(at::kDouble));
      const Op op = [](const Tensors& t) {
        const Tensor fresh = at::full_like(t[0], NAN, at::kFloat);
        const Tensor added = at::ones_like(fresh);
        kernels::embedding_backward_into(fresh, t[2], t[1], 10, /*accumulate=*/false);
        kernels::embedding_backward_into(added, t[2], t[1], 10, /*accumulate=*/true);
        return Tensors{kernels::embedding(t[0], t[1], 10), fresh, added};
      };
      check_op(device(), in, op, {y, table.grad(), table.grad() + 1}, tolerance(at::kFloat));
    }
  }
}

TEST_P(Kernels, MatmulKeepsFp32AndIgnoresOldContents) {
  for (const auto dtype : kDtypes) {
    const Tensors in{random({301, 24}, dtype), random({301, 37}, dtype)};
    const Tensor product = in[0].to(at::kDouble).t().mm(in[1].to(at::kDouble));
    const Op op = [](const Tensors& t) {
      const Tensor fresh = t[0].new_full({24, 37}, NAN, at::kFloat);
      const Tensor added = at::ones_like(fresh);
      kernels::matmul_into(fresh, t[0].t(), t[1]);
      kernels::matmul_into(added, t[0].t(), t[1], /*accumulate=*/true);
      return Tensors{fresh, added};
    };
    check_op(device(), in, op, {product, product + 1}, tolerance(at::kFloat));
  }
}

TEST_P(Kernels, NormalNumbersDependOnlyOnKeyAndGlobalIndex) {
  const auto draw = [](at::Device where, const Shape& sizes, const Shape& offsets, uint64_t key) {
    Tensor part = at::empty(sizes, at::TensorOptions(where));
    kernels::fill_normal(part, offsets, {4, 250, 301}, key, 1, 2);
    return part.cpu();
  };
  const Tensor whole = draw(device(), {4, 250, 301}, {0, 0, 0}, 7);
  EXPECT_TRUE(
      at::equal(draw(device(), {2, 9, 100}, {1, 30, 201}, 7), whole.slice(0, 1, 3).slice(1, 30, 39).slice(2, 201)));
  EXPECT_TRUE(is_close(whole, draw(at::kCPU, {4, 250, 301}, {0, 0, 0}, 7), 1e-6));
  const Tensor unit = (whole.flatten() - 1) / 2;
  const Tensor other = (draw(device(), {4, 250, 301}, {0, 0, 0}, 8).flatten() - 1) / 2;
  EXPECT_NEAR(unit.mean().item<double>(), 0, 0.01);
  EXPECT_NEAR(unit.var().item<double>(), 1, 0.01);
  EXPECT_NEAR(unit.pow(4).mean().item<double>(), 3, 0.1);
  EXPECT_NEAR((unit * other).mean().item<double>(), 0, 0.01);
  EXPECT_NEAR((unit * unit.roll(1)).mean().item<double>(), 0, 0.01);
}

TEST(KernelChecks, NameTheOpAndTheArgument) {
  EXPECT_TRUE(throws<std::invalid_argument>([] { kernels::activate_backward(at::ones({8, 3}), at::ones({8, 8}), {}); },
                                            {"activate_backward: grad has shape [8, 3]; expected [8, 4]"}));
  EXPECT_TRUE(
      throws<std::invalid_argument>([] { kernels::add_rms_norm(at::ones({2, 4}), {}, at::ones({4}, at::kHalf), 1); },
                                    {"add_rms_norm: weight has dtype Half"}));
}

}  // namespace
}  // namespace rhea::test
