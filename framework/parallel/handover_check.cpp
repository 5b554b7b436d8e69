#include "rhea/framework/parallel/handover_check.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <torch/library.h>

#include <ranges>
#include <set>
#include <span>

#include "rhea/framework/base/error.h"
#include "rhea/framework/nn/attention.h"
#include "rhea/framework/nn/matmul/matmul.h"
#include "rhea/framework/runtime/autograd.h"

namespace rhea {
namespace {

/// The one free dispatch key that comes before both autograd and the fuser, and so sees ops as the model calls them.
constexpr c10::DispatchKey kWatching = c10::DispatchKey::TESTING_ONLY_GenericMode;

constexpr std::string_view kAdvice = "Hand it on with Residual::set_side(), and read it with side().";

Tensors tensors_in(std::span<const c10::IValue> values) {
  Tensors tensors;
  for (const c10::IValue& value : values) {
    if (value.isTensor() && value.toTensor().defined()) tensors.push_back(value.toTensor());
    if (value.isList()) std::ranges::copy(tensors_in(value.toListRef()), std::back_inserter(tensors));
  }
  return tensors;
}

const c10::StorageImpl* memory_of(const Tensor& tensor) {
  return tensor.has_storage() ? tensor.storage().unsafeGetStorageImpl() : nullptr;
}

void watch_op(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::impl::ExcludeDispatchKeyGuard for_real(kWatching);
  const std::span arguments = std::span(*stack).last(op.schema().arguments().size());
  const Tensors inputs = tensors_in(arguments);
  for (const Tensor& input : inputs) HandoverCheck::Scope::on_read(input, op.schema().name() == "aten::detach");
  for (size_t i = 0; i < op.schema().arguments().size(); ++i) {
    const c10::AliasInfo* alias = op.schema().arguments()[i].alias_info();
    if (alias != nullptr && alias->isWrite())
      std::ranges::for_each(tensors_in(arguments.subspan(i, 1)), HandoverCheck::Scope::on_written);
  }
  op.callBoxed(stack);
  for (const Tensor& output : tensors_in(std::span(*stack).last(op.schema().returns().size()))) {
    // An op may return an input: unchanged, as contiguous() can, or changed in place, which may give it a history.
    const bool is_new = std::ranges::none_of(inputs, [&](const Tensor& input) { return input.is_same(output); });
    if (is_new || (op.schema().is_mutable() && output.requires_grad())) HandoverCheck::Scope::on_made(output);
  }
}

}  // namespace

TORCH_LIBRARY_IMPL(_, TESTING_ONLY_GenericMode, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<watch_op>());
}

HandoverCheck::HandoverCheck(const Module& model) : model_(model), is_pipeline_(model.context().dims.pp.size() > 1) {
  for (const auto& [name, buffer] : model.buffers()) {
    if (!model.context().placement_of(name).is_here()) remote_buffers_[memory_of(buffer)] = name;
  }
  for (const auto& [name, buffer] : model.buffers()) {  // Several blocks may each call one table their buffer.
    if (model.context().placement_of(name).is_here()) remote_buffers_.erase(memory_of(buffer));
  }
}

thread_local const HandoverCheck::Scope* HandoverCheck::Scope::current = nullptr;

HandoverCheck::Scope::Scope(HandoverCheck* check, const Part* part)
    : check_(check),
      part_(part),
      outer_(std::exchange(current, this)),
      was_watching_(c10::impl::tls_is_dispatch_key_included(kWatching)) {
  c10::impl::tls_set_dispatch_key_included(kWatching, check != nullptr && part != nullptr);
}

HandoverCheck::Scope::~Scope() {
  c10::impl::tls_set_dispatch_key_included(kWatching, was_watching_);
  current = outer_;
}

// A thread that a model starts may inherit the dispatch key, and has no scope.
void HandoverCheck::Scope::on_read(const Tensor& tensor, bool is_detach) {
  if (current != nullptr) current->check_->check_read(tensor, *current->part_, is_detach);
}

