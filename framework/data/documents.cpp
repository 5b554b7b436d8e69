#include "rhea/framework/data/documents.h"

#include <ATen/ATen.h>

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

}  // namespace rhea
