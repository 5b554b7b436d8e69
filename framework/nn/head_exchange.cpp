#include "rhea/framework/nn/head_exchange.h"

#include <ATen/ATen.h>

namespace rhea {
namespace {

/// Views of the parts of [batch, tokens, channels], each as [heads, batch, tokens, width].
Tensors parts_by_head(const Tensor& x, int64_t heads, const Shape& widths) {
  Tensors parts;
  for (int64_t start = 0; const int64_t width : widths) {
    parts.push_back(x.narrow(2, start, heads * width).unflatten(2, {heads, width}).movedim(2, 0));
    start += heads * width;
  }
  return parts;
}

/// Calls pair(a view in the sequences, the same tokens in the message) for each half of each part.
///   sequences: [batch, length, channels]    message: [ranks, heads, batch, local length, one head's channels]
/// Rank r has chunk r of the first half of a sequence, and chunk r from the end of the second.
template <class Pair>
void pair_chunks(const Tensor& sequences, const Tensor& message, const Shape& widths, const Pair& pair) {
  const int64_t ranks = message.size(0), chunk = message.size(3) / 2;
  const Tensors parts = parts_by_head(sequences, message.size(1), widths), sent = message.split_with_sizes(widths, 4);
  for (size_t i = 0; i < widths.size(); ++i) {
    const Tensor chunks = parts[i].unflatten(2, {2 * ranks, chunk}).movedim(2, 0);
    pair(chunks.slice(0, 0, ranks), sent[i].slice(3, 0, chunk), /*is_reversed=*/false);
    pair(chunks.slice(0, ranks), sent[i].slice(3, chunk), /*is_reversed=*/true);
  }
}

}  // namespace

HeadExchange::HeadExchange(Mesh cp, int64_t heads) : cp_(std::move(cp)), heads_(heads) {
  for (int rank = 0; rank < cp_.size(); ++rank) {
    counts_.push_back(heads / cp_.size() + (rank < heads % cp_.size() ? 1 : 0));
    if (rank < cp_.rank()) first_ += counts_.back();
  }
}

Tensor HeadExchange::gather(const Tensor& x, const Shape& widths) const {
  if (is_alone()) return x;
  const Tensor message =
      cp_.all_to_all(at::cat(parts_by_head(x, heads_, widths), 3), Shape(cp_.size(), own_heads()), counts_)
          .unflatten(0, {cp_.size(), own_heads()});
  Tensor sequences = x.new_empty({x.size(0), x.size(1) * cp_.size(), own_heads() * message.size(4)});
  pair_chunks(sequences, message, widths, [](const Tensor& to, const Tensor& from, bool is_reversed) {
    to.copy_(is_reversed ? from.flip(0) : from);
  });
  return sequences;
}

Tensor HeadExchange::scatter(const Tensor& x, const Shape& widths) const {
  if (is_alone()) return x;
  const int64_t length = x.size(1) / cp_.size(), width = c10::sum_integers(widths);
  const Tensor message = x.new_empty({cp_.size(), own_heads(), x.size(0), length, width});
  pair_chunks(x, message, widths, [](const Tensor& from, const Tensor& to, bool is_reversed) {
    to.copy_(is_reversed ? from.flip(0) : from);
  });
  const Tensors received =
      cp_.all_to_all(message.flatten(0, 1), counts_, Shape(cp_.size(), own_heads())).split_with_sizes(widths, 3);
  Tensor tokens = x.new_empty({x.size(0), length, heads_ * width});
  for (size_t i = 0; const Tensor& part : parts_by_head(tokens, heads_, widths)) part.copy_(received[i++]);
  return tokens;
}

Tensors HeadExchange::views_of_own_rows(const Tensor& weight, const Shape& widths) const {
  Tensors views;
  for (int64_t start = 0; const int64_t width : widths) {
    views.push_back(weight.narrow(0, start + first_ * width, own_heads() * width));
    start += heads_ * width;
  }
  return views;
}

Tensor HeadExchange::own_rows(const Tensor& weight, const Shape& widths) const {
  return is_alone() ? weight : at::cat(views_of_own_rows(weight, widths));
}

Tensor HeadExchange::among_all_rows(const Tensor& rows, const Shape& widths) const {
  if (is_alone()) return rows;
  Tensor all = rows.new_zeros({heads_ * c10::sum_integers(widths), rows.size(1)});
  for (int64_t start = 0; const Tensor& view : views_of_own_rows(all, widths)) {
    view.copy_(rows.narrow(0, start, view.size(0)));
    start += view.size(0);
  }
  return all;
}

}  // namespace rhea
