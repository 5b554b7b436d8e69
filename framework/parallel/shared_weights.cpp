#include "rhea/framework/parallel/shared_weights.h"

#include <ATen/ATen.h>

#include "rhea/framework/base/error.h"
#include "rhea/framework/runtime/host_transfer.h"

namespace rhea {

SharedWeights::SharedWeights(const Module& model) : context_(model.context()) {
  for (Parameter* parameter : model.parameters()) {
    if (parameter->layout().placement().ranks.size() > 1) shared_.push_back({parameter});
  }
}

/// The optimizer leaves a parameter without a gradient alone, so all its copies must know whether any of them has one.
void SharedWeights::agree_on_gradients() {
  std::vector<int32_t> here;
  for (Shared& shared : shared_) {
    shared.has_grad_here = shared.parameter->has_grad;
    here.push_back(shared.has_grad_here ? 1 : 0);
  }
  Tensor counts = copy_to_device(at::tensor(here), context_.device);
  context_.dims.pp.all_reduce(counts);
  counts = copy_to_host(counts);
  for (size_t i = 0; i < shared_.size(); ++i) shared_[i].has_grad_anywhere = counts.const_data_ptr<int32_t>()[i] > 0;
}

void SharedWeights::sum_gradients() {
  if (shared_.empty()) return;
  if (!std::exchange(has_agreed_, true)) agree_on_gradients();
  Tensors on_all_ranks;
  Tensors on_both_ends;
  for (const auto& [parameter, has_grad_here, has_grad_anywhere] : shared_) {
    if (parameter->has_grad != has_grad_here) {
      throw InputError(parameter->name,
                       " is shared by the stages of a pipeline, so each must use it in every step or in ",
                       "none. Pipeline rank ", context_.dims.pp.rank(), " has changed its mind since the first step.");
    }
    const Placement& placement = parameter->layout().placement();
    if (!has_grad_anywhere || !placement.is_here()) continue;
    if (!std::exchange(parameter->has_grad, true)) parameter->grad.padded().zero_();
    if (parameter->grad.padded().numel() > 0)
      (placement.is_everywhere() ? on_all_ranks : on_both_ends).push_back(parameter->grad.padded());
  }
  context_.dims.pp.start_all_reduce(on_all_ranks).wait();
  context_.dims.pp_ends.start_all_reduce(on_both_ends).wait();
}

}  // namespace rhea
