#include "rhea/framework/data/documents.h"

#include <ATen/ATen.h>

#include "rhea/framework/data/source.h"

namespace rhea {

void DocumentOptions::describe(Schema& s) {
  s.field("document_separator", separator, "The token id at which attention stops; null lets it cross documents")
      .at_least(0);
  s.choice("document_separator_position", separator_opens, {{"end", false}, {"start", true}},
           "Whether the separator closes its document or opens it");
}

Tensor DocumentOptions::number(const Tensor& tokens) const {
  if (!separator) return {};
  const Tensor marks = (tokens == *separator).to(at::kInt);
  const Tensor so_far = marks.cumsum(1, at::kInt);
  return separator_opens ? so_far : so_far - marks;
}

Tensor DocumentOptions::number(const Tensor& tokens, const Tensor& labels) const {
  if (!are_marked) return number(tokens);
  const Tensor marks = (labels == kEndOfDocument).to(at::kInt);
  const Tensor by_marks = marks.cumsum(1, at::kInt) - marks;
  return separator ? at::where(marks.any(1, /*keepdim=*/true), by_marks, number(tokens)) : by_marks;
}

}  // namespace rhea
