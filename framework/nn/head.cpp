#include "rhea/framework/nn/head.h"

#include <ATen/ATen.h>
#include <ATen/SequenceNumber.h>

#include "rhea/framework/base/error.h"
#include "rhea/framework/nn/blocks.h"
#include "rhea/framework/nn/sequence_parallel.h"
#include "rhea/framework/runtime/autograd.h"
#include "rhea/kernels/cross_entropy/cross_entropy.h"
#include "rhea/kernels/gemm/dense/matmul.h"
#include "rhea/kernels/gemm/head/head_matmul.h"

namespace rhea {

Tensor LogitChunk::sum(const Tensor& x) const { return sum_over_ranks(x.sum(1), dims.tp); }

Tensor LogitChunk::at_labels(const Tensor& x) const {
  const Tensor column = labels - first_id;
  const Tensor nearest = column.clamp(0, x.size(1) - 1);
  return sum_over_ranks(x.gather(1, nearest.unsqueeze(1)).squeeze(1).masked_fill(column != nearest, 0), dims.tp);
}

Tensor LogitChunk::log_sum_exp() const {
  const Tensor largest = dims.tp.all_gather(logits.detach().amax(1).unsqueeze(0)).amax(0);
  return largest + sum((logits - largest.unsqueeze(1)).exp()).log();
}

Tensor LogitChunk::rows_of(const Tensor& sequences) const {
  return own_tokens(sequences, dims.cp).flatten(0, 1).narrow(0, first_token, labels.size(0));
}

/// What the head does with one chunk of logits.
struct HeadObjective {
  TokenLoss function;  ///< Empty for the fused cross-entropy.
  LogitCap cap;
  double z_loss = 0;
  OptionalTensor grad_scale;

  /// This rank's part of each token's loss, and with a z-loss of its squared log-sum-exp. Both are fp32 [tokens].
  struct Losses {
    Tensor main, z;
  };

