#include "rhea/framework/nn/deferred_gradients.h"

#include "rhea/framework/base/error.h"
#include "rhea/framework/runtime/autograd.h"

namespace rhea {
namespace {

/// LibTorch counts each change in place as a new version.
Shape versions_of(const Tensors& tensors) {
  Shape versions;
  for (const Tensor& tensor : tensors) versions.push_back(is_freed(tensor) ? -1 : tensor._version());
  return versions;
}

}  // namespace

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
