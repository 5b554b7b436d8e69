#include "rhea/kernels/gemm/grouped/grouped_matmul.h"

#include "rhea/kernels/common/op.h"
#include "rhea/kernels/common/slow_path.h"
#include "rhea/kernels/gemm/dense/matmul.h"
#include "rhea/kernels/gemm/grouped/launch.h"

namespace rhea::kernels {
namespace {

bool has_libtorch_kernel(const Tensor& a, const Tensor& b, const Tensor& ends) {
  constexpr int64_t kMostGroups = 1023;
  const auto aligned = [](const Tensor& x) { return x.size(-1) % 8 == 0 && is_aligned(x); };
  return (is_hopper(a) || major_capability_of(a) == 10) && a.scalar_type() == at::kBFloat16 && aligned(a) &&
         aligned(b) && ends.size(0) <= kMostGroups;
}

void launch_general(const GroupedArgs& args, const Tensor& a) {
  if (a.element_size() != 2)
    SlowPathLog::report(
        "the experts' product takes a slow path, without tensor cores. Those need bfloat16 or float16.");
  RHEA_LAUNCH(a, launch_grouped, args);
}

Tensor rows_of_group(const Tensor& x, const Tensor& ends, int64_t group) {
  const int32_t* end = address<int32_t>(ends) + group;
  return x.slice(0, group > 0 ? end[-1] : 0, *end);
}

Tensor by_rows(const Tensor& x, const Tensor& matrices, const Tensor& ends) {
  const ArgCheck check("grouped_matmul");
  check("x", x).floating().dims(2).contiguous();
  check("ends", ends).beside(x).dtype(at::kInt).dims(1).contiguous();
  check("matrices", matrices).like(x).dims(3).shape({ends.size(0), x.size(1), matrices.size(2)});
  check("matrices, or their transpose,", matrices.is_contiguous() ? matrices : matrices.mT()).contiguous();
  if (has_libtorch_kernel(x, matrices, ends)) return at::_grouped_mm(x, matrices, ends);

  Tensor out = x.new_empty({x.size(0), matrices.size(2)});
  for (int64_t g = 0; x.is_cpu() && g < ends.size(0); ++g)
    matmul_into(rows_of_group(out, ends, g), rows_of_group(x, ends, g), matrices[g]);
  const GroupedArgs args{.out = address(out),
                         .a = address(x),
                         .b = address(matrices),
                         .ends = address<int32_t>(ends),
                         .groups = ends.size(0),
                         .rows = x.size(0),
                         .a_width = x.size(1),
                         .out_width = out.size(1),
                         .b_k_stride = matrices.stride(1),
                         .b_n_stride = matrices.stride(2),
                         .dtype = dtype_of(x)};
  if (x.is_cuda()) launch_general(args, x);
  return out;
}

void outer(const Tensor& out, const Tensor& a, const Tensor& b, const Tensor& ends, bool accumulate) {
  const ArgCheck check("grouped_outer_into");
  check("a", a).floating().dims(2).contiguous();
  check("b", b).like(a).dims(2).shape({a.size(0), b.size(1)}).contiguous();
  check("ends", ends).beside(a).dtype(at::kInt).dims(1).contiguous();
  check("out", out).beside(a).shape({ends.size(0), a.size(1), b.size(1)}).contiguous();
  if (out.dtype() != a.dtype()) check("out", out).dtype(at::kFloat);
  if (has_libtorch_kernel(a, b, ends)) {
    const Tensor product = at::_grouped_mm(a.t(), b, ends);
    static_cast<void>(accumulate ? out.add_(product) : out.copy_(product));
    return;
  }
  for (int64_t g = 0; a.is_cpu() && g < ends.size(0); ++g)
    matmul_into(out[g], rows_of_group(a, ends, g).t(), rows_of_group(b, ends, g), accumulate);
  const GroupedArgs args{.out = address(out),
                         .a = address(a),
                         .b = address(b),
                         .ends = address<int32_t>(ends),
                         .groups = ends.size(0),
                         .a_width = a.size(1),
                         .out_width = b.size(1),
                         .outer = true,
                         .accumulate = accumulate,
                         .dtype = dtype_of(a),
                         .out_is_fp32 = out.scalar_type() == at::kFloat};
  if (a.is_cuda()) launch_general(args, a);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(rhea, library) {
  define<by_rows>(library, "grouped_matmul(Tensor x, Tensor matrices, Tensor ends) -> Tensor");
  define<outer>(library, "grouped_outer_into(Tensor(a!) out, Tensor a, Tensor b, Tensor ends, bool accumulate) -> ()");
}

Tensor grouped_matmul(const Tensor& x, const Tensor& matrices, const Tensor& ends) {
  return call<by_rows>("rhea::grouped_matmul", x, matrices, ends);
}

void grouped_outer_into(const Tensor& out, const Tensor& a, const Tensor& b, const Tensor& ends, bool accumulate) {
  call<outer>("rhea::grouped_outer_into", out, a, b, ends, accumulate);
}

}  // namespace rhea::kernels
