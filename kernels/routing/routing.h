// Where tokens go. Every size is fixed by the shapes, so nothing here is read on the host.
// ids: int64 [tokens, k], each token's experts. An index of -1 means "none".
#pragma once

#include "rhea/kernels/common/tensor.h"

namespace rhea::kernels {

constexpr int64_t kLeastRowAlignment = 8;

struct ExpertRows {
  Tensor row_of_choice;  ///< int64, shaped like ids.
  Tensor choice_of_row;  ///< int64 [rows]: an index into the flattened ids.
  Tensor ends;           ///< int32 [experts]: where each expert's rows end.
};

/// Gives each choice of an expert in [0, experts) a row, sorted by expert and then by token. Each expert's rows are
/// padded to a positive multiple of 8, as grouped products need. A token's ids must be distinct.
ExpertRows sort_by_expert(const Tensor& ids, int64_t experts);

/// The same for only `count` of those choices, from number `first` on in that order. There are then only rows for so
/// many. Each expert's are padded to a multiple of `alignment`, a power of 2.
ExpertRows sort_by_expert(const Tensor& ids, int64_t experts, int64_t first, int64_t count,
                          int64_t alignment = kLeastRowAlignment);

struct RankSlots {
  Tensor slot_of_token;  ///< int64 [tokens, ranks].
  Tensor token_of_slot;  ///< int64 [ranks * capacity].
  Tensor counts;         ///< int64 [ranks]: the tokens sent to each.
  Tensor dropped;        ///< int64 scalar: the choices that found no slot.
};

/// Gives a token one slot in the message to each rank that holds any of its experts, while the capacity lasts.
/// Messages start `capacity` apart or, if `packed`, right after one another. A negative id is no choice.
RankSlots assign_slots(const Tensor& ids, int64_t experts_per_rank, int64_t ranks, int64_t capacity, bool packed);

/// out[t] = sum over j of rows[index[t, j]], added in fp32 in the order of j. rows: contiguous [count, width].
Tensor sum_rows(const Tensor& rows, const Tensor& index);

}  // namespace rhea::kernels
