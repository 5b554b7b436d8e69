#include "rhea/framework/nn/head.h"

#include <ATen/ATen.h>

#include "rhea/framework/base/activity.h"
#include "rhea/framework/base/error.h"
#include "rhea/framework/nn/autograd.h"
#include "rhea/framework/nn/blocks.h"
#include "rhea/framework/nn/loss/head_products.h"
#include "rhea/framework/nn/loss/objective.h"
#include "rhea/kernels/cross_entropy/cross_entropy.h"
#include "rhea/kernels/matmul/matmul.h"

namespace rhea {
namespace {

constexpr const char* kHandOn =
    "Hand the hidden states on with Residual::set_side(), and take the loss after the blocks.";

/// Equal chunks of up to 2^29 logits, or up to 4,096 tokens if that is more. Each chunk reads and writes the weight's
/// fp32 gradient, which with fewer tokens takes longer than the product can hide, whatever the vocabulary's size. A
/// loss function holds several fp32 copies of a chunk, and gets a quarter of that.
int64_t choose_chunk(int64_t tokens, int64_t columns, bool is_fused) {
  const int64_t most_logits = int64_t{1} << (is_fused ? 29 : 27);
  const int64_t fewest = is_fused ? 4096 : 1024;
  constexpr int64_t kStep = 1024;
  constexpr int64_t kMost = 8192;
  constexpr int64_t kTile = 128;
  const int64_t limit = std::clamp(most_logits / columns / kStep * kStep, fewest, kMost);
  return round_up(ceil_div(tokens, ceil_div(tokens, limit)), kTile);
}

/// Fills Batch::token_scores. Of equal logits the lowest id counts as the likeliest, as in argmax.
Tensor write_scores(const LogitChunk& chunk, const Tensor& scores) {
  const Tensor& logits = chunk.logits;
  const Tensor own = chunk.at_labels(logits).unsqueeze(1);
  const Tensor ids = at::arange(logits.size(1), chunk.labels.options()) + chunk.first_id;
  const Tensor likelier =
      chunk.sum(at::where(ids<chunk.labels.unsqueeze(1), logits >= own, logits> own).to(at::kFloat));
  const Tensor loss = chunk.log_sum_exp() - own.squeeze(1);
  const Tensor places = at::arange(scores.numel() / 2, chunk.labels.options()).view({scores.size(0), -1});
  const Tensor both = at::stack({-loss, likelier.sign()}, 1).masked_fill(chunk.labels.unsqueeze(1) < 0, 0);
  if (chunk.dims.tp.rank() == 0) scores.view({-1, 2}).index_copy_(0, chunk.rows_of(places), both);
  return loss;
}

}  // namespace

Head::Head(const Scope& scope, int64_t vocab_size, int64_t dim, Init init, Form form)
    : Module(scope),
      weight_(add_weight({{"weight", {vocab_size, dim}, Role::kHead, init, 0}})),
      form_(std::move(form)) {
  add_extras();
}

Head::Head(const Scope& scope, Embedding& tied_to, Form form)
    : Module(scope), weight_(tied_to.weight()), form_(std::move(form)) {
  if (tied_to.split() != Embedding::Split::kRows)
    throw InputError(path(), " cannot be tied to an embedding that is cut by columns");
  add_extras();
}

void Head::add_extras() {
  if (form_.bias) bias_ = &add_weight({{"bias", {vocab_size()}, Role::kVector, Init::constant(0), 0}});
  if (context().z_loss != 0) z_loss_ = add_loss("z_loss", context().z_loss);
  if (context().float8 != nullptr && context().float8_head)
    float8_.emplace(*context().float8, weight_, Float8Scales::Part::kHead);
}

double Head::flops_per_token(int64_t /*length*/) const {
  return 6.0 * static_cast<double>(weight_.parameters()[0].layout().global_numel());
}

void Head::with_weights(const std::function<void()>& use) const {
  context().block_runner != nullptr ? context().block_runner->with_head(use) : use();
}

Tensor Head::logits(const Tensor& hidden) const {
  const Tensor result = hidden.new_empty({hidden.size(0), vocab_size()}, at::kFloat);
  with_weights([&] {
    kernels::matmul_into(result, hidden, weight_.gathered().t());
    if (bias_ != nullptr) result.add_(bias_->gathered());
  });
  return kernels::capped_logits(result, form_.cap);
}

Head::Loss Head::loss(const Tensor& hidden, const Tensor& labels, const OptionalTensor& grad_scale,
                      int64_t chunk_tokens) {
  return walk(hidden, labels, {form_.loss, form_.cap, context().z_loss, grad_scale}, chunk_tokens).loss;
}

Head::Loss Head::loss(const Tensor& hidden, const Batch& batch) {
  if (batch.token_scores) {
    const TokenLoss scoring = [&](const LogitChunk& chunk) { return write_scores(chunk, *batch.token_scores); };
    return walk(hidden, batch.labels, {scoring, form_.cap, 0, std::nullopt}, 0).loss;
  }
  const Sums sums =
      walk(hidden, batch.labels, {form_.loss, form_.cap, context().z_loss, if_defined(batch.grad_scale)}, 0);
  if (z_loss_) z_loss_->log(sums.z);
  return sums.loss;
}

void Head::add_to(const NamedLoss& loss, const Tensor& hidden, const Tensor& labels, const Batch& batch,
                  const TokenLoss& function) {
  if (!NamedLoss::is_wanted(batch)) return;
  if (!weight_.parameters()[0].layout().placement().is_here()) {
    throw InputError("the head takes a loss in ", Activity::current(), ", but only a pipeline's last stage has it. ",
                     kHandOn);
  }
  // The loader has checked the batch's own labels. These are checked on the device, since the host must not wait.
  if (!labels.is_meta())
    at::_assert_async((labels < vocab_size()).all(), "Head::add_to() got a label beyond the vocabulary");
  const Loss taken = walk(hidden, labels, {function, form_.cap, 0, loss.coefficient_ * batch.grad_scale}, 0).loss;
  loss.log(taken.sum);
  context().pending_losses.push_back({hidden, taken.grad_hidden});
}

// The logits' gradient takes their place in the workspace.
Head::Sums Head::walk(const Tensor& hidden, const Tensor& labels, const HeadObjective& objective,
                      int64_t chunk_tokens) {
  if (objective.grad_scale && context().block_run != Context::BlockRun::kOnly) {
    throw InputError("the head takes a loss in ", Activity::current(),
                     ", which is recomputed (activation_checkpoint.mode). ", kHandOn);
  }
  const at::NoGradGuard no_grad;
  Sums sums;
  with_weights([&] {
    const Tensor x = tp().all_gather(hidden.detach()).contiguous();
    const Tensor targets = own_tokens(labels, context().dims.cp).flatten().to(at::kLong).contiguous();
    const HeadProducts products(weight_, context().float8 != nullptr && float8_ ? &*float8_ : nullptr,
                                objective.grad_scale.has_value());
    const int64_t tokens = x.size(0);
    if (targets.numel() != tokens) throw Error("the head has ", tokens, " tokens, but labels of ", labels.sizes());
    if (chunk_tokens == 0) chunk_tokens = context().loss_chunk_tokens;
    if (chunk_tokens == 0)
      chunk_tokens = choose_chunk(tokens, ceil_div(vocab_size(), tp().size()), !objective.function);
    const int64_t chunk = std::min(tokens, chunk_tokens);

    const Tensor workspace = products.new_logits(chunk);
    const Tensor grad_x = objective.grad_scale ? x.new_empty(x.sizes()) : Tensor();
    Tensors losses;
    Tensors z_losses;
    for (int64_t first = 0; first < tokens; first += chunk) {
      const auto rows = [&](const Tensor& all) { return all.slice(0, first, first + chunk); };
      const Tensor logits = workspace.slice(0, 0, tokens - first);
      products.forward(logits, rows(x), bias_ != nullptr ? OptionalTensor(bias_->gathered()) : std::nullopt);
      const auto [main, z] = objective.take({logits, rows(targets), first_id_of(weight_), first, context().dims});
      losses.push_back(main);
      if (z.defined()) z_losses.push_back(z);
      if (!objective.grad_scale) continue;
      products.backward(rows(grad_x), logits, rows(x));
      if (bias_ != nullptr) bias_->add_gradient(logits.sum(0, /*keepdim=*/false, at::kFloat));
    }
    sums = {{at::cat(losses).sum(), objective.grad_scale ? tp().reduce_scatter(grad_x) : Tensor()},
            z_losses.empty() ? Tensor() : at::cat(z_losses).sum()};
  });
  return sums;
}

}  // namespace rhea
