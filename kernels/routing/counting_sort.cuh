// A stable counting sort of choices into buckets, in three launches and without atomics.
//
// A Job says which bucket each choice is for (-1 for none), which range of a bucket's choices is kept, and how many
// rows so many take. It is then told where each bucket ends, and each choice's row (-1 if it is not kept).
#pragma once

#include "rhea/kernels/common/cuda.cuh"
#include "rhea/kernels/routing/launch.h"

namespace rhea::kernels {

/// The sum of `value` over the earlier lanes, plus `carry`, to which the whole warp's sum is then added.
__device__ inline int scan_warp(int value, int& carry) {
  int sum = value;
  for (int step = 1; step < kWarp; step *= 2) {
    const int earlier = __shfl_up_sync(~0U, sum, step);
    if (lane_of_warp() >= step) sum += earlier;
  }
  const int before = carry + sum - value;
  carry += __shfl_sync(~0U, sum, kWarp - 1);
  return before;
}

/// One warp counts a chunk, and numbers the choices for each bucket within it.
template <class Job>
__global__ void count_kernel(Job job, Tally t) {
  constexpr int kTurns = Tally::kChunk / kWarp;
  __shared__ int counts[Tally::kMostBuckets];
  for (int bucket = lane_of_warp(); bucket < t.buckets; bucket += kWarp) counts[bucket] = 0;
  const int first = static_cast<int>(blockIdx.x) * Tally::kChunk + lane_of_warp();
  int buckets[kTurns];
#pragma unroll
  for (int i = 0; i < kTurns; ++i) buckets[i] = first + i * kWarp < t.choices ? job.bucket_of(first + i * kWarp) : -1;
  __syncwarp();
#pragma unroll
  for (int i = 0; i < kTurns; ++i) {
    const unsigned alike = __match_any_sync(~0U, buckets[i]);
    const int earlier = __popc(alike & ((1U << lane_of_warp()) - 1));
    const int before = buckets[i] >= 0 ? counts[buckets[i]] : 0;
    __syncwarp();
    if (buckets[i] >= 0) t.places()[first + i * kWarp] = before + earlier;
    if (buckets[i] >= 0 && earlier == 0) counts[buckets[i]] = before + __popc(alike);
    __syncwarp();
  }
  for (int bucket = lane_of_warp(); bucket < t.buckets; bucket += kWarp) t.counts(bucket)[blockIdx.x] = counts[bucket];
}

/// One warp turns a bucket's count in each chunk into that of all earlier chunks, and appends the total.
static __global__ void scan_kernel(Tally t) {
  int32_t* counts = t.counts(static_cast<int>(blockIdx.x));
  int total = 0;
  for (int first = 0; first < t.chunks(); first += kWarp) {
    const int chunk = first + lane_of_warp();
    const int before = scan_warp(chunk < t.chunks() ? counts[chunk] : 0, total);
    if (chunk < t.chunks()) counts[chunk] = before;
  }
  if (lane_of_warp() == 0) counts[t.chunks()] = total;
}

/// Every block's first warp lays the buckets out, which is quicker than one more launch.
template <class Job>
__global__ void place_kernel(Job job, Tally t) {
  __shared__ int2 kept[Tally::kMostBuckets];
  __shared__ int first_rows[Tally::kMostBuckets];
  for (int first = 0, choices = 0, rows = 0; threadIdx.x < kWarp && first < t.buckets; first += kWarp) {
    const int bucket = first + lane_of_warp();
    const int total = bucket < t.buckets ? t.counts(bucket)[t.chunks()] : 0;
    const int2 range = job.kept(scan_warp(total, choices), total);
    const int size = job.rows_for(range.y - range.x);
    const int first_row = scan_warp(size, rows);
    if (bucket >= t.buckets) break;
    kept[bucket] = range;
    first_rows[bucket] = first_row;
    if (blockIdx.x == 0) job.close(bucket, range.y - range.x, first_row + size);
  }
  __syncthreads();
  const auto choice = static_cast<int>(global_thread());
  if (choice >= t.choices) return;
  const int bucket = job.bucket_of(choice);
  if (bucket < 0) return job.place(choice, bucket, -1);
  const int place = t.counts(bucket)[choice / Tally::kChunk] + t.places()[choice];
  const bool is_kept = place >= kept[bucket].x && place < kept[bucket].y;
  job.place(choice, bucket, is_kept ? first_rows[bucket] + place - kept[bucket].x : -1);
}

template <class Job>
void launch_counting_sort(const Job& job, const Tally& tally, Stream stream) {
  launch(count_kernel<Job>, {dim3(tally.chunks()), kWarp}, stream, job, tally);
  launch(scan_kernel, {dim3(tally.buckets), kWarp}, stream, tally);
  launch(place_kernel<Job>, flat_grid(tally.choices + 1), stream, job, tally);  // Even no choices are laid out.
}

}  // namespace rhea::kernels
