#include "rhea/framework/nn/batch.h"

#include <ATen/ATen.h>

#include "rhea/framework/base/error.h"
#include "rhea/framework/nn/attention/cache.h"

namespace rhea {

int64_t Batch::length() const {
  if (cache != nullptr) throw InputError("a layer asks for Batch::length(), and so works on whole sequences");
  if (cp.size() == 1) return tokens.size(1);
  throw InputError("parallelism.context_parallel_degree ", cp.size(),
                   " gives a rank only a part of each sequence, but a layer of the model asks for Batch::length(). "
                   "It should use Batch::local_length(), and attention() with AttentionSpec::of(batch).");
}

int64_t Batch::local_length() const { return tokens.size(1) / cp.size() - (cache != nullptr ? cache->length() : 0); }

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

}  // namespace rhea
