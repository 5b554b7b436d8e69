#include "rhea/framework/nn/last_layer.h"

#include <ATen/record_function.h>
#include <c10/util/ScopeExit.h>

namespace rhea {
namespace {

thread_local int64_t counted_ops = 0;

std::unique_ptr<at::ObserverContext> count_op(const at::RecordFunction& /*op*/) {
  ++counted_ops;
  return nullptr;
}

}  // namespace

Tensor LastLayer::run(const Context& context, const Layer& layer) {
  LastLayer* self = context.last_layer;
  if (self == nullptr) return layer(true);
  const int number = ++self->layers_;
  Tensor result = layer(number != self->last_);
  self->ops_ = number == self->layers_ ? counted_ops : -1;  // A layer that holds others is never taken for the last.
  return result;
}

void LastLayer::first_run(Context& context, const std::function<void()>& block) {
  const auto stop_counting = c10::make_scope_exit(
      [handle = at::addThreadLocalCallback(at::RecordFunctionCallback(count_op))] { at::removeCallback(handle); });
  second_run(context, block);
  last_ = ops_ == counted_ops ? layers_ : 0;
}

void LastLayer::second_run(Context& context, const std::function<void()>& block) {
  const auto restore = c10::make_scope_exit([&context] { context.last_layer = nullptr; });
  context.last_layer = this;
  layers_ = 0;
  block();
}

}  // namespace rhea
