#include "rhea/kernels/attention/attention.h"

#include "rhea/kernels/common/op.h"

namespace rhea::kernels {
namespace {

using Pair = std::tuple<Tensor, Tensor>;
using Triple = std::tuple<Tensor, Tensor, Tensor>;

constexpr int64_t kCudnnMaskRows = 64;

enum class Backend : uint8_t { kMeta, kCpu, kPlain, kFlash, kEfficient, kCudnn };

Backend choose_backend(const Tensor& q, const OptionalTensor& mask) {
  if (!q.is_cuda()) return q.is_meta() ? Backend::kMeta : Backend::kCpu;
  const int64_t size = q.size(3);
  if (q.scalar_type() == at::kFloat || size % 8 != 0) return Backend::kPlain;
  const bool cudnn_fits = q.size(1) > 1 && (size <= 128 || (size == 256 && is_hopper(q)));
  if (cudnn_fits && !at::globalContext().deterministicAlgorithms() && (!mask || q.size(1) % kCudnnMaskRows == 0))
    return Backend::kCudnn;
  return mask ? Backend::kEfficient : Backend::kFlash;
}

/// LibTorch's back ends take heads before positions; swapping the two axes moves no data.
Tensor swapped(const Tensor& x) { return x.transpose(1, 2); }

/// The plain formula in fp32, on [batch, kv_heads, heads per kv head or 1, length, size].
struct Plain {
  int64_t kv_heads;
  double scale;
  Tensor q, k, v;
  OptionalTensor mask;

  Plain(const Tensor& query, const Tensor& key, const Tensor& value, OptionalTensor added)
      : kv_heads(key.size(1)),
        scale(1 / std::sqrt(query.size(3))),
        q(grouped(query)),
        k(grouped(key)),
        v(grouped(value)),
        mask(std::move(added)) {}

  Tensor grouped(const Tensor& x) const { return x.to(at::kFloat).unflatten(1, {kv_heads, -1}); }

  Tensor probabilities() const {
    const Tensor future = q.new_ones({q.size(3), q.size(3)}, at::kBool).triu(1);
    const Tensor scores = q.matmul(k.mT()).mul_(scale).masked_fill_(future, -INFINITY);
    return (mask ? scores.add_(mask->unsqueeze(1)) : scores).softmax(-1);
  }

  Tensor forward() const { return probabilities().matmul(v).flatten(1, 2); }

  Triple backward(const Tensor& grad_out) const {
    const Tensor grad = grouped(grad_out);
    const Tensor p = probabilities();
    const Tensor grad_scores = at::_softmax_backward_data(grad.matmul(v.mT()), p, -1, at::kFloat).mul_(scale);
    return {grad_scores.matmul(k).flatten(1, 2), grad_scores.mT().matmul(q).sum(2), p.mT().matmul(grad).sum(2)};
  }
};

/// Memory-efficient attention knows no grouped heads, and no broadcast mask.
struct Efficient {
  int64_t group;
  Tensor q, k, v, mask;

  Efficient(const Tensor& query, const Tensor& key, const Tensor& value, const OptionalTensor& added)
      : group(query.size(1) / key.size(1)),
        q(query),
        k(repeated(key)),
        v(repeated(value)),
        mask(added.value_or(Tensor()).expand({-1, q.size(1), -1, -1})) {}

  Tensor repeated(const Tensor& x) const { return x.unsqueeze(2).expand({-1, -1, group, -1, -1}).flatten(1, 2); }
  Tensor summed(const Tensor& x) const { return x.unflatten(1, {-1, group}).sum(2); }

  auto forward() const { return at::_scaled_dot_product_efficient_attention(q, k, v, mask, true, 0, true); }

