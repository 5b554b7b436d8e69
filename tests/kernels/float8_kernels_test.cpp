// Quantizing to FP8, and products in it, against fp64.
#include <ATen/core/dispatch/Dispatcher.h>

#include "rhea/framework/nn/attention/function.h"
#include "rhea/kernels/common/beside_collectives.h"
#include "rhea/kernels/common/op.h"
#include "rhea/kernels/gemm/float8/float8_matmul.h"
#include "rhea/kernels/rms_norm/rms_norm.h"
#include "rhea/kernels/rope/rope.h"
#include "rhea/kernels/routing/routing.h"
#include "support/formulas.h"
#include "support/kernel_check.h"

namespace rhea::test {
namespace {

using formula::gated;
using formula::leaf;

ON_EACH_DEVICE(Float8Kernels);

TEST_P(Float8Kernels, CodesAreTransposedAsTheyAre) {
  const Tensor codes = (50 * at::randn({144, 272})).to(at::kFloat8_e4m3fn).to(device());
  EXPECT_TRUE(at::equal(kernels::transposed_float8({codes}).values.view(at::kByte), codes.view(at::kByte).t()));
}

Tensor new_range(at::Device device, float unit) { return at::tensor({unit, 0.0F, 0.0F, 0.0F}).to(device); }
Tensor decoded(const Operand& x) { return x.values.cpu().to(at::kFloat).to(at::kDouble) * x.range[0].item<float>(); }

/// Each value is the nearest that E4M3 has, or the largest. Some ops round to bf16 on the way.
void expect_quantized(const Operand& actual, const Tensor& exact, bool is_rounded_twice = false) {
  const double first_rounding = is_rounded_twice ? 0x1p-8 : 0;
  const auto unit = actual.range[0].item<float>();
  const Tensor wanted = exact.detach().clamp(-448 * unit, 448 * unit);
  const Tensor half_step = (wanted.abs().log2().floor() - 4).exp2().clamp_min(unit / 1024);
  EXPECT_LE((((decoded(actual) - wanted).abs() - first_rounding * wanted.abs()) / half_step).max().item<double>(),
            1.001);
  EXPECT_NEAR(actual.range[1].item<float>() / exact.abs().max().item<double>(), 1, 1e-5 + first_rounding);
}

TEST_P(Float8Kernels, EverySourceQuantizesBothWaysAndFindsItsLargestValue) {
  for (const auto& [rows, columns] : {std::pair{16L, 16L}, {144L, 272L}, {400L, 128L}}) {
    SCOPED_TRACE(str(rows, " x ", columns));
    const Tensor x = random({rows, columns}, at::kBFloat16).to(device());
    const auto both = kernels::quantize(x, new_range(device(), 0x1p-8), kernels::Layouts::kBoth);  // Saturates at 1.75.
    expect_quantized(both.plain, leaf(x));
    expect_quantized(both.transposed, leaf(x).t());

    const Tensor weight = random({columns}, at::kBFloat16).to(device());
    const Tensor range = new_range(device(), 0x1p-4);
    const auto norm = kernels::add_rms_norm(x, {}, weight, 1e-5, range);
    expect_quantized({norm.normed, range}, formula::rms_norm(leaf(x), leaf(weight), 1e-5));
    EXPECT_TRUE(at::equal(decoded(kernels::transposed_rms_norm(x, norm.inverse_rms, weight, range)).t(),
                          decoded({norm.normed, range})));

    const Tensor gate_up = random({rows, 2 * columns}, at::kBFloat16).to(device());
    const Tensor input = leaf(gate_up);
    gated(input).backward(leaf(x).detach());
    expect_quantized(kernels::quantized_swiglu(gate_up, new_range(device(), 0x1p-4)), gated(input));
    const auto grad =
        kernels::quantized_swiglu_backward(x, gate_up, new_range(device(), 0x1p-3), new_range(device(), 0x1p-5));
    expect_quantized(grad.gate_up.plain, input.grad());
    expect_quantized(grad.gate_up.transposed, input.grad().t());
    expect_quantized(grad.transposed_hidden, gated(input).t());
  }
}

TEST_P(Float8Kernels, ATransposeIsAViewOnlyWhereProductsReadEitherWay) {
  const bool views = !on_gpu() || kernels::major_capability_of(new_range(device(), 1)) == 10;
  const Tensor x = random({144, 272}, at::kBFloat16).to(device());
  const Tensor gate_up = random({144, 544}, at::kBFloat16).to(device());
  const Tensor range = new_range(device(), 0x1p-4);
  const auto gradient = kernels::quantized_swiglu_backward(x, gate_up, range, range).gate_up;
  for (const auto& [plain, transposed] :
       {kernels::quantize(x, range, kernels::Layouts::kBoth), kernels::quantize_to_e5m2(x, range), gradient}) {
    EXPECT_EQ(transposed.values.is_alias_of(plain.values), views);
    EXPECT_EQ(kernels::transposed_float8(gradient.plain).values.is_alias_of(gradient.plain.values), views);
  }

  // Any GPU can run the kernel without the transpose.
  std::vector<c10::IValue> stack{x, gate_up, range, range, false};
  c10::Dispatcher::singleton().findSchemaOrThrow("rhea::quantized_swiglu_backward", "").callBoxed(stack);
  EXPECT_TRUE(at::equal(decoded({stack[0].toTensor(), range}), decoded(gradient.plain)));
  EXPECT_TRUE(stack[1].isNone() || !stack[1].toTensor().defined());
}

// Hopper's kernel quantizes the first three, in tiles that stick out. 20 channels and sinks take a pass of their own.
TEST_P(Float8Kernels, AttentionQuantizesTheResultThatItReturns) {
  for (const auto& [length, size, has_sinks] :
       {std::tuple{300L, 128L, false}, {129L, 64L, false}, {7L, 88L, false}, {48L, 20L, false}, {48L, 32L, true}}) {
    SCOPED_TRACE(str(length, " x ", size));
    const Tensors heads = random({2, length, 8, size}, at::kBFloat16).to(device()).split_with_sizes({4, 2, 2}, 2);
    AttentionSpec spec{.sinks = has_sinks ? OptionalTensor(at::randn({4}, device())) : std::nullopt};
    const Tensor wide = attention(heads[0], heads[1], heads[2], spec).out;
    const Tensor range = new_range(device(), 0x1p-8);
    spec.out_range = range;
    const Attended attended = attention(heads[0], heads[1], heads[2], spec);
    EXPECT_TRUE(at::equal(attended.out, wide));
    expect_quantized({attended.codes, range}, leaf(wide));
  }
}

TEST_P(Float8Kernels, Float8ProductsApplyBothUnits) {
  const auto operand = [&](int64_t rows, float unit) {
    return kernels::quantize(random({rows, 208}, at::kBFloat16).to(device()), new_range(device(), unit),
                             kernels::Layouts::kPlain)
        .plain;
  };
  const Operand a = operand(48, 0x1p-6);
  const Operand b = operand(80, 0x1p-3);
  const Tensor expected = decoded(a).mm(decoded(b).t());
  const Tensor bias = 10 * random({80}, at::kBFloat16).to(device());
  const Tensor out = bias.new_empty({48, 80});
  kernels::float8_matmul_into(out, a, b, {.bias = bias, .fast = true});
  EXPECT_TRUE(is_close(out, expected + bias.cpu(), tolerance(at::kBFloat16)));
  const Tensor twice = at::full_like(out, NAN, at::kFloat);
  for (const bool accumulate : {false, true}) kernels::float8_matmul_into(twice, a, b, {.accumulate = accumulate});
  EXPECT_TRUE(is_close(twice, 2 * expected, 0x1p-11));  // Hopper's tensor cores sum FP8 products in about 14 bits.
}

TEST_P(Float8Kernels, AnyNumberOfRowsMayStayAsTheyLie) {
  const Tensor x = random({131, 48}, at::kBFloat16).to(device());
  expect_quantized(kernels::quantize(x, new_range(device(), 0x1p-6), kernels::Layouts::kPlain).plain, leaf(x));
}

TEST_P(Float8Kernels, E5m2KeepsValuesFarBelowTheLargestAndMultiplies) {
  const Tensor x = (at::randn({144, 272}).sign() * (-28 * at::rand({144, 272})).exp2()).to(device(), at::kBFloat16);
  const auto [plain, transposed] = kernels::quantize_to_e5m2(x, new_range(device(), 0x1p-8));
  EXPECT_LE((decoded(plain) / leaf(x) - 1).abs().max().item<double>(), 0x1p-3);
  EXPECT_TRUE(at::equal(decoded(transposed), decoded(plain).t()));
  const Operand b = kernels::quantize(random({48, 272}, at::kBFloat16).to(device()), new_range(device(), 0x1p-6),
                                      kernels::Layouts::kPlain)
                        .plain;
  const Tensor out = x.new_empty({144, 48}, at::kFloat);
  kernels::float8_matmul_into(out, plain, b);
  EXPECT_TRUE(is_close(out, decoded(plain).mm(decoded(b).t()), 0x1p-11));
}

TEST_P(Float8Kernels, RopesDerivativeQuantizesWithAnyPairsAndNorm) {
  for (const auto& [pairs, rotated, has_norm] : {std::tuple{RopePairs::kHalves, 48, false},
                                                 {RopePairs::kHalves, 16, true},
                                                 {RopePairs::kNeighbours, 32, false}}) {
    const Tensors in{random({2, 9, 4, 48}, at::kBFloat16), random({2, 9, 2, 48}, at::kBFloat16),
                     random({2, 9, 2, 48}, at::kBFloat16), random({2, 9, 8, 48}, at::kBFloat16),
                     random({2, 48}, at::kBFloat16)};
    const Tensor table = at::randn({9, rotated});
    const auto backward = [&](const at::TensorOptions& options, const OptionalTensor& range) {
      const auto for_norm = [&](const Tensor& x) { return has_norm ? OptionalTensor(x.to(options)) : std::nullopt; };
      return kernels::rope_backward(in[0].to(options), in[1].to(options), in[2].to(options), table.to(options.device()),
                                    for_norm(in[3]), for_norm(in[4]), 1e-5, {}, pairs, 0, range)
          .qkv;
    };
    const Tensor range = new_range(device(), 0x1p-4);
    expect_quantized({backward(at::device(device()).dtype(at::kBFloat16), range), range},
                     leaf(backward(at::kFloat, {})));
  }
}

/// Codes of -1, 0 and 1, whose sums are exact in the tensor cores and in bf16.
Operand signs(at::IntArrayRef shape, float unit, at::Device device) {
  return {at::randint(-1, 2, shape, at::kFloat).to(at::kFloat8_e4m3fn).to(device), new_range(device, unit)};
}

// The sizes are too small for the fused kernel, less than a tile, and more tiles than a GPU has clusters.
TEST_P(Float8Kernels, GatedUnitsAndTheirDerivative) {
  for (const auto& [rows, dim, width] :
       {std::array{32L, 48L, 16L}, {144L, 400L, 144L}, {on_gpu() ? 4368L : 272L, 144L, on_gpu() ? 2064L : 528L}}) {
    SCOPED_TRACE(rows);
    const kernels::BesideCollectives dealing_tiles_out(rows == 144);
    const Operand x = signs({rows, dim}, 0.5, device());
    const Operand weight = signs({2 * width, dim}, 0.25, device());
    const auto [gate_up, hidden] = kernels::float8_units(x, weight, new_range(device(), 0x1p-4), at::kBFloat16);
    const Tensor exact = leaf(decoded(x).mm(decoded(weight).t()));
    EXPECT_TRUE(is_close(gate_up, exact, 0));
    expect_quantized(hidden, gated(exact));

    const Operand grad = signs({rows, dim}, 2, device());
    const Operand down = signs({width, dim}, 0x1p-4, device());
    gated(exact).backward(decoded(grad).mm(decoded(down).t()));
    const auto [inner, units] =
        kernels::float8_units_backward(grad, down, gate_up, new_range(device(), 0x1p-3), new_range(device(), 0x1p-5))
            .codes;
    expect_quantized(inner.plain, exact.grad());
    expect_quantized(inner.transposed, exact.grad().t());
    expect_quantized(units, gated(exact).t());
  }
}

/// The four experts have two tiles, no token, less than a tile, and a tile and a bit. Rows are left over after them.
void check_experts(at::Device device, int64_t dim, int64_t width, bool has_biases) {
  SCOPED_TRACE(str(dim, " x ", width));
  const Tensor ids = at::tensor({0L, 2L, 3L, -1L})
                         .repeat_interleave(at::tensor({500L, 70L, 270L, 167L}))
                         .index_select(0, at::randperm(1007));
  const Operand x = signs({1007, dim}, 0.5, device);
  const Operand grad = signs({1007, dim}, 2, device);
  const Operand w13 = signs({4, 2 * width, dim}, 0.25, device);
  const Operand stack = signs({width, 4, dim}, 0x1p-4, device);
  const Operand w2{stack.values.transpose(0, 1), stack.range};
  const auto [row_of, index, ends] =
      kernels::sort_by_expert(ids.view({-1, 1}).to(device), 4, 0, 1007, kernels::float8_row_alignment(x.values));
  kernels::Routing routing{index, ends, {.weights = at::rand(index.sizes(), device) * (index >= 0)}};
  if (has_biases) {  // They are zeros, and only choose the path without epilogues.
    routing.units.biases = at::zeros({1, 2 * width}, at::device(device).dtype(at::kBFloat16));
    routing.units.bias_rows = at::zeros_like(index);
  }

  const auto used = ends[3].item<int64_t>();
  const Tensor token = index.cpu().slice(0, 0, used);
  const Tensor expert = at::bucketize(at::arange(used), ends.cpu().to(at::kLong), false, /*right=*/true);
  const auto sorted = [&](const Operand& tokens) { return decoded(tokens).index({token}) * (token >= 0).unsqueeze(1); };
  const auto times = [&](const Tensor& rows, const Operand& matrices) {
    return at::matmul(rows, decoded(matrices).mT()).index({expert, at::arange(used)});
  };
  const auto in_use = [&](const Operand& codes, int64_t axis) {
    return Operand{codes.values.narrow(axis, 0, used), codes.range};
  };
  const Tensor exact = leaf(times(sorted(x), w13));
  const Tensor p = leaf(routing.units.weights.value_or(Tensor()).slice(0, 0, used));
  const Tensor exact_hidden = p.unsqueeze(1) * gated(exact);
  exact_hidden.backward(times(sorted(grad), w2));

  const bool twice = has_biases || device.is_cpu();
  const auto [gate_up, hidden] = kernels::float8_units(x, w13, new_range(device, 0x1p-4), at::kBFloat16, routing);
  EXPECT_TRUE(is_close(gate_up.slice(0, 0, used), exact, 0));
  expect_quantized(in_use(hidden, 0), exact_hidden, twice);
  const auto [inner, wide] =
      kernels::float8_units_backward(grad, w2, gate_up, new_range(device, 0x1p-3), new_range(device, 0x1p-5), routing);
  expect_quantized(in_use(inner.gate_up.plain, 0), exact.grad(), twice);
  expect_quantized(in_use(inner.gate_up.transposed, 1), exact.grad().t(), twice);
  expect_quantized(in_use(inner.transposed_hidden, 1), exact_hidden.t(), twice);
  EXPECT_TRUE(is_close(wide.weights.slice(0, 0, used), p.grad(), 1e-5));

  const Operands inputs = kernels::gather_sorted(x, index, ends, kernels::Layouts::kBoth);
  EXPECT_TRUE(is_close(kernels::float8_expert_matmul(inputs.plain, w2, ends, at::kBFloat16).slice(0, 0, used),
                       times(sorted(x), w2), 0));
  const Operand other = signs({width, index.size(0)}, 0.25, device);
  const Tensor outer = at::matmul(decoded(in_use(other, 1)) * (expert == at::arange(4).view({4, 1, 1})), sorted(x));
  for (const auto& [dtype, count] : {std::pair{at::kBFloat16, 1}, {at::kFloat, 2}}) {
    const Tensor out = gate_up.new_full(outer.sizes(), NAN, dtype);
    for (int i = 0; i < count; ++i)
      kernels::float8_expert_outer_into(out, other, inputs.transposed, ends, /*accumulate=*/i > 0);
    EXPECT_TRUE(is_close(out, count * outer, 0)) << dtype;
  }
}

TEST_P(Float8Kernels, ExpertsProductsAndTheirGradients) {
  check_experts(device(), 336, 272, /*has_biases=*/false);
  check_experts(device(), 144, 48, /*has_biases=*/true);
  const kernels::BesideCollectives dealing_tiles_out(true);
  check_experts(device(), 32, 16, /*has_biases=*/false);
}

}  // namespace
}  // namespace rhea::test