  /// `raw.logits` are as the head's product leaves them: in the compute dtype, and not yet capped. With a grad_scale,
  /// their gradient replaces them.
  Losses take(const LogitChunk& raw) const;
};

namespace {

HeadObjective::Losses by_kernel(const HeadObjective& objective, const LogitChunk& raw) {
  OptionalTensor log_sum_exp;  // On one rank, the loss kernel finds it in its own pass.
  if (const Mesh& tp = raw.dims.tp; tp.size() > 1) {
    const Tensor parts = tp.all_gather(kernels::row_log_sum_exp(raw.logits, objective.cap).unsqueeze(0));
    log_sum_exp = kernels::row_log_sum_exp(parts.t().contiguous());
  }
  kernels::LossTerms terms{objective.cap, objective.z_loss};
  if (objective.z_loss != 0) terms.z_losses = at::empty_like(raw.labels, at::kFloat);
  return {kernels::cross_entropy_(raw.logits, raw.labels, objective.grad_scale, raw.first_id, log_sum_exp, terms),
          terms.z_losses.value_or(Tensor())};
}

// Every TP rank works out the same losses, and each counts for its fraction of them.
HeadObjective::Losses by_autograd(const HeadObjective& objective, const LogitChunk& raw) {
  const at::AutoGradMode recording(objective.grad_scale.has_value());
  const uint64_t first_node = at::sequence_number::peek();
  const Tensor leaf = raw.logits.detach().requires_grad_(objective.grad_scale.has_value());
  LogitChunk chunk = raw;
  chunk.logits = kernels::capped_logits(leaf, objective.cap);
  const auto own_part = [&](const Tensor& values) {
    if (!values.defined() || values.sizes() != raw.labels.sizes()) {
      throw Error("a loss function must return a value for each token of its chunk, ", raw.labels.sizes(),
                  ", but gave ", values.defined() ? c10::str(values.sizes()) : "none");
    }
    return values.to(at::kFloat).masked_fill(raw.labels < 0, 0) / raw.dims.tp.size();
  };
  const Tensor main = own_part(objective.function(chunk));
  const Tensor z = objective.z_loss != 0 ? own_part(chunk.log_sum_exp().square()) : Tensor();
  if (!objective.grad_scale) return {main, z};

  if (visit_graph({main}, first_node, [](torch::autograd::Node& /*node*/) {})) {
    throw Error("a loss function reads a tensor with a gradient that was made outside it. Detach that tensor; for a ",
                "weight, call Weight::tensor() inside the function.");
  }
  backpropagate({z.defined() ? main + objective.z_loss * z : main}, {objective.grad_scale->expand_as(main)});
  if (!leaf.grad().defined()) throw Error("a loss function's result does not depend on the logits");
  raw.logits.copy_(leaf.grad());
  return {main.detach(), z.defined() ? z.detach() : z};
}

}  // namespace

HeadObjective::Losses HeadObjective::take(const LogitChunk& raw) const {
  return function ? by_autograd(*this, raw) : by_kernel(*this, raw);
}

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

Head::Head(const Scope& scope, Embedding& tied_to, Form form) : Head(scope, tied_to.weight(), std::move(form)) {
  if (tied_to.split() != Embedding::Split::kRows)
    throw InputError(path(), " cannot be tied to an embedding that is cut by columns");
}

Head::Head(const Scope& scope, Weight& table, Form form) : Module(scope), weight_(table), form_(std::move(form)) {
  add_extras();
}

void Head::add_extras() {
  if (form_.bias) bias_ = &add_weight({{"bias", {vocab_size()}, Role::kVector, Init::constant(0), 0}});
  if (context().layers.z_loss != 0) z_loss_ = add_loss("z_loss", context().layers.z_loss);
  matmul_ = context().recipe->head(path(), weight_);
}

double Head::flops_per_token(int64_t /*length*/) const {
  return weight_.flops_per_element() * static_cast<double>(weight_.parameters()[0].layout().global_numel());
}

void Head::with_weights(const std::function<void()>& use) const {
  BlockRunner* runner = PassState::current().block_runner;
  runner != nullptr ? runner->with_head(use) : use();
}

Tensor Head::logits(const Tensor& hidden) const {
  const Tensor result = hidden.new_empty({hidden.size(0), vocab_size()}, at::kFloat);
  with_weights([&] {
    kernels::matmul_into(result, hidden, weight_.value().t());
    if (bias_ != nullptr) result.add_(bias_->value());
  });
  return kernels::capped_logits(result, form_.cap);
}

Head::Loss Head::loss(const Tensor& hidden, const Batch& batch) {
  if (batch.token_scores) {
    const TokenLoss scoring = [&](const LogitChunk& chunk) { return write_scores(chunk, *batch.token_scores); };
    return by_chunks(hidden, batch.labels, {scoring, form_.cap, 0, std::nullopt}).loss;
  }
  const Sums sums =
      by_chunks(hidden, batch.labels, {form_.loss, form_.cap, context().layers.z_loss, if_defined(batch.grad_scale)});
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
  const Loss taken = by_chunks(hidden, labels, {function, form_.cap, 0, loss.coefficient_ * batch.grad_scale}).loss;
  loss.log(taken.sum);
  PassState::current().pending_losses.push_back({hidden, taken.grad_hidden});
}

// logits = x W^T + b    dW += g^T x    dx = g W, for one chunk of tokens after another
// g is the logits' gradient, and takes their place in the workspace. If the loss is the first matmul's epilogue, that
// holds g only up to a factor for each row, which then goes into x and into dx.
Head::Sums Head::by_chunks(const Tensor& hidden, const Tensor& labels, const HeadObjective& objective) {
  if (objective.grad_scale && PassState::current().block_run != PassState::BlockRun::kOnly) {
    throw InputError("the head takes a loss in ", Activity::current(),
                     ", which is recomputed (activation_checkpoint.mode). ", kHandOn);
  }
  const at::NoGradGuard no_grad;
  Sums sums;
  with_weights([&] {
    const Tensor x = tp().all_gather(hidden.detach()).contiguous();
    const Tensor targets = own_tokens(labels, context().dims.cp).flatten().to(at::kLong).contiguous();
    const int64_t tokens = x.size(0);
    if (targets.numel() != tokens) throw Error("the head has ", tokens, " tokens, but labels of ", labels.sizes());
    const int64_t asked = context().layers.loss_chunk_tokens;
    const int64_t chunk = std::min(
        tokens, asked > 0 ? asked : choose_chunk(tokens, ceil_div(vocab_size(), tp().size()), !objective.function));

    const Matmul& matmul = matmul_->for_pass();
    const Operand table = matmul.weight(/*transposed=*/false);
    const Operand transposed_table = objective.grad_scale ? matmul.transpose(table) : Operand();
    const OptionalTensor bias = bias_ != nullptr ? OptionalTensor(bias_->value()) : std::nullopt;
    const Tensor workspace = matmul.aligned_output(chunk);
    const Tensor grad_x = objective.grad_scale ? x.new_empty(x.sizes()) : Tensor();
    Tensors losses;
    Tensors z_losses;
    const auto keep = [&](const HeadObjective::Losses& taken) {
      losses.push_back(taken.main);
      if (taken.z.defined()) z_losses.push_back(taken.z);
    };
    const bool may_fuse = objective.grad_scale && !objective.function && !bias && tp().size() == 1;
    for (int64_t first = 0; first < tokens; first += chunk) {
      const auto rows = [&](const Tensor& all) { return all.slice(0, first, first + chunk); };
      const Tensor logits = workspace.slice(0, 0, tokens - first);
      MatmulInput input = matmul.input(rows(x));
      Tensor row_factors;
      if (may_fuse && kernels::suits_head_matmul(input.plain.values, table.values)) {
        const auto fused = kernels::head_matmul(logits, input.plain.values, table.values, rows(targets),
                                                *objective.grad_scale, objective.cap, objective.z_loss);
        keep({fused.losses, fused.z_losses});
        row_factors = fused.row_factors;
        input = matmul.input(fused.scaled_x);
      } else {
        matmul.multiply_into(logits, std::exchange(input.plain, {}), table, {.bias = bias, .is_forward = true});
        keep(objective.take({logits, rows(targets), first_id_of(weight_), first, context().dims}));
      }
      if (!objective.grad_scale) continue;
      const Operands grad = matmul.gradient(logits);
      if (!weight_.is_frozen()) {
        const auto [buffer, accumulate] = weight_.claim_gradient();
        matmul.multiply_into(buffer, grad.transposed, input.transposed(input.saved), {.accumulate = accumulate});
      }
      matmul.multiply_into(rows(grad_x), grad.plain, transposed_table, {});
      if (row_factors.defined()) kernels::scale_rows_(rows(grad_x), row_factors);
      if (bias_ != nullptr) bias_->add_gradient(logits.sum(0, /*keepdim=*/false, at::kFloat));
    }
    sums = {{at::cat(losses).sum(), objective.grad_scale ? tp().reduce_scatter(grad_x) : Tensor()},
            z_losses.empty() ? Tensor() : at::cat(z_losses).sum()};
  });
  return sums;
}

}  // namespace rhea
