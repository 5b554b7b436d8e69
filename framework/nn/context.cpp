#include "rhea/framework/nn/context.h"

#include <ATen/ATen.h>

#include "rhea/framework/base/error.h"
#include "rhea/framework/nn/sampling_cache.h"
#include "rhea/framework/runtime/autograd.h"

namespace rhea {

int64_t Batch::length() const {
  if (cache != nullptr) throw InputError("a layer asks for Batch::length(), and so works on whole sequences");
  if (cp.size() == 1) return tokens.size(1);
  throw InputError("parallelism.context_parallel_degree ", cp.size(),
                   " gives a rank only a part of each sequence, but a layer of the model asks for Batch::length(). "
                   "It should use Batch::local_length(), and attention() with AttentionSpec::of(batch).");
}

int64_t Batch::local_length() const {
  return cache != nullptr && cache->is_stepping() ? 1 : tokens.size(1) / cp.size();
}

Tensor Batch::local_part(const Tensor& sequences) const {
  return cache != nullptr ? cache->new_tokens(sequences) : own_tokens(sequences, cp);
}

Tensor Batch::positions() const {
  if (documents) return local_part(documents->positions());
  return local_part(at::arange(tokens.size(1), tokens.options().dtype(at::kInt)).expand_as(tokens)).contiguous();
}

Tensor Batch::shifted(const Tensor& sequences, int64_t offset, int64_t fill) const {
  if (sequences.sizes() != tokens.sizes())
    throw Error("Batch::shifted() needs whole sequences, ", tokens.sizes(), ", but got ", sequences.sizes());
  const int64_t length = tokens.size(1);
  const Tensor source = (at::arange(length, tokens.options().dtype(at::kLong)) + offset).expand_as(tokens);
  const Tensor outside =
      documents ? (source < documents->starts()) | (source >= documents->ends()) : (source < 0) | (source >= length);
  return sequences.gather(1, source.clamp(0, length - 1)).masked_fill(outside, fill);
}

Tensor own_tokens(const Tensor& sequences, const Mesh& cp) {
  if (cp.size() == 1) return sequences;
  const int64_t chunks = int64_t{2} * cp.size();
  if (sequences.dim() < 2 || sequences.size(1) % chunks != 0) {
    throw InputError("parallelism.context_parallel_degree ", cp.size(), " needs sequences of [batch, a multiple of ",
                     chunks, " tokens], but got ", c10::str(sequences.sizes()));
  }
  const Tensors parts = sequences.chunk(chunks, 1);
  return at::cat({parts[cp.rank()], parts[chunks - 1 - cp.rank()]}, 1);
}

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

Tensors carry_losses(const Tensors& carriers) {
  std::vector<PassState::PendingLoss>& pending = PassState::current().pending_losses;
  if (pending.empty()) return carriers;
  Tensors inputs = carriers;
  Tensors loss_grads;
  for (const auto& [value, grad] : std::exchange(pending, {})) {
    inputs.push_back(value);
    loss_grads.push_back(grad);
  }
  const auto backward = [](Tensors grads, const Tensors& saved) {
    grads.insert(grads.end(), saved.begin(), saved.end());
    return grads;
  };
  return differentiable(inputs, [&] { return Forward{carriers, loss_grads}; }, backward);
}

}  // namespace rhea
