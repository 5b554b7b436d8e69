#include "rhea/kernels/gemm/dense/matmul.h"

#include "rhea/kernels/common/op.h"
#include "rhea/kernels/common/slow_path.h"
#include "rhea/kernels/gemm/dense/own_product.h"

namespace rhea::kernels {
namespace {

bool suits_cublas_lt(const Tensor& out, const Tensor& a, const Tensor& b, const OptionalTensor& bias) {
  return out.is_cuda() && a.element_size() == 2 && out.stride(1) == 1 && (!bias || is_aligned(*bias)) &&
         std::ranges::all_of(Tensors{out, a, b}, is_aligned);
}

void product(const Tensor& out, const Tensor& a, const Tensor& b, const OptionalTensor& bias, bool accumulate);

/// cuBLASLt's fast kernels need each matrix's contiguous side to be a multiple of 8, even if its strides are. So a long
/// side that is not, such as a vocabulary, has its last few indices multiplied by themselves.
bool split_odd_side(const Tensor& out, const Tensor& a, const Tensor& b, const OptionalTensor& bias, bool accumulate) {
  constexpr int64_t kMultiple = 8, kLong = 512;
  const auto cut = [](const Tensor& x, int64_t axis, int part) {
    return x.tensor_split(at::IntArrayRef{x.size(axis) / kMultiple * kMultiple}, axis)[part];
  };
  const auto is_odd = [](const Tensor& x, int64_t axis) {
    return x.stride(axis) == 1 && x.size(axis) > kLong && x.size(axis) % kMultiple != 0;
  };
  for (const int part : {0, 1}) {
    if (is_odd(out, 1)) {
      product(cut(out, 1, part), a, cut(b, 1, part), bias ? OptionalTensor(cut(*bias, 0, part)) : bias, accumulate);
    } else if (is_odd(a, 0)) {
      product(cut(out, 0, part), cut(a, 0, part), b, bias, accumulate);
    } else if (is_odd(a, 1) || is_odd(b, 0)) {
      product(out, cut(a, 1, part), cut(b, 0, part), part == 0 ? bias : std::nullopt, accumulate || part == 1);
    } else {
      return false;
    }
  }
  return true;
}

void product(const Tensor& out, const Tensor& a, const Tensor& b, const OptionalTensor& bias, bool accumulate) {
  const ArgCheck check("matmul_into");
  check("a", a).floating().dims(2);
  check("b", b).like(a).dims(2).shape({a.size(1), b.size(1)});
  check("out", out).beside(a).shape({a.size(0), b.size(1)});
  if (out.dtype() != a.dtype()) check("out", out).dtype(at::kFloat);
  if (bias) check("bias", *bias).like(a).like(out).shape({b.size(1)}).contiguous();
  check.that(!bias || !accumulate, "a bias cannot be combined with accumulation");
  if (out.is_meta() || out.numel() == 0) return;

  constexpr int64_t kWorthAWord = int64_t{1} << 32, kFewestRows = 256;  // Multiplications.
  if (a.is_cuda() && a.element_size() == 2 && out.numel() * a.size(1) >= kWorthAWord && a.size(0) >= kFewestRows &&
      std::min(a.size(1), b.size(1)) >= kFewestRows && !suits_cublas_lt(out, a, b, bias)) {
    SlowPathLog::report(c10::str("a matmul of ", a.sizes(), " and ", b.sizes(),
                                 " takes a slow path. A layer's sizes should be multiples of 8."));
  }
  const int beta = accumulate ? 1 : 0;
  Tensor result = out;
  if (a.size(1) > 0 && suits_cublas_lt(out, a, b, bias)) {
    if (!split_odd_side(out, a, b, bias, accumulate)) run_on_cublas_lt({out, a, b, bias, accumulate});
  } else if (bias) {
    at::addmm_out(result, *bias, a, b);
  } else if (a.size(1) == 0) {
    if (!accumulate) out.zero_();
  } else if (out.is_cuda() && out.dtype() != a.dtype()) {
    at::addmm_out(result, out, a, b, at::kFloat, beta);
  } else {
    out.addmm_(a.to(out.dtype()), b.to(out.dtype()), beta);
  }
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(rhea, library) {
  define<product>(library, "matmul_into(Tensor(a!) out, Tensor a, Tensor b, Tensor? bias, bool accumulate) -> ()");
}

void matmul_into(const Tensor& out, const Tensor& a, const Tensor& b, bool accumulate, const OptionalTensor& bias) {
  call<product>("rhea::matmul_into", out, a, b, bias, accumulate);
}

bool add_matmul_stochastically(const Tensor& sum, const Tensor& a, const Tensor& b, int64_t seed) {
  if (sum.numel() < kFewestOwnResults || a.size(1) == 0 || a.stride(1) == 1 || !suits_cublas_lt(sum, a, b, {}) ||
      !suits_own_product({sum, a, b})) {
    return false;
  }
  const ArgCheck check("add_matmul_stochastically");
  check("b", b).like(a).shape({a.size(1), b.size(1)});
  check("sum", sum).like(a).shape({a.size(0), b.size(1)});
  run_own_product({.out = sum, .a = a, .b = b, .accumulate = true}, seed);
  return true;
}

Tensor matmul(const Tensor& a, const Tensor& b, const OptionalTensor& bias) {
  Tensor out = a.new_empty({a.size(0), b.size(-1)});
  call<product>("rhea::matmul_into", out, a, b, bias, false);
  return out;
}

}  // namespace rhea::kernels
