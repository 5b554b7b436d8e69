#include "rhea/kernels/routing/counting_sort.cuh"
#include "rhea/kernels/routing/launch.h"

namespace rhea::kernels {
namespace {

constexpr int kLoadsInFlight = 4;

template <class T>
__global__ void sum_rows_kernel(SumRowsArgs a) {
  const int64_t packs = ceil_div(a.width, kPack);
  const int64_t token = global_thread() / packs;
  if (token >= a.tokens) return;
  const int64_t column = (global_thread() - token * packs) * kPack;
  Floats<> sum{};
  for (int64_t first = 0; first < a.terms; first += kLoadsInFlight) {
    int64_t rows[kLoadsInFlight];
    Pack<T> terms[kLoadsInFlight];
#pragma unroll
    for (int j = 0; j < kLoadsInFlight; ++j) rows[j] = first + j < a.terms ? a.index[token * a.terms + first + j] : -1;
#pragma unroll
    for (int j = 0; j < kLoadsInFlight; ++j) {
      const bool present = rows[j] >= 0 && rows[j] < a.row_count;
      terms[j] = load(static_cast<const T*>(a.rows) + rows[j] * a.width + column, present ? a.width - column : 0);
    }
#pragma unroll
    for (const auto& term : terms) {
#pragma unroll
      for (int i = 0; i < kPack; ++i) sum[i] += term[i];
    }
  }
  store(static_cast<T*>(a.out) + token * a.width + column, sum, a.width - column);
}

struct ByExpert : SortByExpertArgs {
  __device__ int bucket_of(int choice) const {
    return ids[choice] >= 0 && ids[choice] < experts ? static_cast<int>(ids[choice]) : -1;
  }
  __device__ int2 kept(int before, int total) const {
    return {min(max(first - before, 0), total), min(max(first + count - before, 0), total)};
  }
  __device__ int rows_for(int choices) const { return static_cast<int>(round_up(max(choices, 1), alignment)); }
  __device__ void close(int expert, int /*choices*/, int end) const { ends[expert] = end; }
  __device__ void place(int choice, int /*expert*/, int row) const {
    row_of_choice[choice] = row;
    if (row >= 0) choice_of_row[row] = choice;
  }
};

/// Of a token's choices on one rank, the first stands for all.
struct ByRank : AssignSlotsArgs {
  __device__ int rank_of(int choice) const {
    return ids[choice] < 0 ? -1 : static_cast<int>(ids[choice]) / experts_per_rank;
  }
  __device__ int choices_on(int rank, int begin, int end) const {
    int found = 0;
    for (int choice = begin; choice < end; ++choice) found += static_cast<int>(rank_of(choice) == rank);
    return found;
  }

  __device__ int bucket_of(int choice) const {
    return choices_on(rank_of(choice), choice / top_k * top_k, choice) == 0 ? rank_of(choice) : -1;
  }
  __device__ int2 kept(int /*before*/, int total) const { return {0, min(total, capacity)}; }
  __device__ int rows_for(int tokens) const { return packed ? tokens : capacity; }
  __device__ void close(int rank, int tokens, int /*end*/) const { counts[rank] = tokens; }
  __device__ void place(int choice, int rank, int slot) const {
    const int token = choice / top_k;
    if (slot >= 0) {
      slot_of_token[int64_t{token} * ranks + rank] = slot;
      token_of_slot[slot] = token;
    } else if (rank >= 0) {
      atomicAdd(reinterpret_cast<unsigned long long*>(dropped), choices_on(rank, choice, (token + 1) * top_k));
    }
  }
};

}  // namespace

void launch_sort_by_expert(const SortByExpertArgs& args, const Tally& tally, Stream stream) {
  launch_counting_sort(ByExpert{args}, tally, stream);
}

void launch_assign_slots(const AssignSlotsArgs& args, const Tally& tally, Stream stream) {
  launch_counting_sort(ByRank{args}, tally, stream);
}

void launch_sum_rows(const SumRowsArgs& args, Stream stream) {
  dispatch(args.dtype, [&]<class T>() {
    launch(sum_rows_kernel<T>, flat_grid(args.tokens * ceil_div(args.width, kPack)), stream, args);
  });
}

}  // namespace rhea::kernels
