#include "rhea/framework/train/meta_kernels.h"

#include <ATen/ATen.h>
#include <ATen/ExpandUtils.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

namespace rhea {
namespace {

at::Tensor where_shape(const at::Tensor& condition, const at::Tensor& a, const at::Tensor& b) {
  const auto shape = at::infer_size(condition.sizes(), at::infer_size(a.sizes(), b.sizes()));
  return at::empty(shape, at::device(at::kMeta).dtype(at::result_type(a, b)));
}

at::Tensor solution_shape(const at::Tensor& /*a*/, const at::Tensor& b, bool /*upper*/, bool /*left*/, bool /*unit*/) {
  return at::empty_like(b);
}

}  // namespace

std::shared_ptr<torch::Library> lend_meta_kernels() {
  auto library =
      std::make_shared<torch::Library>(torch::Library::IMPL, "aten", c10::DispatchKey::Meta, __FILE__, __LINE__);
  const auto lend = [&](const std::string& name, const std::string& overload, auto kernel) {
    const auto op = c10::Dispatcher::singleton().findSchemaOrThrow(("aten::" + name).c_str(), overload.c_str());
    if (!op.hasKernelForDispatchKey(c10::DispatchKey::Meta))
      library->impl((overload.empty() ? name : name + "." + overload).c_str(), kernel);
  };
  lend("where", "self", TORCH_FN(where_shape));
  lend("linalg_solve_triangular", "", TORCH_FN(solution_shape));
  return library;
}

}  // namespace rhea
