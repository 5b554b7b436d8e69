#include "rhea/kernels/matmul/matmul.h"

#include "rhea/kernels/common/op.h"

namespace rhea::kernels {
namespace {

void product(const Tensor& out, const Tensor& a, const Tensor& b, bool accumulate) {
  const ArgCheck check("matmul_into");
  check("a", a).floating().dims(2);
  check("b", b).like(a).dims(2).shape({a.size(1), b.size(1)});
  check("out", out).beside(a).shape({a.size(0), b.size(1)});
  if (out.dtype() != a.dtype()) check("out", out).dtype(at::kFloat);
  if (out.is_meta() || out.numel() == 0) return;

  const int beta = accumulate ? 1 : 0;
  if (a.size(1) == 0) {
    if (!accumulate) out.zero_();
  } else if (out.is_cuda() && out.dtype() != a.dtype()) {
    Tensor result = out;
    at::addmm_out(result, out, a, b, at::kFloat, beta);
  } else {
    out.addmm_(a.to(out.dtype()), b.to(out.dtype()), beta);
  }
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(rhea, library) {
  define<product>(library, "matmul_into(Tensor(a!) out, Tensor a, Tensor b, bool accumulate) -> ()");
}

void matmul_into(const Tensor& out, const Tensor& a, const Tensor& b, bool accumulate) {
  call<product>("rhea::matmul_into", out, a, b, accumulate);
}

}  // namespace rhea::kernels
