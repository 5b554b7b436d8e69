// The back end `fuse`. It runs the function anew on every call and sorts each op as it comes, so no shape, scalar or
// branch can go stale; only kernels are cached, by their source.
#include <ATen/ATen.h>
#include <ATen/InferSize.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <set>

#include "rhea/framework/compile/compile.h"
#include "rhea/framework/compile/fuser/group.h"
#include "rhea/framework/compile/fuser/lowering.h"

namespace rhea::fuser {
namespace {

using Names = std::set<std::string_view>;
using torch::jit::Stack;

/// These act on shapes alone, so they can be applied to an expression's inputs instead of to its result.
const Names kViews{"view",   "t",       "transpose", "permute", "slice",  "select", "unsqueeze", "squeeze",
                   "expand", "split",   "unbind",    "alias",   "detach", "narrow", "chunk",     "split_with_sizes",
                   "mT",     "movedim", "unflatten"};

/// These only call other ops, which are then seen.
const Names kOpened{"to",        "type_as",    "contiguous", "flatten", "view_as",
                    "expand_as", "reshape_as", "__and__",    "__or__"};

/// These have kernels that the fuser could not better, or compute nothing.
const Names kLibrary{"mm",
                     "bmm",
                     "addmm",
                     "baddbmm",
                     "matmul",
                     "linear",
                     "einsum",
                     "outer",
                     "_scaled_mm",
                     "_grouped_mm",
                     "scaled_dot_product_attention",
                     "cat",
                     "stack",
                     "empty",
                     "empty_like",
                     "zeros",
                     "ones",
                     "full",
                     "arange",
                     "scalar_tensor",
                     "new_empty",
                     "new_zeros",
                     "new_ones",
                     "new_full",
                     "item",
                     "_local_scalar_dense",
                     "_unsafe_view"};

class Session {
 public:
  Session(const Region& region, const CompileSettings& settings, std::set<std::string>& warned)
      : region_(region), settings_(settings), warned_(warned), trace_(settings.dump_dir) {}

  static inline thread_local Session* current = nullptr;

  Tensors run(const Region::Arguments& arguments) {
    const std::shared_ptr<void> leave(nullptr, [](void* /*unused*/) { current = nullptr; });
    current = this;
    Tensors results;
    {
      const c10::impl::IncludeDispatchKeyGuard seeing_ops(kKey);
      results = region_.function(arguments);
    }
    const c10::impl::ExcludeDispatchKeyGuard for_real(kKey);
    results = trace_.compute(results);
    if (!settings_.dump_dir.empty()) {
      const fs::path path = fs::path(settings_.dump_dir) / (digest(region_.name + log_) + ".trace");
      if (!fs::exists(path)) replace_file(path, str("# ", region_.name, "\n", log_));
    }
    return results;
  }

  void handle(const c10::OperatorHandle& op, Stack& stack) {
    const c10::FunctionSchema& schema = op.schema();
    const bool is_aten = schema.name().starts_with("aten::");
    std::string_view name = std::string_view(schema.name()).substr(is_aten ? std::size("aten:") : 0);
    const std::span arguments = std::span(stack).last(schema.arguments().size());
    for (c10::IValue& argument : arguments) {
      if (argument.isTensor()) argument = Trace::resolved(argument.toTensor());
    }
    if (name == "reshape") return reshape(stack);
    if (kOpened.contains(name)) return op.callBoxedForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd, stack);

    const c10::impl::ExcludeDispatchKeyGuard for_real(kKey);
    if (kViews.contains(name) && schema.overload_name() != "dtype") return take_view(op, stack);
    if (schema.is_mutable() && name.ends_with('_')) name.remove_suffix(1);
    Tensor result;
    const Rule* rule = find_rule(name);
    const bool is_library = kLibrary.contains(name) || name.starts_with("rhea::") ||
                            name.starts_with("_scaled_dot_product") ||
                            (schema.hasAnyAliasInfo() && !schema.is_mutable());
    const Lowered outcome = rule != nullptr ? lower(trace_, *rule, schema, arguments, result)
                            : is_library    ? Lowered::kLibrary
                                            : Lowered::kUnsupported;
    note(schema, std::array{"fused", "library call", "eager"}.at(static_cast<size_t>(outcome)));
    if (outcome == Lowered::kUnsupported) complain(schema);
    if (outcome != Lowered::kFused) return call_for_real(op, stack);
    torch::jit::drop(stack, arguments.size());
    stack.emplace_back(std::move(result));
  }

 private:
  void note(const c10::FunctionSchema& schema, std::string_view outcome) {
    if (!settings_.dump_dir.empty()) log_ += str(schema.operator_name(), ": ", outcome, "\n");
  }

