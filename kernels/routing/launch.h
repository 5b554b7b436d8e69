#pragma once

#include "rhea/kernels/common/types.h"

namespace rhea::kernels {

struct SumRowsArgs {
  void* out;
  const void* rows;
  const int64_t* index;
  int64_t tokens, terms, row_count, width;
  Dtype dtype;
};

void launch_sum_rows(const SumRowsArgs& args, Stream stream);

/// The scratch memory of a counting sort.
struct Tally {
  static constexpr int kChunk = 512, kMostBuckets = 1024;

  int choices, buckets;
  int32_t* memory;  ///< Of size().

  RHEA_HOST_DEVICE int chunks() const { return static_cast<int>(ceil_div(choices, kChunk)); }
  int64_t size() const { return choices + int64_t{buckets} * (chunks() + 1); }
  RHEA_HOST_DEVICE int32_t* places() const { return memory; }
  RHEA_HOST_DEVICE int32_t* counts(int bucket) const { return memory + choices + int64_t{bucket} * (chunks() + 1); }
};

/// See sort_by_expert(). choice_of_row starts as -1.
struct SortByExpertArgs {
  const int64_t* ids;
  int64_t *row_of_choice, *choice_of_row;
  int32_t* ends;
  int experts, first, count, alignment;
};

void launch_sort_by_expert(const SortByExpertArgs& args, const Tally& tally, Stream stream);

/// See assign_slots(). Both maps start as -1, and `dropped` as 0.
struct AssignSlotsArgs {
  const int64_t* ids;
  int64_t *slot_of_token, *token_of_slot, *counts, *dropped;
  int top_k, experts_per_rank, ranks, capacity;
  bool packed;
};

void launch_assign_slots(const AssignSlotsArgs& args, const Tally& tally, Stream stream);

}  // namespace rhea::kernels