void HandoverCheck::Scope::on_made(const Tensor& tensor) {
  if (current != nullptr) current->check_->set_maker(tensor, current->part_);
}

void HandoverCheck::Scope::on_written(const Tensor& tensor) {
  if (current != nullptr && current->check_->is_pipeline_ && tensor.has_storage())
    current->check_->writers_.emplace(tensor.storage().getWeakStorageImpl(), current->part_);
}

void HandoverCheck::set_maker(const Tensor& tensor, const Part* part) {
  origins_.insert_or_assign(tensor.unsafeGetTensorImpl(), Origin{WeakTensor(tensor.getIntrusivePtr()), part});
}

// Weights, tables and the batch have no maker, and anyone may read them, even if they are also side tensors.
void HandoverCheck::give(const Part* part, const Tensors& tensors) {
  for (const Tensor& tensor : tensors) {
    if (tensor.requires_grad() || origins_.contains(tensor.unsafeGetTensorImpl())) set_maker(tensor, part);
  }
}

void HandoverCheck::check_read(const Tensor& tensor, const Part& reader, bool is_detach) const {
  if (const auto remote = remote_buffers_.find(memory_of(tensor)); remote != remote_buffers_.end())
    throw InputError(reader.name, " reads the buffer ", remote->second, ", which lives on another stage. ", kAdvice);
  const auto found = origins_.find(tensor.unsafeGetTensorImpl());
  if (found == origins_.end() || found->second.maker == &reader) return;
  const Part& maker = *found->second.maker;
  const auto error = [&](std::string_view harm) {
    return InputError(reader.name, " reads a tensor from ", maker.name, " that is not part of the Residual, so ", harm,
                      ". ", kAdvice);
  };
  if (is_pipeline_) throw error("a pipeline cannot send it to another stage");
  if (is_freed(tensor)) throw error("recomputation (activation_checkpoint.mode) has freed it");
  if (!tensor.requires_grad() || is_detach) return;

  constexpr std::string_view kLost = "recomputation (activation_checkpoint.mode) would lose its gradient";
  if (reader.is_recomputed) throw error(kLost);
  // The reader may only be keeping statistics. The harm is certain once a gradient arrives.
  if (maker.is_recomputed)
    tensor.register_hook([lost = error(kLost)](const Tensor& /*grad*/) { throw InputError(lost); });
}

void HandoverCheck::require_nothing_kept() const {
  if (!is_pipeline_) return;
  const auto refuse = [](const Part& part, std::string_view deed) {
    throw InputError(part.name, deed, " outside the Residual, where a pipeline cannot send it to another stage. ",
                     kAdvice, " Make tables in the constructor, and keep statistics in a buffer of the block's own.");
  };
  std::set<const Part*> keepers;
  for (const auto& entry : origins_) {
    if (!entry.second.tensor.expired()) keepers.insert(entry.second.maker);
  }
  // The latest is to blame, since a view that it keeps also holds on to an earlier part's tensor.
  for (const Part& part : parts_ | std::views::reverse) {
    if (keepers.contains(&part)) refuse(part, " keeps a tensor");
  }
  const Context& context = model_.context();
  std::set<const c10::StorageImpl*> may_change;
  for (const auto& [name, buffer] : model_.buffers()) {
    if (context.placement_of(name).ranks.size() == 1) may_change.insert(memory_of(buffer));
  }
  for (const Parameter* parameter : model_.parameters()) may_change.insert(memory_of(parameter->grad.padded()));
  for (const ModelMetric* metric : model_.metrics()) may_change.insert(memory_of(metric->slot()));
  for (const Module* module : model_.modules()) {
    if (const auto* watch = dynamic_cast<const ScoreWatch*>(module)) may_change.insert(memory_of(watch->largest()));
  }
  for (const auto& entry : context.recipe->state()) may_change.insert(memory_of(entry.second));
  for (const auto& [memory, writer] : writers_) {
    if (const auto alive = memory.lock(); alive && !may_change.contains(alive.get()))
      refuse(*writer, " changes a tensor");
  }
}

}  // namespace rhea
