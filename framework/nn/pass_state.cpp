#include "rhea/framework/nn/pass_state.h"

#include <ATen/ATen.h>

#include "rhea/framework/base/error.h"
#include "rhea/framework/runtime/autograd.h"

namespace rhea {
namespace {

thread_local PassState* running_pass = nullptr;

/// LibTorch counts each change in place as a new version.
Shape versions_of(const Tensors& tensors) {
  Shape versions;
  for (const Tensor& tensor : tensors) versions.push_back(is_freed(tensor) ? -1 : tensor._version());
  return versions;
}

}  // namespace

PassState& PassState::current() {
  thread_local PassState idle;
  return running_pass != nullptr ? *running_pass : idle;
}

PassState::Scope::Scope(PassState& state) : outer_(std::exchange(running_pass, &state)) {}
PassState::Scope::~Scope() { running_pass = outer_; }

void Recomputer::add(const Tensor& activation, std::function<Tensor()> restore) {
  entries_.push_back({activation.detach(), activation._version(), std::move(restore)});
}

void Recomputer::drop(const Tensors& outputs) {
  std::erase_if(entries_, [&](const Entry& entry) {
    return entry.activation._version() != entry.version ||
           std::ranges::any_of(outputs, [&](const Tensor& output) { return output.is_alias_of(entry.activation); });
  });
  for (const Entry& entry : entries_) free_storage(entry.activation);
}

void Recomputer::restore() {
  for (const Entry& entry : std::exchange(entries_, {})) {
    const Tensor fresh = entry.restore();
    entry.activation.storage().set_data_ptr_noswap(fresh.storage().set_data_ptr({nullptr, fresh.device()}));
  }
}

void DeferredGradients::add(std::string name, Tensors operands, Work work) {
  Shape versions = versions_of(operands);
  entries_.push_back({std::move(name), std::move(operands), std::move(versions), std::move(work)});
}

void DeferredGradients::run() {
  const at::NoGradGuard no_grad;
  for (Entry& waiting : std::exchange(entries_, {})) {
    const Entry entry = std::move(waiting);
    if (versions_of(entry.operands) != entry.versions) {
      throw Error("the gradient of ", entry.name, " was put off, and a tensor that it needs has since been changed in ",
                  "place or freed. Use a schedule that puts nothing off, such as 1F1B.");
    }
    entry.work(entry.operands);
  }
}

}  // namespace rhea
