#include "rhea/framework/plan/meta_kernels.h"

#include <ATen/ATen.h>
#include <ATen/ExpandUtils.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <map>

#include "rhea/framework/runtime/torch_settings.h"

namespace rhea {
namespace {

// These two would be slow on the CPU.

at::Tensor where_shape(const at::Tensor& condition, const at::Tensor& a, const at::Tensor& b) {
  const auto shape = at::infer_size(condition.sizes(), at::infer_size(a.sizes(), b.sizes()));
  return at::empty(shape, at::device(at::kMeta).dtype(at::result_type(a, b)));
}

at::Tensor solution_shape(const at::Tensor& /*a*/, const at::Tensor& b, bool /*upper*/, bool /*left*/, bool /*unit*/) {
  return at::empty_like(b);
}

/// Applies `change` to a tensor, or to each one in a list.
c10::IValue with_tensors_changed(const c10::IValue& value, const std::function<at::Tensor(const at::Tensor&)>& change) {
  if (value.isTensor() && value.toTensor().defined()) return change(value.toTensor());
  if (!value.isList()) return value;
  c10::impl::GenericList list = value.toList().copy();
  for (size_t i = 0; i < list.size(); ++i) list.set(i, with_tensors_changed(list.get(i), change));
  return list;
}

/// Runs the op on the CPU, on valid indices and probabilities, and returns meta tensors like its results. Those are
/// remembered, since the layers of a model repeat their shapes.
void shapes_from_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  struct Outline {
    std::vector<int64_t> sizes, strides;
    at::ScalarType dtype;
  };
  thread_local std::map<std::string, std::pair<torch::jit::Stack, std::vector<Outline>>> known;

  const c10::FunctionSchema& schema = op.schema();
  const torch::jit::Stack arguments = torch::jit::pop(*stack, schema.arguments().size());
  std::string call = c10::str(op.operator_name());
  for (const c10::IValue& argument : arguments) {
    const c10::IValue rest = with_tensors_changed(argument, [&](const at::Tensor& x) {
      call += c10::str(x.sizes(), x.strides(), x.dtype());
      return at::Tensor();
    });
    if (!rest.isTensor() && !rest.isGenerator()) call += c10::str(rest, ";");
  }
  if (!known.contains(call)) {
    const SeededGenerator seeded(at::kCPU, 0);
    torch::jit::Stack stand_ins;
    for (const c10::IValue& argument : arguments) {
      stand_ins.push_back(with_tensors_changed(argument, [](const at::Tensor& x) {
        const at::Tensor zeros = at::zeros_like(x, x.options().device(at::kCPU));
        return zeros.is_floating_point() ? zeros.fill_(0.5) : zeros;
      }));
    }
    torch::jit::Stack results = stand_ins;  // An op may return references to its arguments, so those must outlive it.
    op.callBoxed(&results);
    std::vector<Outline> outlines;
    for (c10::IValue& result : results) {
      result = with_tensors_changed(result, [&](const at::Tensor& y) {
        outlines.push_back({y.sizes().vec(), y.strides().vec(), y.scalar_type()});
        return y.new_empty({0});
      });
    }
    known[call] = {results, outlines};
  }

  const auto& [results, outlines] = known.at(call);
  auto next = outlines.begin();
  for (size_t i = 0; i < results.size(); ++i) {
    // An op that works in place, or has an `out` argument, returns that argument.
    const c10::AliasInfo* alias = schema.returns()[i].alias_info();
    const auto written = std::ranges::find_if(schema.arguments(), [&](const c10::Argument& argument) {
      return alias != nullptr && argument.alias_info() != nullptr && *argument.alias_info() == *alias;
    });
    stack->push_back(with_tensors_changed(results[i], [&](const at::Tensor& /*placeholder*/) {
      const auto& [sizes, strides, dtype] = *next++;
      if (written != schema.arguments().end())
        return arguments[written - schema.arguments().begin()].toTensor().resize_(sizes);
      return at::empty_strided(sizes, strides, at::device(at::kMeta).dtype(dtype));
    }));
  }
}

/// Such stand-ins say nothing of an op whose result's shape or host value depends on the data.
bool needs_shapes(const c10::OperatorHandle& op) {
  using enum c10::DispatchKey;
  const std::string& name = op.operator_name().name;
  if (op.hasKernelForDispatchKey(Meta)) return false;
  // The portable convolution knows no meta device. The portable norms make temporaries that their GPU kernels do not.
  for (const char* named : {"convolution", "convolution_backward", "native_layer_norm", "native_group_norm"}) {
    if (name == c10::str("aten::", named) && op.operator_name().overload_name.empty()) return true;
  }
  return name.starts_with("aten::") && op.hasKernelForDispatchKey(CPU) && !op.hasTag(at::Tag::dynamic_output_shape) &&
         !op.hasTag(at::Tag::data_dependent_output) &&
         std::ranges::none_of(
             std::array{CompositeExplicitAutograd, CompositeExplicitAutogradNonFunctional, CompositeImplicitAutograd},
             [&](c10::DispatchKey key) { return op.hasKernelForDispatchKey(key); });
}

}  // namespace

std::shared_ptr<torch::Library> lend_meta_kernels() {
  auto library =
      std::make_shared<torch::Library>(torch::Library::IMPL, "aten", c10::DispatchKey::Meta, __FILE__, __LINE__);
  for (const c10::OperatorName& name : c10::Dispatcher::singleton().getAllOpNames()) {
    const auto op = c10::Dispatcher::singleton().findSchema(name);
    if (!op || !needs_shapes(*op)) continue;
    const std::string full = c10::str(name);
    library->impl(full.c_str(), full == "aten::where.self" ? torch::CppFunction(TORCH_FN(where_shape))
                                : full == "aten::linalg_solve_triangular"
                                    ? torch::CppFunction(TORCH_FN(solution_shape))
                                    : torch::CppFunction::makeFromBoxedFunction<shapes_from_cpu>());
  }
  return library;
}

}  // namespace rhea
