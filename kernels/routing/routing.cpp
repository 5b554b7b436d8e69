#include "rhea/kernels/routing/routing.h"

#include "rhea/kernels/common/op.h"
#include "rhea/kernels/embedding/embedding.h"
#include "rhea/kernels/routing/launch.h"

namespace rhea::kernels {
namespace {

bool takes_counting_sort(const Tensor& ids, int64_t buckets) {
  return ids.is_cuda() && buckets <= Tally::kMostBuckets && ids.is_contiguous();
}

struct TallyWithMemory : Tally {
  TallyWithMemory(const Tensor& ids, int64_t count)
      : Tally{static_cast<int>(ids.numel()), static_cast<int>(count)}, owner(ids.new_empty({size()}, at::kInt)) {
    memory = address<int32_t>(owner);
  }
  Tensor owner;
};

/// The inverse of a one-to-one map, given as its values at `places`. Entries that nothing maps to are -1.
Tensor inverse_of(const Tensor& values, const Tensor& places, int64_t size) {
  return values.new_full({size + 1}, -1).scatter_(0, values + 1, places).slice(0, 1);
}

std::tuple<Tensor, Tensor, Tensor> sort(const Tensor& ids, int64_t experts, int64_t first, int64_t count,
                                        int64_t alignment) {
  const ArgCheck check("sort_by_expert");
  check("ids", ids).dtype(at::kLong).dims(2);
  check.that(experts > 0 && experts < INT16_MAX, "there are ", experts, " experts; expected 1 to 32766");
  check.that(first >= 0 && count >= 0, "the range of choices is negative");
  check.that(alignment > 0 && (alignment & (alignment - 1)) == 0, "the alignment is ", alignment,
             "; expected a power of 2");
  const int64_t most = ids.size(0) * std::min(ids.size(1), experts);
  const bool takes_all = first == 0 && count >= most;
  const int64_t rows = round_up(std::min(count, most), alignment) + experts * alignment;
  if (ids.is_meta()) return {at::empty_like(ids), ids.new_empty({rows}), ids.new_empty({experts}, at::kInt)};
  if (takes_counting_sort(ids, experts)) {
    const ExpertRows out{at::empty_like(ids), ids.new_full({rows}, -1), ids.new_empty({experts}, at::kInt)};
    const SortByExpertArgs args{address<int64_t>(ids),
                                address<int64_t>(out.row_of_choice),
                                address<int64_t>(out.choice_of_row),
                                address<int32_t>(out.ends),
                                static_cast<int>(experts),
                                static_cast<int>(std::min(first, most)),
                                static_cast<int>(std::min(count, most)),
                                static_cast<int>(alignment)};
    RHEA_LAUNCH(ids, launch_sort_by_expert, args, TallyWithMemory(ids, experts));
    return {out.row_of_choice, out.choice_of_row, out.ends};
  }

  // Ids outside the range sort to either end. 16-bit keys need only two passes of the radix sort.
  const auto [keys, order] =
      ids.flatten().clamp(-1, experts).to(at::kShort).sort(/*stable=*/true, 0, /*descending=*/false);
  Tensor starts = at::searchsorted(keys, at::arange(experts + 1, keys.options()));
  if (!takes_all) starts = starts.clamp(starts[0] + first, starts[0] + (first + std::min(count, most)));
  const Tensor padded = (starts.diff() + (alignment - 1)).bitwise_and_(-alignment).clamp_min_(alignment);
  const Tensor ends = padded.cumsum(0);
  const Tensor shifts = ends - padded - starts.slice(0, 0, experts);
  const Tensor expert = keys.clamp(0, experts - 1);
  const Tensor place = at::arange(keys.size(0), order.options());
  const Tensor is_left_out =
      takes_all ? expert != keys : (expert != keys) | (place < starts[0]) | (place >= starts[experts]);
  const Tensor row = (place + shifts.index_select(0, expert.to(at::kInt))).masked_fill_(is_left_out, -1);
  return {at::empty_like(order).scatter_(0, order, row).view_as(ids), inverse_of(row, order, rows), ends.to(at::kInt)};
}

std::tuple<Tensor, Tensor, Tensor, Tensor> assign(const Tensor& ids, int64_t experts_per_rank, int64_t ranks,
                                                  int64_t capacity, bool packed) {
  ArgCheck("assign_slots")("ids", ids).dtype(at::kLong).dims(2);
  const int64_t tokens = ids.size(0);
  if (ids.is_meta())
    return {ids.new_empty({tokens, ranks}), ids.new_empty({ranks * capacity}), ids.new_empty({ranks}),
            ids.new_empty({})};
  if (takes_counting_sort(ids, ranks)) {
    const RankSlots out{ids.new_full({tokens, ranks}, -1), ids.new_full({ranks * capacity}, -1), ids.new_empty({ranks}),
                        ids.new_zeros({})};
    const AssignSlotsArgs args{address<int64_t>(ids),
                               address<int64_t>(out.slot_of_token),
                               address<int64_t>(out.token_of_slot),
                               address<int64_t>(out.counts),
                               address<int64_t>(out.dropped),
                               static_cast<int>(ids.size(1)),
                               static_cast<int>(experts_per_rank),
                               static_cast<int>(ranks),
                               static_cast<int>(capacity),
                               packed};
    RHEA_LAUNCH(ids, launch_assign_slots, args, TallyWithMemory(ids, ranks));
    return {out.slot_of_token, out.token_of_slot, out.counts, out.dropped};
  }

  const Tensor is_routed = ids.t() >= 0;
  const Tensor rank = ids.div(experts_per_rank, "floor").t().clamp_min(0);
  const Tensor wanted = ids.new_zeros({ranks, tokens}).scatter_add_(0, rank, is_routed.to(at::kLong)).clamp_max_(1);
  const Tensor place = wanted.cumsum(1) - 1;
  const Tensor counts = wanted.sum(1).clamp_max(capacity);
  const Tensor starts = packed ? counts.cumsum(0) - counts : at::arange(ranks, ids.options()) * capacity;
  const Tensor slot = (place + starts.unsqueeze(1)).masked_fill_((wanted == 0) | (place >= capacity), -1);
  const Tensor token = at::arange(tokens, ids.options()).repeat({ranks});
  return {slot.t().contiguous(), inverse_of(slot.flatten(), token, ranks * capacity), counts,
          ((slot.gather(0, rank) < 0) & is_routed).sum()};
}

Tensor sum(const Tensor& rows, const Tensor& index) {
  const ArgCheck check("sum_rows");
  check("rows", rows).floating().dims(2).contiguous();
  check("index", index).beside(rows).dtype(at::kLong).dims(2).contiguous();
  if (rows.is_cpu())
    return kernels::embedding(rows, index.flatten(), 0)
        .unflatten(0, index.sizes())
        .sum(1, false, at::kFloat)
        .to(rows.dtype());
  Tensor out = rows.new_empty({index.size(0), rows.size(1)});
  const SumRowsArgs args{address(out), address(rows), address<int64_t>(index), index.size(0), index.size(1),
                         rows.size(0), rows.size(1),  dtype_of(rows)};
  if (out.is_cuda()) RHEA_LAUNCH(out, launch_sum_rows, args);
  return out;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(rhea, library) {
  define<sort>(
      library,
      "sort_by_expert(Tensor ids, int experts, int first, int count, int alignment) -> (Tensor, Tensor, Tensor)");
  define<assign>(library,
                 "assign_slots(Tensor ids, int experts_per_rank, int ranks, int capacity, bool packed) "
                 "-> (Tensor, Tensor, Tensor, Tensor)");
  define<sum>(library, "sum_rows(Tensor rows, Tensor index) -> Tensor");
}

ExpertRows sort_by_expert(const Tensor& ids, int64_t experts) { return sort_by_expert(ids, experts, 0, ids.numel()); }

ExpertRows sort_by_expert(const Tensor& ids, int64_t experts, int64_t first, int64_t count, int64_t alignment) {
  const auto [row_of_choice, choice_of_row, ends] =
      call<sort>("rhea::sort_by_expert", ids, experts, first, count, alignment);
  return {row_of_choice, choice_of_row, ends};
}

RankSlots assign_slots(const Tensor& ids, int64_t experts_per_rank, int64_t ranks, int64_t capacity, bool packed) {
  const auto [slot_of_token, token_of_slot, counts, dropped] =
      call<assign>("rhea::assign_slots", ids, experts_per_rank, ranks, capacity, packed);
  return {slot_of_token, token_of_slot, counts, dropped};
}

Tensor sum_rows(const Tensor& rows, const Tensor& index) { return call<sum>("rhea::sum_rows", rows, index); }

}  // namespace rhea::kernels
