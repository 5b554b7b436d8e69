#include "rhea/kernels/rms_norm/rms_norm.h"

#include "rhea/kernels/common/op.h"
#include "rhea/kernels/float8/float8.h"
#include "rhea/kernels/partial_sums/partial_sums.h"
#include "rhea/kernels/rms_norm/launch.h"

namespace rhea::kernels {
namespace {

using Triple = std::tuple<Tensor, Tensor, Tensor>;
using Pair = std::tuple<Tensor, Tensor>;

Triple forward_twin(const Tensor& x, const OptionalTensor& addend, const Tensor& weight, double eps,
                    const OptionalTensor& range) {
  const Tensor sum = addend ? x + *addend : Tensor();
  const Tensor wide = (addend ? sum : x).to(at::kFloat);
  const Tensor inverse_rms = (wide.square().mean(1) + eps).rsqrt();
  const Tensor normed = wide * inverse_rms.unsqueeze(1) * weight;
  return {range ? quantize(normed, *range, Layouts::kPlain).plain.values : normed.to(x.dtype()), sum, inverse_rms};
}

Pair backward_twin(const Tensor& grad_normed, const OptionalTensor& grad_sum, const Tensor& sum,
                   const Tensor& inverse_rms, const Tensor& weight) {
  const Tensor unit = sum * inverse_rms.unsqueeze(1);
  const Tensor grad_unit = grad_normed.to(at::kFloat) * weight;
  Tensor grad = (grad_unit - unit * (grad_unit * unit).mean(1, true)) * inverse_rms.unsqueeze(1);
  if (grad_sum) grad += *grad_sum;
  return {grad.to(sum.dtype()), (grad_normed * unit).sum(0)};
}

void check_rows(const ArgCheck& check, const Tensor& x, const Tensor& weight) {
  check("x", x).floating().dims(2).contiguous();
  check("weight", weight).like(x).shape({x.size(1)}).contiguous();
  check.that(x.size(1) > 0 && x.size(1) <= kMaxNormWidth, "rows have ", x.size(1), " elements; expected 1 to ",
             kMaxNormWidth);
}

Triple forward(const Tensor& x, const OptionalTensor& addend, const Tensor& weight, double eps,
               const OptionalTensor& range, double offset) {
  const ArgCheck check("add_rms_norm");
  check_rows(check, x, weight);
  if (addend) check("addend", *addend).like(x).shape(x.sizes()).contiguous();
  if (range) check_quantizable(check, x, *range);
  if (x.is_cpu()) return forward_twin(x, addend, weight.to(at::kFloat) + offset, eps, range);

  const Tensor normed = at::empty_like(x, range ? at::kFloat8_e4m3fn : x.scalar_type());
  const Tensor sum = addend ? at::empty_like(x) : Tensor();
  const Tensor inverse_rms = x.new_empty({x.size(0)}, at::kFloat);
  const RmsNormArgs args{.normed = address(normed),
                         .sum = address(sum),
                         .inverse_rms = address<float>(inverse_rms),
                         .x = address(x),
                         .addend = address(addend),
                         .weight = address(weight),
                         .rows = x.size(0),
                         .width = static_cast<int>(x.size(1)),
                         .eps = static_cast<float>(eps),
                         .dtype = dtype_of(x),
                         .range = address<Float8Range>(range),
                         .offset = static_cast<float>(offset)};
  if (x.is_cuda()) RHEA_LAUNCH(x, launch_rms_norm, args);
  return {normed, sum, inverse_rms};
}

Pair backward(const Tensor& grad_normed, const OptionalTensor& grad_sum, const Tensor& sum, const Tensor& inverse_rms,
              const Tensor& weight, double offset) {
  const ArgCheck check("add_rms_norm_backward");
  check_rows(check, sum, weight);
  check("grad_normed", grad_normed).like(sum).shape(sum.sizes()).contiguous();
  if (grad_sum) check("grad_sum", *grad_sum).like(sum).shape(sum.sizes()).contiguous();
  check("inverse_rms", inverse_rms).beside(sum).dtype(at::kFloat).shape({sum.size(0)}).contiguous();
  if (sum.is_cpu()) return backward_twin(grad_normed, grad_sum, sum, inverse_rms, weight.to(at::kFloat) + offset);

  const Tensor grad_input = at::empty_like(sum);
  if (sum.is_meta()) return {grad_input, at::empty_like(weight, at::kFloat)};
  const int blocks = 2 * multiprocessors_of(sum);
  const Tensor partials = sum.new_empty({blocks, sum.size(1)}, at::kFloat);
  const RmsNormBackwardArgs args{.grad_input = address(grad_input),
                                 .weight_partials = address<float>(partials),
                                 .grad_normed = address(grad_normed),
                                 .grad_sum = address(grad_sum),
                                 .sum = address(sum),
                                 .inverse_rms = address<float>(inverse_rms),
                                 .weight = address(weight),
                                 .rows = sum.size(0),
                                 .width = static_cast<int>(sum.size(1)),
                                 .blocks = blocks,
                                 .dtype = dtype_of(sum),
                                 .offset = static_cast<float>(offset)};
  RHEA_LAUNCH(sum, launch_rms_norm_backward, args);
  return {grad_input, sum_partials(partials)};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(rhea, library) {
  define<forward>(library,
                  "add_rms_norm(Tensor x, Tensor? addend, Tensor weight, float eps, Tensor(a!)? range, float offset=0) "
                  "-> (Tensor, Tensor, Tensor)");
  define<backward>(library,
                   "add_rms_norm_backward(Tensor grad_normed, Tensor? grad_sum, Tensor sum, Tensor inverse_rms, "
                   "Tensor weight, float offset=0) -> (Tensor, Tensor)");
}

RmsNormResult add_rms_norm(const Tensor& x, const OptionalTensor& addend, const Tensor& weight, double eps,
                           const OptionalTensor& range, double offset) {
  const auto [normed, sum, inverse_rms] = call<forward>("rhea::add_rms_norm", x, addend, weight, eps, range, offset);
  return {normed, addend ? sum : x, inverse_rms};
}

RmsNormGradients add_rms_norm_backward(const Tensor& grad_normed, const OptionalTensor& grad_sum, const Tensor& sum,
                                       const Tensor& inverse_rms, const Tensor& weight, double offset) {
  const auto [input, grad_weight] =
      call<backward>("rhea::add_rms_norm_backward", grad_normed, grad_sum, sum, inverse_rms, weight, offset);
  return {input, grad_weight};
}

}  // namespace rhea::kernels
