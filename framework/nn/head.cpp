#include "rhea/framework/nn/head.h"

#include <ATen/ATen.h>

#include "rhea/kernels/cross_entropy/cross_entropy.h"
#include "rhea/kernels/matmul/matmul.h"

namespace rhea {
namespace {

constexpr int64_t kRowAlignment = 64;  // Keeps the products on their fast kernels for any vocabulary size.

/// Equal chunks of about 2^29 logits at most. Each chunk rereads the weight's fp32 gradient, so they should be large.
int64_t choose_chunk(int64_t tokens, int64_t columns) {
  constexpr int64_t kMostLogits = int64_t{1} << 29;
  constexpr int64_t kFewest = 1024;
  constexpr int64_t kMost = 8192;
  constexpr int64_t kTile = 128;
  const int64_t limit = std::clamp(kMostLogits / columns / kFewest * kFewest, kFewest, kMost);
  return round_up(ceil_div(tokens, ceil_div(tokens, limit)), kTile);
}

}  // namespace

Head::Head(const Scope& scope, int64_t vocab_size, int64_t dim, Init init)
    : Module(scope), weight_(add_weight({{"weight", {vocab_size, dim}, Role::kHead, init, 0}})) {}

Head::Head(const Scope& scope, Embedding& tied_to) : Module(scope), weight_(tied_to.weight()) {}

double Head::flops_per_token(int64_t /*length*/) const {
  return 6.0 * static_cast<double>(weight_.parameters()[0].layout().global_numel());
}

OptionalTensor Head::whole_log_sum_exp(const Tensor& logits) const {
  if (tp().size() == 1) return std::nullopt;  // The loss kernel finds it in its own pass.
  return kernels::row_log_sum_exp(tp().all_gather(kernels::row_log_sum_exp(logits).unsqueeze(0)).t().contiguous());
}

Tensor Head::logits(const Tensor& hidden) const {
  const Tensor result = hidden.new_empty({hidden.size(0), vocab_size()}, at::kFloat);
  kernels::matmul_into(result, hidden, weight_.value().t());
  return result;
}

Head::Loss Head::loss(const Tensor& hidden, const Tensor& labels, const OptionalTensor& grad_scale,
                      int64_t chunk_tokens) {
  const at::NoGradGuard no_grad;
  const Tensor x = tp().all_gather(hidden.detach());
  const Tensor targets = own_tokens(labels, context().dims.cp).flatten();
  const Tensor& table = weight_.value();
  const int64_t tokens = x.size(0);
  const int64_t first_id = first_id_of(weight_);
  const int64_t chunk =
      std::min(tokens, chunk_tokens > 0 ? chunk_tokens : choose_chunk(tokens, ceil_div(vocab_size(), tp().size())));

  const Tensor workspace = x.new_empty({chunk, round_up(table.size(0), kRowAlignment)}).narrow(1, 0, table.size(0));
  const Tensor grad_x = grad_scale ? x.new_empty(x.sizes()) : Tensor();
  Tensors losses;
  for (int64_t first = 0; first < tokens; first += chunk) {
    const auto rows = [&](const Tensor& all) { return all.slice(0, first, first + chunk); };
    const Tensor logits = workspace.slice(0, 0, tokens - first);
    kernels::matmul_into(logits, rows(x), table.t());
    losses.push_back(kernels::cross_entropy_(logits, rows(targets), grad_scale, first_id, whole_log_sum_exp(logits)));
    if (!grad_scale) continue;
    const auto [buffer, accumulate] = weight_.claim_gradient();
    kernels::matmul_into(buffer, logits.t(), rows(x), accumulate);
    kernels::matmul_into(rows(grad_x), logits, table);
  }
  return {at::cat(losses).sum(), grad_scale ? tp().reduce_scatter(grad_x) : Tensor()};
}

}  // namespace rhea
