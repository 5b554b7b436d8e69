#include "rhea/kernels/cross_entropy/cross_entropy.h"

#include "rhea/kernels/common/op.h"
#include "rhea/kernels/cross_entropy/launch.h"

namespace rhea::kernels {
namespace {

Tensor loss_twin(const Tensor& logits, const Tensor& labels, const OptionalTensor& grad_scale, int64_t first_id,
                 const OptionalTensor& given_log_sum_exp, const LossTerms& terms) {
  const int64_t columns = logits.size(1);
  if (terms.z_losses) terms.z_losses->zero_();
  if (columns == 0) return logits.new_zeros({logits.size(0)}, at::kFloat);
  const Tensor wide = capped_logits(logits, terms.cap);
  const Tensor log_sum_exp = (given_log_sum_exp ? *given_log_sum_exp : wide.logsumexp(1)).unsqueeze(1);
  const Tensor target = (labels - first_id).unsqueeze(1);
  const Tensor here = (target >= 0) & (target < columns);
  const Tensor column = target.clamp(0, columns - 1);
  Tensor losses = at::where(here, log_sum_exp - wide.gather(1, column), 0).squeeze(1);
  if (terms.z_losses) terms.z_losses->copy_(at::where(here, log_sum_exp.square(), 0).squeeze(1));
  if (grad_scale) {
    const Tensor grad = (wide - log_sum_exp).exp_();
    if (terms.z_loss != 0) grad.mul_(1 + 2 * terms.z_loss * log_sum_exp);
    grad.scatter_add_(1, column, -here.to(at::kFloat));
    if (const auto [limit, curve] = terms.cap; limit != 0)
      grad.mul_((1 - (wide / limit).square()).clamp_min(0).pow(curve == LogitCap::Curve::kTanh ? 1 : 1.5));
    logits.copy_(grad.mul_((labels >= 0).unsqueeze(1) * *grad_scale));
  }
  return losses;
}

CrossEntropyArgs checked_args(const ArgCheck& check, const Tensor& logits, LogitCap cap) {
  check.that(cap.limit >= 0 && std::isfinite(static_cast<float>(cap.limit)), "the cap is ", cap.limit);
  check("logits", logits).floating().dims(2);
  check.that(logits.size(1) <= 1 || logits.stride(1) == 1, "the rows of logits are not contiguous");
  check.that(logits.size(1) <= INT32_MAX / 2, "logits has more than 2^30 columns");
  return {.logits = address(logits),
          .rows = logits.size(0),
          .row_stride = logits.stride(0),
          .columns = static_cast<int>(logits.size(1)),
          .dtype = dtype_of(logits),
          .curve = cap.curve,
          .cap = static_cast<float>(cap.limit)};
}

Tensor run(const Tensor& logits, CrossEntropyArgs args) {
  Tensor out = logits.new_empty({args.rows}, at::kFloat);
  args.out = address<float>(out);
  if (out.is_cuda()) RHEA_LAUNCH(out, launch_cross_entropy, args);
  return out;
}

Tensor normaliser(const Tensor& logits, double limit, int64_t curve) {
  const LogitCap cap{limit, static_cast<LogitCap::Curve>(curve)};
  const CrossEntropyArgs args = checked_args(ArgCheck("row_log_sum_exp"), logits, cap);
  return logits.is_cpu() ? capped_logits(logits, cap).logsumexp(1) : run(logits, args);
}

Tensor loss(const Tensor& logits, const Tensor& labels, const OptionalTensor& grad_scale, int64_t first_id,
            const OptionalTensor& log_sum_exp, double limit, int64_t curve, double z_loss,
            const OptionalTensor& z_losses) {
  const LossTerms terms{{limit, static_cast<LogitCap::Curve>(curve)}, z_loss, z_losses};
  const ArgCheck check("cross_entropy_");
  CrossEntropyArgs args = checked_args(check, logits, terms.cap);
  check.that(first_id >= 0, "first_id is negative");
  check("labels", labels).beside(logits).dtype(at::kLong).shape({args.rows}).contiguous();
  if (grad_scale) check("grad_scale", *grad_scale).beside(logits).scalar(at::kFloat);
  if (log_sum_exp) check("log_sum_exp", *log_sum_exp).beside(logits).dtype(at::kFloat).shape({args.rows}).contiguous();
  if (z_losses) check("z_losses", *z_losses).beside(logits).dtype(at::kFloat).shape({args.rows}).contiguous();
  if (logits.is_cpu()) return loss_twin(logits, labels, grad_scale, first_id, log_sum_exp, terms);
  args.z_loss = static_cast<float>(z_loss);
  args.z_losses = address<float>(z_losses);
  args.labels = address<int64_t>(labels);
  args.grad_scale = address<float>(grad_scale);
  args.log_sum_exp = address<float>(log_sum_exp);
  args.first_id = first_id;
  return run(logits, args);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(rhea, library) {
  define<normaliser>(library, "row_log_sum_exp(Tensor logits, float cap=0, int curve=0) -> Tensor");
  define<loss>(library,
               "cross_entropy_(Tensor(a!) logits, Tensor labels, Tensor? grad_scale, int first_id, "
               "Tensor? log_sum_exp, float cap=0, int curve=0, float z_loss=0, Tensor(b!)? z_losses=None) -> Tensor");
}

Tensor capped_logits(const Tensor& logits, LogitCap cap) {
  Tensor wide = logits.to(at::kFloat);
  if (cap.limit == 0) return wide;
  const Tensor ratio = wide / cap.limit;
  return cap.curve == LogitCap::Curve::kTanh ? cap.limit * ratio.tanh() : wide * (ratio * ratio + 1).rsqrt();
}

Tensor row_log_sum_exp(const Tensor& logits, LogitCap cap) {
  return call<normaliser>("rhea::row_log_sum_exp", logits, cap.limit, static_cast<int64_t>(cap.curve));
}

Tensor cross_entropy_(const Tensor& logits, const Tensor& labels, const OptionalTensor& grad_scale, int64_t first_id,
                      const OptionalTensor& log_sum_exp, const LossTerms& terms) {
  return call<loss>("rhea::cross_entropy_", logits, labels, grad_scale, first_id, log_sum_exp, terms.cap.limit,
                    static_cast<int64_t>(terms.cap.curve), terms.z_loss, terms.z_losses);
}

}  // namespace rhea::kernels