  Triple backward(const Tensor& grad, const Tensor& out, const Tensor& log_sum_exp) const {
    const Tensor seed = at::empty({}, at::kLong);
    const auto grads = at::_scaled_dot_product_efficient_attention_backward(
        grad, q, k, v, mask, out, log_sum_exp, seed, seed, 0, {true, true, true, false}, /*is_causal=*/true);
    return {std::get<0>(grads), summed(std::get<1>(grads)), summed(std::get<2>(grads))};
  }
};

Pair run_forward(Backend backend, const Tensor& q, const Tensor& k, const Tensor& v, const OptionalTensor& mask) {
  const auto first_two = [](const auto& results) { return Pair{std::get<0>(results), std::get<1>(results)}; };
  switch (backend) {
    case Backend::kCudnn:
      return first_two(at::_scaled_dot_product_cudnn_attention(q, k, v, mask, /*compute_log_sumexp=*/true, 0, true));
    case Backend::kFlash:
      return first_two(at::_scaled_dot_product_flash_attention(q, k, v, 0.0, /*is_causal=*/true));
    case Backend::kEfficient:
      return first_two(Efficient(q, k, v, mask).forward());
    case Backend::kCpu:
      return at::_scaled_dot_product_flash_attention_for_cpu(q, k, v, 0, /*is_causal=*/true, mask);
    case Backend::kPlain:
      return {Plain(q, k, v, mask).forward(), q.new_empty({0}, at::kFloat)};
    case Backend::kMeta:
      break;
  }
  return {swapped(q.new_empty(swapped(q).sizes())), q.new_empty(q.sizes().slice(0, 3), at::kFloat)};
}

Triple run_backward(Backend backend, const Tensor& grad, const Tensor& q, const Tensor& k, const Tensor& v,
                    const Tensor& out, const Tensor& log_sum_exp, const OptionalTensor& mask) {
  const int64_t length = q.size(2);
  const Tensor none;
  const Tensor seed = q.new_empty({}, at::kLong);  // Read only with dropout.
  switch (backend) {
    case Backend::kCudnn:
      return at::_scaled_dot_product_cudnn_attention_backward(grad, q, k, v, out, log_sum_exp, seed, seed,
                                                              mask.value_or(none), none, none, length, length, 0,
                                                              /*is_causal=*/true);
    case Backend::kFlash:
      return at::_scaled_dot_product_flash_attention_backward(grad, q, k, v, out, log_sum_exp, none, none, length,
                                                              length, 0, /*is_causal=*/true, seed, seed);
    case Backend::kEfficient:
      return Efficient(q, k, v, mask).backward(grad, out, log_sum_exp);
    case Backend::kCpu:
      return at::_scaled_dot_product_flash_attention_for_cpu_backward(grad, q, k, v, out, log_sum_exp, 0, true, mask);
    case Backend::kPlain:
      return Plain(q, k, v, mask).backward(grad);
    case Backend::kMeta:
      break;
  }
  const auto blank = [](const Tensor& x) { return swapped(x.new_empty(swapped(x).sizes())); };
  return {blank(q), blank(k), blank(v)};
}

void check_heads(const ArgCheck& check, const Tensor& q, const Tensor& k, const Tensor& v, const OptionalTensor& mask) {
  check("q", q).floating().dims(4);
  check("k", k).like(q).dims(4).shape({q.size(0), q.size(1), k.size(2), q.size(3)});
  check("v", v).like(q).shape(k.sizes());
  check.that(q.numel() > 0 && k.numel() > 0, "q or k is empty");
  check.that(q.size(2) % k.size(2) == 0, k.size(2), " key heads do not divide ", q.size(2), " query heads");
  check.that(q.stride(3) == 1 && k.stride(3) == 1 && v.stride(3) == 1, "heads are not contiguous");
  if (mask) check("mask", *mask).like(q).shape({q.size(0), 1, q.size(1), q.size(1)});
}

Tensor restored(const Tensor& result, const Tensor& like) { return swapped(result).to(like.dtype()).contiguous(); }

Pair forward(const Tensor& q, const Tensor& k, const Tensor& v, const OptionalTensor& mask) {
  check_heads(ArgCheck("attention"), q, k, v, mask);
  const auto [out, log_sum_exp] = run_forward(choose_backend(q, mask), swapped(q), swapped(k), swapped(v), mask);
  return {restored(out, q), log_sum_exp};
}

Triple backward(const Tensor& grad, const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& out,
                const Tensor& log_sum_exp, const OptionalTensor& mask) {
  const ArgCheck check("attention_backward");
  check_heads(check, q, k, v, mask);
  check("grad", grad).like(q).shape(q.sizes()).contiguous();
  check("out", out).like(q).shape(q.sizes()).contiguous();
  const auto [grad_q, grad_k, grad_v] = run_backward(choose_backend(q, mask), swapped(grad), swapped(q), swapped(k),
                                                     swapped(v), swapped(out), log_sum_exp, mask);
  return {restored(grad_q, q), restored(grad_k, q), restored(grad_v, q)};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(rhea, library) {
  define<forward>(library, "attention(Tensor q, Tensor k, Tensor v, Tensor? mask) -> (Tensor, Tensor)");
  define<backward>(library,
                   "attention_backward(Tensor grad, Tensor q, Tensor k, Tensor v, Tensor out, Tensor log_sum_exp, "
                   "Tensor? mask) -> (Tensor, Tensor, Tensor)");
}

Tensor document_mask(const Tensor& documents, at::ScalarType dtype) {
  constexpr int64_t kRowAlignment = 16;
  const double excluded = dtype == at::kHalf ? -6e4 : -1e30;  // Finite, since a tile's row may have nothing else.
  const int64_t length = documents.size(1);
  const Tensor mask = documents.new_zeros({documents.size(0), 1, length, round_up(length, kRowAlignment)}, dtype);
  return mask.narrow(3, 0, length)
      .masked_fill_((documents.unsqueeze(2) != documents.unsqueeze(1)).unsqueeze(1), excluded);
}

AttentionResult attention(const Tensor& q, const Tensor& k, const Tensor& v, const OptionalTensor& mask) {
  const auto [out, log_sum_exp] = call<forward>("rhea::attention", q, k, v, mask);
  return {out, log_sum_exp};
}

AttentionGradients attention_backward(const Tensor& grad, const Tensor& q, const Tensor& k, const Tensor& v,
                                      const AttentionResult& result, const OptionalTensor& mask) {
  const auto [grad_q, grad_k, grad_v] =
      call<backward>("rhea::attention_backward", grad, q, k, v, result.out, result.log_sum_exp, mask);
  return {grad_q, grad_k, grad_v};
}

}  // namespace rhea::kernels
