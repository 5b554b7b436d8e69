// What training and evaluation share on the way from tokens to a pass of the model.
#pragma once

#include "rhea/framework/data/documents.h"
#include "rhea/framework/parallel/pipeline.h"

namespace rhea {

/// tokens, labels: [batch, length].
Batch make_batch(const Tensor& tokens, const Tensor& labels, const DocumentOptions& documents, const Context& context);

/// Forward passes that change nothing, drop no token, and quantize nothing. Every rank must make the same calls.
struct ForwardPasses {
  const Context& context;
  Pipeline& pipeline;
  DocumentOptions documents;
  int64_t micro_batch_size;  ///< In a pipeline.

  /// This rank's part of the summed loss.
  Tensor loss(const Tensor& tokens, const Tensor& labels) const;

  /// This rank's part of Batch::token_scores, and zeros elsewhere. Each row is one document.
  Tensor scores(const Tensor& tokens, const Tensor& labels) const;
};

}  // namespace rhea
