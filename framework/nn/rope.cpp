#include "rhea/framework/nn/rope.h"

#include <ATen/ATen.h>
#include <ATen/ExpandUtils.h>

#include <numbers>

#include "rhea/framework/base/error.h"
#include "rhea/framework/runtime/autograd.h"

namespace rhea {
namespace {

using ScalingType = RopeOptions::ScalingType;

/// For each pair of channels, the share of its frequency that is kept as it is. The rest is divided by the factor.
Tensor unstretched_share(const Tensor& frequencies, const RopeOptions& options) {
  const RopeOptions::Scaling& s = options.scaling;
  const double radians = static_cast<double>(s.original_max_position_embeddings) / (2 * std::numbers::pi);
  if (options.scaling_type == ScalingType::kLinear) return at::zeros_like(frequencies);
  if (options.scaling_type == ScalingType::kLlama3)
    return ((frequencies * radians - s.low_freq_factor) / (s.high_freq_factor - s.low_freq_factor)).clamp(0, 1);

  // YaRN (Peng et al. 2023, arXiv:2309.00071) ramps over the pairs' numbers. The bounds are clamped as transformers
  // does.
  const RopeOptions::Yarn& yarn = options.yarn;
  const auto pairs = static_cast<double>(frequencies.numel());
  const auto pair_with = [&](double turns) { return pairs * std::log(radians / turns) / std::log(options.theta); };
  const double low = std::max(yarn.truncate ? std::floor(pair_with(yarn.beta_fast)) : pair_with(yarn.beta_fast), 0.0);
  const double high =
      std::min(yarn.truncate ? std::ceil(pair_with(yarn.beta_slow)) : pair_with(yarn.beta_slow), 2 * pairs - 1);
  return 1 - ((at::arange(pairs, at::kDouble) - low) / (high == low ? 0.001 : high - low)).clamp(0, 1);
}

/// The angle by which each pair of channels turns from one position to the next: [head_size / 2].
/// `length` is that of the sequences in training. Only dynamic and LongRoPE scaling depend on it.
Tensor frequencies_of(int64_t head_size, const RopeOptions& options, int64_t length) {
  const RopeOptions::Scaling& s = options.scaling;
  // How far that is beyond the original length: 0 at it, and 1 at twice it.
  const double excess = static_cast<double>(length) / static_cast<double>(s.original_max_position_embeddings) - 1;
  const Tensor pairs = at::arange(head_size / 2, at::kDouble);
  const Tensor plain = at::pow(options.theta, 2 * pairs / -head_size);
  if (options.scaling_type == ScalingType::kDynamic) {
    // theta grows so that the last pair turns 1 + factor * excess times slower, and the first as fast as before.
    return plain / at::pow(1 + s.factor * std::max(excess, 0.0), pairs / std::max<int64_t>(head_size / 2 - 1, 1));
  }
  if (options.scaling_type == ScalingType::kLongRope) {
    const std::vector<double>& divisors = excess > 0 ? options.long_rope.long_factor : options.long_rope.short_factor;
    if (std::ssize(divisors) != head_size / 2) {
      throw InputError("rope_scaling.short_factor and long_factor have ", divisors.size(), " numbers each, but RoPE ",
                       "turns ", head_size / 2, " pairs of channels");
    }
    return plain / at::tensor(divisors, at::kDouble);
  }
  const Tensor kept = unstretched_share(plain, options);
  return plain * (kept + (1 - kept) / s.factor);
}

/// What multiplies the cosines and sines, and so the queries and keys.
double gain_of(const RopeOptions& options) {
  const double log_factor = std::log(options.scaling.factor);
  const double log_length = std::log(static_cast<double>(options.scaling.original_max_position_embeddings));
  if (options.scaling_type == ScalingType::kYarn) return options.yarn.attention_factor.value_or(1 + 0.1 * log_factor);
  if (options.scaling_type == ScalingType::kLongRope)
    return options.yarn.attention_factor.value_or(std::sqrt(1 + log_factor / log_length));
  return 1;
}

// In double precision, since a 16-bit or even an fp32 angle is visibly wrong at large positions.
Tensor table_of(const Context& context, const Tensor& frequencies, double gain) {
  const at::TensorOptions fp32 = context.options().dtype(at::kFloat);
  if (context.device.is_meta()) return at::empty({context.max_length, 2 * frequencies.numel()}, fp32);
  const Tensor angles = at::outer(at::arange(context.max_length, at::kDouble), frequencies.to(at::kDouble));
  return (gain * at::cat({angles.cos(), angles.sin()}, 1)).to(fp32);
}

}  // namespace

void RopeOptions::Scaling::describe(Schema& s) {
  s.field("factor", factor,
          "How far the longest wavelengths are stretched; 1 is off, except for `dynamic` and `longrope`")
      .in_fp32()
      .at_least(1);
  s.field("low_freq_factor", low_freq_factor,
          "`llama3`: channels with fewer turns in the original length are stretched fully")
      .above(0);
  s.field("high_freq_factor", high_freq_factor,
          "`llama3`: channels with more turns in the original length are left alone")
      .above(0);
  s.require(high_freq_factor > low_freq_factor, "high_freq_factor", "must be above low_freq_factor");
  s.field("original_max_position_embeddings", original_max_position_embeddings, "The length before scaling")
      .at_least(1);
}

void RopeOptions::Yarn::describe(Schema& s) {
  s.field("beta_slow", beta_slow, "`yarn`: channels with fewer turns in the original length are stretched fully")
      .above(0);
  s.field("beta_fast", beta_fast, "`yarn`: channels with more turns in the original length are left alone").above(0);
  s.require(beta_fast >= beta_slow, "beta_fast", "must be at least beta_slow");
  s.field("truncate", truncate, "`yarn`: round those two bounds outwards to whole channels");
  s.field("attention_factor", attention_factor,
          "`yarn`, `longrope`: multiplies queries and keys; null means 1 + 0.1 ln(factor) for `yarn`, and "
          "sqrt(1 + ln(factor) / ln(the original length)) for `longrope`")
      .in_fp32()
      .above(0);
}

void RopeOptions::LongRope::describe(Schema& s) {
  s.field("short_factor", short_factor, "`longrope`: divides each pair's frequency, up to the original length")
      .above(0);
  s.field("long_factor", long_factor, "`longrope`: the same for a longer `training.seq_len`").above(0);
  s.require(long_factor.size() == short_factor.size(), "long_factor", "must have as many numbers as short_factor");
}

void RopeOptions::describe(Schema& s) {
  s.field("rope_theta", theta, "Base of the rotary frequencies").in_fp32().above(0);
  s.section("rope_scaling", [&](Schema& inner) {
    inner.choice("rope_type", scaling_type,
                 {{"llama3", ScalingType::kLlama3},
                  {"linear", ScalingType::kLinear},
                  {"yarn", ScalingType::kYarn},
                  {"dynamic", ScalingType::kDynamic},
                  {"longrope", ScalingType::kLongRope}},
                 "`linear` stretches all wavelengths alike; `llama3` and `yarn` leave the short ones alone; `dynamic` "
                 "and `longrope` depend on `training.seq_len`");
    scaling.describe(inner);
    yarn.describe(inner);
    long_rope.describe(inner);
    inner.require(scaling_type != ScalingType::kLongRope || scaling.original_max_position_embeddings > 1,
                  "original_max_position_embeddings", "must be above 1 for longrope");
  });
}

Tensor rope_table(const Context& context, int64_t head_size, const RopeOptions& options) {
  if (head_size < 0 || head_size % 2 != 0)
    throw Error("rope_table needs an even number of channels, but got ", head_size);
  const int64_t length = context.training_length.value_or(context.max_length);
  return table_of(context, frequencies_of(head_size, options, length), gain_of(options));
}

Tensor rope_table(const Context& context, const Tensor& frequencies) { return table_of(context, frequencies, 1); }

Tensor rope(const Tensor& x, const Tensor& table, const Tensor& positions, RopePairs pairs) {
  if (x.dim() != 4 || !at::isIntegralType(positions.scalar_type(), /*includeBool=*/false) ||
      !at::is_expandable_to(positions.sizes(), x.sizes().slice(0, 2))) {
    throw Error(c10::str(
        "rope takes x of [batch, length, heads, size] and integer positions of [batch, length] or [length], but got ",
        x.sizes(), " and ", positions.scalar_type(), positions.sizes()));
  }
  if (!x.is_meta() && table.numel() > 0)
    at::_assert_async(((positions >= 0) & (positions < table.size(0))).all(), "rope: a position is outside the table");
  const Tensor rows = positions.expand({x.size(0), x.size(1)}).to(at::kInt).contiguous();
  const auto forward = [&] {
    const Tensor out = x.new_empty(x.sizes());
    kernels::rope_into(out, x.contiguous(), x.size(2), table, {}, 0, rows, pairs);
    return Forward{{out}};
  };
  const auto backward = [table, rows, pairs](const Tensors& grads, const Tensors& /*saved*/) {
    const Tensor no_heads = grads[0].narrow(2, 0, 0);
    return Tensors{kernels::rope_backward(grads[0], no_heads, no_heads, table, {}, {}, 0, rows, pairs).qkv};
  };
  return differentiable({x}, forward, backward)[0];
}

}  // namespace rhea
