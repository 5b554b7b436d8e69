#include "rhea/framework/nn/loss/head_products.h"

#include <ATen/ATen.h>

#include "rhea/framework/base/error.h"
#include "rhea/kernels/common/types.h"
#include "rhea/kernels/matmul/matmul.h"

namespace rhea {

HeadProducts::HeadProducts(Weight& weight, const Float8Product* float8, bool takes_gradients)
    : weight_(weight), float8_(float8) {
  if (float8 != nullptr) codes_.plain = float8->matrix(kernels::Layouts::kPlain);
  if (float8 != nullptr && takes_gradients) codes_.transposed = kernels::transposed_float8(codes_.plain);
}

Tensor HeadProducts::new_logits(int64_t tokens) const {
  constexpr int64_t kRowAlignment = 64;  // Keeps the 16-bit products on their fast kernels for any vocabulary size.
  const Tensor& table = weight_.memory();
  const int64_t ids = table.size(0);
  return table.new_empty({tokens, float8_ != nullptr ? ids : round_up(ids, kRowAlignment)}).narrow(1, 0, ids);
}

void HeadProducts::forward(const Tensor& logits, const Tensor& x, const OptionalTensor& bias) const {
  if (float8_ == nullptr) return kernels::matmul_into(logits, x, weight_.gathered().t(), /*accumulate=*/false, bias);
  if (x.size(0) % kernels::kFloat8Multiple != 0) {
    throw InputError("training.float8_head needs a multiple of ", kernels::kFloat8Multiple,
                     " tokens in each chunk, but one has ", x.size(0), ". See training.loss_chunk_tokens.");
  }
  kernels::float8_matmul_into(logits, float8_->input(x).plain, codes_.plain, {.bias = bias, .fast = true});
}

void HeadProducts::backward(const Tensor& grad_x, const Tensor& grad_logits, const Tensor& x) const {
  const auto [buffer, accumulate] = weight_.claim_gradient();
  if (float8_ == nullptr) {
    kernels::matmul_into(buffer, grad_logits.t(), x, accumulate);
    return kernels::matmul_into(grad_x, grad_logits, weight_.gathered());
  }
  const kernels::Quantized grad =
      float8_->with_gradient_range([&](const Tensor& range) { return kernels::quantize_to_e5m2(grad_logits, range); });
  const kernels::Float8 transposed_x =
      kernels::quantize(x, float8_->input_range(), kernels::Layouts::kTransposed).transposed;
  kernels::float8_matmul_into(buffer, grad.transposed, transposed_x, {.accumulate = accumulate});
  kernels::float8_matmul_into(grad_x, grad.plain, codes_.transposed);
}

}  // namespace rhea
