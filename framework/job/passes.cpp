#include "rhea/framework/job/passes.h"

#include <ATen/ATen.h>

#include "rhea/framework/data/source.h"

namespace rhea {
namespace {

Tensor run_forward(const ForwardPasses& passes, const Tensor& tokens, const Tensor& labels,
                   const OptionalTensor& scores) {
  const Context& context = passes.context;
  const int64_t size = context.dims.pp.size() > 1 ? passes.micro_batch_size : tokens.size(0);
  const auto micro_batch = [&](int i) {
    const auto rows = [&](const Tensor& all) { return all.slice(0, i * size, (i + 1) * size); };
    Batch batch = make_batch(rows(tokens), rows(labels.reshape_as(tokens)),
                             scores ? DocumentOptions() : passes.documents, context);
    if (scores) batch.token_scores = rows(*scores);
    return batch;
  };
  return passes.pipeline.evaluate(micro_batch, static_cast<int>(ceil_div(tokens.size(0), size)));
}

}  // namespace

Batch make_batch(const Tensor& tokens, const Tensor& labels, const DocumentOptions& documents, const Context& context) {
  Batch batch{.tokens = tokens, .labels = labels, .cp = context.dims.cp};
  if (const Tensor numbers = documents.number(tokens, labels); numbers.defined()) {
    const Tensor before = at::cat({numbers.slice(1, 0, 1), numbers.slice(1, 0, -1)}, 1);
    batch.documents.emplace(numbers != before);
  }
  if (!documents.are_marked) return batch;
  batch.labels = labels.clamp_min(kIgnoredLabel);  // A model's loss may know only that one.
  const Tensor ends = (labels == kEndOfDocument).to(at::kInt);
  const Tensor all_ends = ends.sum(1, /*keepdim=*/true);
  batch.padding = (ends.cumsum(1, at::kInt) - ends == all_ends) & (all_ends > 0);
  return batch;
}

Tensor ForwardPasses::loss(const Tensor& tokens, const Tensor& labels) const {
  return run_forward(*this, tokens, labels, std::nullopt);
}

Tensor ForwardPasses::scores(const Tensor& tokens, const Tensor& labels) const {
  const Tensor scores = tokens.new_zeros({tokens.size(0), tokens.size(1), 2}, at::kFloat);
  run_forward(*this, tokens, labels, scores);
  return scores;
}

}  // namespace rhea
