#include "rhea/framework/nn/random.h"

#include <ATen/ATen.h>

#include "rhea/framework/base/error.h"
#include "rhea/framework/runtime/autograd.h"
#include "rhea/kernels/random/counter.h"
#include "rhea/kernels/random/random.h"

namespace rhea {
namespace {

/// int64 [batch]. The hash multiplies each token by a power of an odd number, modulo 2^64.
Tensor sequence_keys(const Batch& batch) {
  constexpr int64_t kOdd = 0x2545f4914f6cdd1d;
  if (batch.samples) return batch.samples->contiguous();
  const Tensor tokens = batch.tokens.to(at::kLong);
  return ((tokens + 1) * at::full_like(tokens, kOdd).cumprod(1)).sum(1);
}

/// int64 [batch, length]. No sequence is longer than the factor.
Tensor token_keys(const Batch& batch) {
  const Tensor sequences = sequence_keys(batch);
  return sequences.unsqueeze(1) * (1 << 24) + at::arange(batch.tokens.size(1), sequences.options());
}

}  // namespace

uint64_t RandomNumbers::key(std::string_view use) const { return random_key(context().seed, str(path(), " ", use)); }

Tensor RandomNumbers::row_keys(const Batch& batch) const {
  return batch.local_part(token_keys(batch)).flatten().chunk(tp().size())[tp().rank()].contiguous();
}

Tensor RandomNumbers::per_sequence(const Batch& batch) const {
  return kernels::uniform_rows(sequence_keys(batch), 1, key("sequences"));
}

Tensor RandomNumbers::per_token(const Batch& batch) const {
  return kernels::uniform_rows(sequence_keys(batch), batch.tokens.size(1), key("tokens"));
}

Tensor RandomNumbers::per_row(const Batch& batch, int64_t width) const {
  return kernels::uniform_rows(row_keys(batch), width, key("rows"));
}

Dropout::Dropout(const Scope& scope, double rate) : RandomNumbers(scope), rate_(rate) {
  if (rate < 0 || rate >= 1 || std::isnan(rate))
    throw InputError("the rate of ", path(), " is ", rate, ", but must be at least 0 and below 1");
}

Tensor Dropout::operator()(const Tensor& x, const Batch& batch) const {
  if (rate_ == 0 || !Context::is_training) return x;
  const Tensor rows = row_keys(batch);
  if (x.dim() != 2 || x.size(0) != rows.size(0))
    throw Error(path(), " needs the ", rows.size(0), " rows of the residual stream, but got ", x.sizes());
  const auto drop = [rows, key = key("rows"), rate = rate_](const Tensors& values, const Tensors& /*saved*/ = {}) {
    return Tensors{kernels::dropout_rows(values[0], rows, key, rate)};
  };
  return differentiable({x}, [&] { return Forward{drop({x.contiguous()})}; }, drop)[0];
}

}  // namespace rhea
