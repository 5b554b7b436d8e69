#include "rhea/framework/compile/fuser/lowering.h"

#include <ATen/ATen.h>
#include <ATen/MemoryOverlap.h>
#include <ATen/native/TypeProperties.h>

#include "rhea/framework/compile/fuser/source.h"

namespace rhea::fuser {
namespace {

constexpr int kDeepest = 96;  // Keeps a long loop from becoming one huge kernel.

bool is_supported(at::ScalarType dtype) {
  return std::ranges::count(
             std::array{at::kFloat, at::kBFloat16, at::kHalf, at::kDouble, at::kLong, at::kInt, at::kBool}, dtype) > 0;
}

bool is_host_number(const Tensor& tensor, at::Device device) {
  return tensor.unsafeGetTensorImpl()->is_wrapped_number() ||
         (tensor.is_cpu() && tensor.dim() == 0 && !device.is_cpu());
}

class Lowering {
 public:
  Lowering(Trace& trace, const c10::FunctionSchema& schema, std::span<const c10::IValue> arguments)
      : trace_(trace), schema_(schema) {
    for (size_t i = 0; i < arguments.size(); ++i) {
      const c10::IValue& value = arguments[i];
      if (value.isNone() || (value.isTensor() && !value.toTensor().defined())) continue;
      const std::string& name = schema.arguments()[i].name();
      call_.values[name] = value;
      if (!value.isTensor()) continue;
      tensors_[name] = value.toTensor();
      if (!value.toTensor().is_cpu()) device_ = value.toTensor().device();
    }
  }

  Lowered run(const Rule& rule, Tensor& result) {
    if (const Lowered verdict = judge_arguments(); verdict != Lowered::kFused) return verdict;
    const bool in_place = schema_.is_mutable();
    const at::ScalarType common = operand_dtype(rule);
    const at::ScalarType dtype = rule.result == Rule::Result::kBool ? at::kBool : common;
    if (!is_supported(common)) return Lowered::kUnsupported;
    call_.type = compute_type(common);
    read_tensors();
    Expr value = rule.build(call_);
    if (!value) return Lowered::kUnsupported;
    if (value->needs_grad && !at::GradMode::is_enabled()) value = combine("detach", {value});
    if (const Shape domain = value->domain();
        std::max(domain.back(), c10::multiply_integers(domain) / domain.back()) > kLongestAxis)
      return Lowered::kLibrary;

    if (in_place) {
      result = tensors_.at("self");
      const bool is_valid = value->shape == result.sizes() && at::canCast(dtype, result.scalar_type()) &&
                            result.device() == device_ && at::has_internal_overlap(result) != at::MemOverlap::Yes;
      return is_valid && trace_.assign(result, cast(value, compute_type(result.scalar_type()))) ? Lowered::kFused
                                                                                                : Lowered::kLibrary;
    }
    result = trace_.defer(value, dtype, device_);
    const bool drops_axis =
        is_reduction() && !keeps_shape() && !(call_.has("keepdim") && call_.values.at("keepdim").toBool());
    if (drops_axis && result.dim() > 0) result = trace_.compute({result})[0].squeeze(-1);
    return Lowered::kFused;
  }

 private:
  bool keeps_shape() const { return schema_.name().ends_with("softmax") || call_.has("normalized_shape"); }

  bool is_reduction() const {
    static const std::array kNames{"sum",      "mean", "amax", "amin", "var", "std", "norm", "linalg_vector_norm",
                                   "logsumexp"};
    return keeps_shape() || std::ranges::count(kNames, std::string_view(schema_.name()).substr(std::size("aten:"))) > 0;
  }

  /// One block takes a row, so a few very long rows are not for it.
  bool reduces_last_axis() const {
    constexpr int64_t kLongRow = 1 << 16;
    constexpr int64_t kFewRows = 32;
    const Tensor& x = tensors_.at(call_.has("input") ? "input" : "self");
    if (x.dim() == 0 || (x.size(-1) > kLongRow && x.numel() / x.size(-1) < kFewRows)) return false;
    if (!call_.has("dim")) return x.dim() == 1 || call_.has("normalized_shape");
    const c10::IValue& dim = call_.values.at("dim");
    const Shape axes = dim.isInt() ? Shape{dim.toInt()} : dim.isIntList() ? dim.toIntVector() : Shape{};
    return axes == Shape{-1} || axes == Shape{x.dim() - 1};
  }

