#include "rhea/framework/nn/recompute.h"

#include <ATen/ATen.h>

#include "rhea/framework/runtime/autograd.h"

namespace rhea {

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

}  // namespace rhea
