#include "rhea/kernels/short_conv/short_conv.h"

#include "rhea/kernels/common/op.h"
#include "rhea/kernels/common/slow_path.h"

namespace rhea::kernels {
namespace {

/// The convolution in ATen's ops and in fp32.
class Taps {
 public:
  Taps(const ArgCheck& check, const Tensor& x, const Tensor& weight, const OptionalTensor& starts) {
    check("x", x).floating().dims(3);
    check("weight", weight).like(x).dims(2).shape({x.size(2), weight.size(1)});
    check.that(weight.size(1) > 0, "the weight has no taps");
    if (starts) check("starts", *starts).beside(x).dtype(at::kInt).shape(x.sizes().slice(0, 2));
    if (x.is_cuda()) SlowPathLog::report("the short convolution takes a slow path: it has no fused kernel yet.");
    x_ = x.to(at::kFloat);
    by_distance_ = weight.to(at::kFloat).flip(1).t();
    const Tensor places = at::arange(x.size(1), x.options().dtype(at::kInt));
    positions_ = (starts ? places - *starts : places).unsqueeze(-1);
  }

  /// Before SiLU.
  Tensor sums() const {
    Tensor all = x_.new_zeros(x_.sizes());
    for (int64_t j = 0; j < by_distance_.size(0); ++j) all.addcmul_(earlier(j), by_distance_[j]);
    return all;
  }

  std::tuple<Tensor, Tensor> gradients(const Tensor& grad_sums) const {
    const Tensor grad_x = x_.new_zeros(x_.sizes());
    Tensors grad_weight;
    for (int64_t j = by_distance_.size(0) - 1; j >= 0; --j) {
      grad_x.addcmul_(within_document(grad_sums, j).roll(-j, 1), by_distance_[j]);
      grad_weight.push_back((grad_sums * earlier(j)).sum(at::IntArrayRef{0, 1}));
    }
    return {grad_x, at::stack(grad_weight, 1)};
  }

 private:
  /// Zero for the tokens that have fewer than j before them. That also removes what roll() takes round the end.
  Tensor within_document(const Tensor& values, int64_t j) const { return at::where(positions_ >= j, values, 0); }
  Tensor earlier(int64_t j) const { return within_document(x_.roll(j, 1), j); }

  Tensor x_, by_distance_, positions_;
};

Tensor convolve(const Tensor& x, const Tensor& weight, const OptionalTensor& starts) {
  return at::silu(Taps(ArgCheck("short_conv"), x, weight, starts).sums()).to(x.dtype());
}

std::tuple<Tensor, Tensor> convolve_backward(const Tensor& x, const Tensor& weight, const OptionalTensor& starts,
                                             const Tensor& grad) {
  const ArgCheck check("short_conv_backward");
  check("grad", grad).like(x).shape(x.sizes());
  const Taps taps(check, x, weight, starts);
  const auto [grad_x, grad_weight] = taps.gradients(at::silu_backward(grad.to(at::kFloat), taps.sums()));
  return {grad_x.to(x.dtype()), grad_weight};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(rhea, library) {
  define<convolve>(library, "short_conv(Tensor x, Tensor weight, Tensor? starts) -> Tensor");
  define<convolve_backward>(
      library, "short_conv_backward(Tensor x, Tensor weight, Tensor? starts, Tensor grad) -> (Tensor, Tensor)");
}

Tensor short_conv(const Tensor& x, const Tensor& weight, const OptionalTensor& starts) {
  return call<convolve>("rhea::short_conv", x, weight, starts);
}

ShortConvGradients short_conv_backward(const Tensor& x, const Tensor& weight, const OptionalTensor& starts,
                                       const Tensor& grad) {
  const auto [grad_x, grad_weight] = call<convolve_backward>("rhea::short_conv_backward", x, weight, starts, grad);
  return {grad_x, grad_weight};
}

}  // namespace rhea::kernels