  Lowered judge_arguments() const {
    if (std::ranges::any_of(schema_.arguments(), &c10::Argument::is_out) || tensors_.empty())
      return Lowered::kUnsupported;
    for (const auto& [name, tensor] : tensors_) {
      const bool is_elsewhere =
          tensor.device() != device_ && (!is_host_number(tensor, device_) || tensor.requires_grad());
      if (is_elsewhere || tensor.numel() == 0 || !(device_.is_cpu() || device_.is_cuda())) return Lowered::kLibrary;
      if (!is_supported(tensor.scalar_type()) || tensor.layout() != at::kStrided || tensor.is_neg())
        return Lowered::kUnsupported;
    }
    for (const auto& [name, value] : call_.values) {
      if (value.isComplexDouble()) return Lowered::kUnsupported;
      if (name == "device" && value.toDevice() != device_) return Lowered::kLibrary;
      if (name == "memory_format" && value.toMemoryFormat() >= at::MemoryFormat::ChannelsLast) return Lowered::kLibrary;
      if (name == "pin_memory" && value.toBool()) return Lowered::kLibrary;
    }
    return is_reduction() && !reduces_last_axis() ? Lowered::kLibrary : Lowered::kFused;
  }

  at::ScalarType operand_dtype(const Rule& rule) const {
    if (call_.has("dtype")) return call_.values.at("dtype").toScalarType();
    at::native::ResultTypeState state;
    for (const std::string_view name : rule.operands) {
      if (!call_.has(name)) continue;
      const c10::IValue& value = call_.values.at(name);
      state = value.isTensor() ? at::native::update_result_type_state(value.toTensor(), state)
                               : at::native::update_result_type_state(value.toScalar(), state);
    }
    const at::ScalarType common = at::native::result_type(state);
    if (common == at::ScalarType::Undefined || at::isFloatingType(common)) return common;
    return rule.result == Rule::Result::kFloating  ? at::kFloat
           : rule.result == Rule::Result::kWidened ? at::kLong
                                                   : common;
  }

  /// A kernel has one row length. An operand whose reductions have another is computed first.
  void read_tensors() {
    for (auto& [name, tensor] : tensors_) {
      if (is_host_number(tensor, device_)) {
        call_.values[name] = (Trace::is_deferred(tensor) || !tensor.unsafeGetTensorImpl()->is_wrapped_number()
                                  ? trace_.compute({tensor})[0]
                                  : tensor)
                                 .item();
      } else {
        trace_.read(tensor);  // This may carry out assignments, which would outdate an expression read before.
      }
    }
    std::erase_if(tensors_, [&](const auto& entry) { return !call_.values.at(entry.first).isTensor(); });
    for (const auto& entry : tensors_) {
      const Expr value = trace_.read(entry.second);
      const auto clashes = [&](const auto& other) {
        const int64_t columns = trace_.read(other.second)->domain().back();
        return columns != 1 && columns != value->width;
      };
      if (value->depth > kDeepest || (value->width > 0 && std::ranges::any_of(tensors_, clashes)))
        trace_.compute({entry.second});
    }
    for (const auto& [name, tensor] : tensors_) call_.tensors[name] = trace_.read(tensor);
  }

  Trace& trace_;
  const c10::FunctionSchema& schema_;
  Call call_{};
  std::map<std::string_view, Tensor> tensors_;
  at::Device device_ = at::kCPU;
};

}  // namespace

Lowered lower(Trace& trace, const Rule& rule, const c10::FunctionSchema& schema, std::span<const c10::IValue> arguments,
              Tensor& result) {
  return Lowering(trace, schema, arguments).run(rule, result);
}

}  // namespace rhea::fuser