  void complain(const c10::FunctionSchema& schema) {
    const std::string message = str("the compiled function ", quote(region_.name), " calls ", schema.operator_name(),
                                    ", which cannot be fused");
    if (settings_.strict) throw InputError(message, ", and compile.strict is set");
    if (warned_.insert(message).second) settings_.logger->warn(message, " and runs eagerly");
  }

  /// LibTorch's own would work with strides, which an expression's inputs need not share.
  static void reshape(Stack& stack) {
    const auto sizes = torch::jit::pop(stack).toIntVector();
    const Tensor x = torch::jit::pop(stack).toTensor();
    const bool is_view =
        at::detail::computeStride(x.sizes(), x.strides(), at::infer_size(sizes, x.numel())).has_value();
    stack.emplace_back((is_view ? x : x.clone(at::MemoryFormat::Contiguous)).view(sizes));
  }

  void take_view(const c10::OperatorHandle& op, Stack& stack) {
    note(op.schema(), "view");
    const size_t count = op.schema().arguments().size();
    const Stack arguments(stack.end() - static_cast<int64_t>(count), stack.end());
    const Tensor x = arguments[0].toTensor();
    if (!Trace::is_deferred(x)) return op.callBoxed(stack);
    torch::jit::drop(stack, count);
    if (op.schema().name() == "aten::detach" && trace_.read(x)->width > 0)
      return torch::jit::push(stack, trace_.defer(combine("detach", {trace_.read(x)}), x.scalar_type(), x.device()));
    const auto views_of = [op, rest = Stack(arguments.begin() + 1, arguments.end()),
                           grad = at::GradMode::is_enabled()](const Tensor& base) {
      const at::AutoGradMode as_called(grad);
      Stack call{base};
      call.insert(call.end(), rest.begin(), rest.end());
      op.callBoxed(call);
      return call[0].isTensor() ? Tensors{call[0].toTensor()} : call[0].toTensorVector();
    };
    Tensors views = views_of(at::empty_strided(x.sizes(), x.strides(), x.options().device(at::kMeta)));
    for (size_t i = 0; i < views.size(); ++i) {
      const auto pick = [views_of, i](const Tensor& base) { return views_of(base)[i]; };
      views[i] = Trace::is_deferred(x) ? trace_.view(x, pick) : pick(Trace::resolved(x));
    }
    stack.push_back(op.schema().returns()[0].type()->kind() == c10::TypeKind::ListType ? c10::IValue(views) : views[0]);
  }

  void call_for_real(const c10::OperatorHandle& op, Stack& stack) {
    const std::span arguments = std::span(stack).last(op.schema().arguments().size());
    Tensors inputs;
    for (c10::IValue& argument : arguments)
      replace_tensors(argument, [&](const Tensor& x) { return inputs.emplace_back(x); });
    trace_.compute(inputs);
    const std::string& name = op.schema().name();  // These two change running statistics without declaring it.
    const bool writes_unseen = name.find("batch_norm") != std::string::npos || name == "aten::instance_norm";
    for (size_t i = 0; i < arguments.size(); ++i) {
      const c10::AliasInfo* alias = op.schema().arguments()[i].alias_info();
      replace_tensors(arguments[i], [&](const Tensor& x) {
        if (writes_unseen || (alias != nullptr && alias->isWrite())) trace_.preserve(Trace::resolved(x));
        return Trace::resolved(x);
      });
    }
    op.callBoxed(stack);
    for (const Tensor& input : inputs) {  // Such as unsqueeze_ change a shape.
      if (const Tensor real = Trace::resolved(input); !real.is_same(input))
        input.unsafeGetTensorImpl()->set_sizes_and_strides(real.sizes(), real.strides());
    }
  }

  static void replace_tensors(c10::IValue& value, const std::function<Tensor(const Tensor&)>& replace) {
    if (value.isTensor()) value = replace(value.toTensor());
    if (!value.isList()) return;
    const c10::impl::GenericList list = value.toList().copy();
    for (size_t i = 0; i < list.size(); ++i) {
      if (list.get(i).isTensor()) list.set(i, replace(list.get(i).toTensor()));
    }
    value = list;
  }

  const Region& region_;
  const CompileSettings& settings_;
  std::set<std::string>& warned_;
  Trace trace_;
  std::string log_;
};

void handle_op(const c10::OperatorHandle& op, Stack* stack) {
  if (Session::current == nullptr)
    throw Error("a tensor from inside a compiled function is used after the call. Return it from the function.");
  Session::current->handle(op, *stack);
}

class Fuse final : public CompileBackend {
 public:
  Tensors run(const Region& region, const Region::Arguments& arguments) override {
    return Session(region, settings, warned_).run(arguments);
  }

 private:
  std::set<std::string> warned_;
};

RHEA_REGISTER_COMPILE_BACKEND("fuse", Fuse);

}  // namespace

TORCH_LIBRARY_IMPL(_, DeferredInit, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<handle_op>());
}

}  // namespace rhea::fuser
