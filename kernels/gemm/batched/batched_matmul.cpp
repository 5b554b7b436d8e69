#include "rhea/kernels/gemm/batched/batched_matmul.h"

#include <ATen/OpMathType.h>

#include "rhea/kernels/common/beside_collectives.h"
#include "rhea/kernels/common/op.h"
#include "rhea/kernels/gemm/batched/launch.h"

namespace rhea::kernels {
namespace {

/// cuBLAS on a GPU, and on the CPU the twin.
Tensor general_product(const Tensor& a, const Tensor& b, double alpha, const OptionalTensor& addend, double beta) {
  const at::ScalarType type = a.is_cpu() ? at::toOpMathType(a.scalar_type()) : a.scalar_type();
  if (addend) return at::baddbmm(addend->to(type), a.to(type), b.to(type), beta, alpha);
  return a.new_empty({a.size(0), a.size(1), b.size(2)}, type).baddbmm_(a.to(type), b.to(type), 0, alpha);
}

bool suits_hopper_kernel(const Tensor& operand) {
  constexpr int64_t kSmallest = 128;  // Below half a tile, most of the kernel's work would be padding.
  const auto fits = [](int64_t size) { return size >= kSmallest && size % 8 == 0 && size <= (1 << 18); };
  return operand.element_size() == 2 && fits(operand.size(1)) && fits(operand.size(2)) && is_aligned(operand);
}

Tensor product(const Tensor& a, const Tensor& b, double alpha, const OptionalTensor& addend, double beta,
               bool symmetric, at::ScalarType dtype) {
  const ArgCheck check("batched_matmul");
  check("a", a).dims(3);
  check("b", b).like(a).dims(3).shape({a.size(0), a.size(2), b.size(2)});
  check("a, or its transpose,", a.is_contiguous() ? a : a.mT()).contiguous();
  check("b, or its transpose,", b.is_contiguous() ? b : b.mT()).contiguous();
  const Shape shape{a.size(0), a.size(1), b.size(2)};
  if (addend) check("addend", *addend).like(a).shape(shape).contiguous();
  check.that(!symmetric || shape[1] == shape[2], "a result of shape ", at::IntArrayRef(shape), " cannot be symmetric");
  if (a.is_meta()) return a.new_empty(shape, dtype);

  const bool beats_cublas = symmetric || addend || dtype != a.scalar_type();
  if (!beats_cublas || !has_hopper_kernels(a) || at::elementSize(dtype) != 2 || !suits_hopper_kernel(a) ||
      !suits_hopper_kernel(b) || (addend && !suits_hopper_kernel(*addend))) {
    return general_product(a, b, alpha, addend, beta).to(dtype);
  }
  Tensor out = a.new_empty(shape, dtype);
  const Tensor counter = tile_counter(a);
  const BatchedMatmulArgs args{.out = address(out),
                               .a = address(a),
                               .b = address(b),
                               .addend = address(addend),
                               .count = static_cast<int>(shape[0]),
                               .m = static_cast<int>(shape[1]),
                               .n = static_cast<int>(shape[2]),
                               .k = static_cast<int>(a.size(2)),
                               .a_is_k_major = a.is_contiguous(),
                               .b_is_k_major = !b.is_contiguous(),
                               .symmetric = symmetric,
                               .alpha = static_cast<float>(alpha),
                               .beta = static_cast<float>(beta),
                               .dtype = dtype_of(a),
                               .out_dtype = dtype_of(out),
                               .next_tile = address<int>(counter)};
  if (args.count > 0) RHEA_LAUNCH_ON_HOPPER(out, launch_batched_matmul, args);
  return out;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(rhea, library) {
  define<product>(library,
                  "batched_matmul(Tensor a, Tensor b, float alpha, Tensor? addend, float beta, bool symmetric, "
                  "ScalarType dtype) -> Tensor");
}

Tensor batched_matmul(const Tensor& a, const Tensor& b, const MatmulOptions& o) {
  return call<product>("rhea::batched_matmul", a, b, o.alpha, o.addend, o.beta, o.symmetric,
                       o.dtype.value_or(a.scalar_type()));
}

}  // namespace rhea::kernels
