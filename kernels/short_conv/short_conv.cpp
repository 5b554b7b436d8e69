#include "rhea/kernels/short_conv/short_conv.h"

#include "rhea/kernels/common/op.h"
#include "rhea/kernels/common/slow_path.h"
#include "rhea/kernels/partial_sums/partial_sums.h"
#include "rhea/kernels/short_conv/launch.h"

namespace rhea::kernels {
namespace {

/// The convolution in ATen's ops and in fp32.
class Taps {
 public:
  Taps(const Tensor& x, const Tensor& weight, const OptionalTensor& starts) {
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

/// Returns whether the fused kernels take it.
bool check_convolution(const ArgCheck& check, const Tensor& x, const Tensor& weight, const OptionalTensor& starts) {
  check("x", x).floating().dims(3);
  check("weight", weight).like(x).dims(2).shape({x.size(2), weight.size(1)}).contiguous();
  check.that(weight.size(1) > 0, "the weight has no taps");
  if (starts) check("starts", *starts).beside(x).dtype(at::kInt).shape(x.sizes().slice(0, 2)).contiguous();
  if (weight.size(1) <= kFusedTaps) return !x.is_cpu();
  if (x.is_cuda())
    SlowPathLog::report(
        c10::str("a short convolution of over ", kFusedTaps, " taps takes a slow path, in ATen's ops."));
  return false;
}

Tensor with_adjacent_channels(const Tensor& x) { return x.stride(2) == 1 ? x : x.contiguous(); }

/// The runs are as long as leaves each multiprocessor enough threads, since each run reads a few tokens twice.
ShortConvArgs convolution_args(const Tensor& x, const Tensor& weight, const OptionalTensor& starts, const Tensor& out) {
  constexpr int64_t kThreads = int64_t{1} << 17, kShortestRun = 26;
  const int64_t threads_in_run = std::max<int64_t>(x.size(0) * ceil_div(x.size(2), kConvChannels), 1);
  const int64_t run = std::max(kShortestRun, ceil_div(x.size(1), ceil_div(kThreads, threads_in_run)));
  return {.x = view_of(x.unsqueeze(2)),
          .out = view_of(out.unsqueeze(2)),
          .weight = address(weight),
          .starts = address<int32_t>(starts),
          .taps = static_cast<int>(weight.size(1)),
          .run = static_cast<int>(run),
          .runs = static_cast<int>(ceil_div(x.size(1), run)),
          .dtype = dtype_of(x)};
}

Tensor convolve(const Tensor& x, const Tensor& weight, const OptionalTensor& starts) {
  if (!check_convolution(ArgCheck("short_conv"), x, weight, starts))
    return at::silu(Taps(x, weight, starts).sums()).to(x.dtype());
  const Tensor input = with_adjacent_channels(x), out = x.new_empty(x.sizes());
  if (x.is_cuda()) RHEA_LAUNCH(x, launch_short_conv, convolution_args(input, weight, starts, out));
  return out;
}

Tensor convolve_backward(const Tensor& grad_x, const Tensor& x, const Tensor& weight, const OptionalTensor& starts,
                         const Tensor& grad) {
  const ArgCheck check("short_conv_backward");
  check("grad", grad).like(x).shape(x.sizes());
  check("grad_x", grad_x).like(x).shape(x.sizes());
  check.that(grad_x.stride(2) == 1 || x.size(2) <= 1, "the channels of grad_x are not adjacent");
  if (!check_convolution(check, x, weight, starts)) {
    const Taps taps(x, weight, starts);
    const auto [wide, grad_weight] = taps.gradients(at::silu_backward(grad.to(at::kFloat), taps.sums()));
    grad_x.copy_(wide);
    return grad_weight;
  }
  const Tensor input = with_adjacent_channels(x), upstream = with_adjacent_channels(grad);
  const ShortConvArgs args = convolution_args(input, weight, starts, grad_x);
  const Tensor partials = x.new_empty({x.size(0) * args.runs, weight.size(1), weight.size(0)}, at::kFloat);
  if (x.is_cuda())
    RHEA_LAUNCH(x, launch_short_conv_backward, args, view_of(upstream.unsqueeze(2)), address<float>(partials));
  return sum_partials(partials).t().contiguous();
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(rhea, library) {
  define<convolve>(library, "short_conv(Tensor x, Tensor weight, Tensor? starts) -> Tensor");
  define<convolve_backward>(
      library,
      "short_conv_backward(Tensor(a!) grad_x, Tensor x, Tensor weight, Tensor? starts, Tensor grad) -> Tensor");
}

Tensor short_conv(const Tensor& x, const Tensor& weight, const OptionalTensor& starts) {
  return call<convolve>("rhea::short_conv", x, weight, starts);
}

Tensor short_conv_backward(const Tensor& grad_x, const Tensor& x, const Tensor& weight, const OptionalTensor& starts,
                           const Tensor& grad) {
  return call<convolve_backward>("rhea::short_conv_backward", grad_x, x, weight, starts, grad);
}

}  // namespace rhea::kernels
