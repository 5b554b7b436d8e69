// out = softmax(q k^T) v, for tiles of 128 queries. Each block takes the next tile from a counter, since documents make
// the tiles' costs uneven. It then walks over the keys that the tile sees, from the last one down.
#include "rhea/kernels/attention/tiles.cuh"
#include "rhea/kernels/float8/quantizer.cuh"

namespace rhea::kernels {
namespace {

using namespace hopper;

constexpr int kRows = kAttentionTile;

struct ForwardParams {
  CUtensorMap q, k, v, out;
  HeadsView out_view;
  Visibility visibility;
  ScoreScales scales;
  JobOrder order;
  int heads, group, jobs;
  float* log_sum_exp;
  AttentionExtras extras;
  int* next_job;
};

/// One head's tile of queries, and the keys for it: `steps` tiles, the last of which starts at `top_key`.
struct Job {
  int batch, head, query, top_key, steps;
};

/// Shared memory. Up to 128 channels, queries have two slots, and a tile of results leaves through that of its queries.
/// Wider ones have room for one, which must be refilled early, so their results leave straight from the registers.
template <int Size, int ValueSize>
struct ForwardMemory {
  static constexpr int kKeys = Size > 192 ? 64 : 128;  // In a step.
  static constexpr int kQuerySlots = Size > 128 ? 1 : 2;
  static constexpr int kStages = Size == 64 ? 4 : 2;
  static constexpr uint32_t kKeysStart = kQuerySlots * Tile<kRows, Size>::kBytes;
  static constexpr uint32_t kValuesStart = kKeysStart + kStages * Tile<kKeys, Size>::kBytes;
  static constexpr uint32_t kBarriers = kValuesStart + kStages * Tile<kKeys, ValueSize>::kBytes;
  static constexpr uint32_t kJobs = kBarriers + (2 + 2 * kStages) * 16;
  static constexpr uint32_t kBytes = kJobs + 2 * sizeof(Job);
  static_assert(kBytes <= kMostSharedBytes);

  using Queries = RingSlot<Tile<kRows, Size>, kQuerySlots, 0, kBarriers>;
  using Keys = RingSlot<Tile<kKeys, Size>, kStages, kKeysStart, kBarriers + 2 * 16>;
  using Values = RingSlot<Tile<kKeys, ValueSize>, kStages, kValuesStart, kBarriers + (2 + kStages) * 16>;

  __device__ static Job& job(Queries slot) { return reinterpret_cast<Job*>(tile_memory + kJobs)[slot.n % 2]; }
};

/// Late queries see the most keys, so they come first. A job of no steps ends the kernel.
__device__ Job take_job(const ForwardParams& p, int keys_in_step) {
  const int index = atomicAdd(p.next_job, 1);
  if (index >= p.jobs) return {};
  const int batch = p.order.batch(index);
  const int query = (p.order.tiles - 1 - p.order.rank(index)) * kRows;
  const int first = keys_seen_by(p.visibility, batch, query).first;
  const int end = keys_seen_by(p.visibility, batch, query + kRows - 1).end;
  return {batch, p.order.head(index), query, end - keys_in_step, (end - first + keys_in_step - 1) / keys_in_step};
}

template <class Memory>
__device__ void produce(const ForwardParams& p) {
  uint32_t step = 0;
  for (typename Memory::Queries queries{0};; ++queries.n) {
    const Job job = take_job(p, Memory::kKeys);
    queries.wait_until_empty();
    Memory::job(queries) = job;
    if (job.steps == 0) return queries.full().arrive();
    queries.load(p.q, job.batch, job.query, job.head);
    const int kv_head = job.head / p.group;
    // The consumers need a tile's values one step after its keys.
#pragma unroll 1
    for (int i = 0; i <= job.steps; ++i) {
      if (const typename Memory::Keys keys{step + i}; i < job.steps) {
        keys.wait_until_empty();
        keys.load(p.k, job.batch, job.top_key - i * Memory::kKeys, kv_head);
      }
      if (const typename Memory::Values values{step + i - 1}; i > 0) {
        values.wait_until_empty();
        values.load(p.v, job.batch, job.top_key - (i - 1) * Memory::kKeys, kv_head);
      }
    }
    step += job.steps;
  }
}

/// The online softmax of a thread's two rows. Four neighbouring lanes share a row.
struct Softmax {
  Run runs[2];
  float largest[2] = {-INFINITY, -INFINITY};
  float sum[2] = {};  // Of this lane's columns.
  float decay[2];     // What the last add() has scaled the earlier terms by.

  /// Replaces the dot products by exp(score - the largest score so far).
  template <int Count>
  __device__ void add(float (&x)[Count], int first_key, const ScoreScales& scales) {
    if (scales.inner > 0) {
#pragma unroll
      for (float& score : x) score = fast_tanh(score * scales.inner);
    }
    mask_outside(x, runs, first_key);
    float shift[2] = {largest[0], largest[1]};
#pragma unroll
    for (int i = 0; i < Count; ++i) shift[i / 2 % 2] = fmaxf(shift[i / 2 % 2], x[i]);
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float now = reduce_lanes(shift[row], 4, Max{});
      shift[row] = now == -INFINITY ? 0 : now * scales.outer;  // A row may have seen no key yet.
      decay[row] = fast_exp2(largest[row] * scales.outer - shift[row]);
      largest[row] = now;
      sum[row] *= decay[row];
    }
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      x[i] = fast_exp2(x[i] * scales.outer - shift[i / 2 % 2]);
      sum[i / 2 % 2] += x[i];
    }
  }
};

/// Writes the rows' statistics, and divides their outputs by their sums.
template <int Count>
__device__ void finish_rows(const ForwardParams& p, const Job& job, int query, const Softmax& softmax,
                            float (&out)[Count]) {
  float inverse[2];
#pragma unroll
  for (int row = 0; row < 2; ++row, query += 8) {
    const float sum = reduce_lanes(softmax.sum[row], 4);
    inverse[row] = __fdividef(1, sum);
    if (threadIdx.x % 4 != 0 || query >= p.visibility.queries) continue;
    const int64_t index = (int64_t{job.batch} * p.heads + job.head) * p.visibility.queries + query;
    const float largest = softmax.largest[row] * p.scales.outer * (1 / kLog2E);
    p.log_sum_exp[index] = largest + __logf(sum);
    if (p.extras.max_score != nullptr) p.extras.max_score[index] = largest;
  }
  scale_rows(out, inverse);
}

/// Each of four neighbouring lanes has one pair of codes of each of four blocks, two to a word. Lane l gets all of
/// block l.
__device__ uint2 trade_pairs(uint32_t first_blocks, uint32_t last_blocks) {
  const bool is_high = threadIdx.x % 4 >= 2;
  const bool is_odd = threadIdx.x % 2 == 1;
  const uint32_t got = __shfl_xor_sync(~0U, is_high ? first_blocks : last_blocks, 2);
  const uint32_t near = is_high ? got : first_blocks;  // From lane l % 2, and from the lane two further on.
  const uint32_t far = is_high ? last_blocks : got;
  const uint32_t kept = __byte_perm(near, far, is_odd ? 0x7632 : 0x5410);
  const uint32_t other = __shfl_xor_sync(~0U, __byte_perm(near, far, is_odd ? 0x5410 : 0x7632), 1);
  return {__byte_perm(kept, other, is_odd ? 0x1054 : 0x5410), __byte_perm(kept, other, is_odd ? 0x3276 : 0x7632)};
}

/// It quantizes the outputs as rounded to bf16, so the backward pass gets the same codes from what it has kept.
template <int Count>
__device__ void write_codes(const ForwardParams& p, const Job& job, int query, const float (&out)[Count]) {
  Quantizer<> quantize(p.extras.range);
  HeadsView all_codes = p.out_view;
  all_codes.data = p.extras.codes;
#pragma unroll
  for (int row = 0; row < 2; ++row, query += 8) {
    const bool is_query = query < p.visibility.queries;
    const auto pair = [&](int block) {
      const auto rounded = Pack<__nv_bfloat16, 2>::rounded({out[4 * block + 2 * row], out[4 * block + 2 * row + 1]});
      return quantize(is_query ? rounded[0] : 0, is_query ? rounded[1] : 0);
    };
    auto* head = all_codes.at<uint8_t>(job.batch, query, job.head);
#pragma unroll
    for (int block = 0; block < Count / 4; block += 4) {
      const uint2 codes = trade_pairs(pair(block) | pair(block + 1) << 16, pair(block + 2) | pair(block + 3) << 16);
      const int column = 8 * (block + static_cast<int>(threadIdx.x % 4));
      if (is_query && column < all_codes.size) *reinterpret_cast<uint2*>(head + column) = codes;
    }
  }
  quantize.report();
}

/// Four neighbouring lanes each have a pair of values of each of four blocks. Lane l gets all of block l.
__device__ void trade_words(uint32_t (&words)[4]) {
#pragma unroll
  for (int bit = 1; bit <= 2; bit *= 2) {
    const bool is_set = (threadIdx.x & bit) != 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if ((i & bit) != 0) continue;
      const uint32_t got = __shfl_xor_sync(~0U, is_set ? words[i] : words[i + bit], bit);
      words[i] = is_set ? got : words[i];
      words[i + bit] = is_set ? words[i + bit] : got;
    }
  }
}

template <class T, int Count>
__device__ void write_rows(const ForwardParams& p, const Job& job, int query, const float (&out)[Count]) {
#pragma unroll
  for (int row = 0; row < 2; ++row, query += 8) {
    T* head = p.out_view.at<T>(job.batch, query, job.head);
#pragma unroll
    for (int block = 0; block < Count / 4; block += 4) {
      Floats<> pairs;
#pragma unroll
      for (int i = 0; i < kPack; ++i) pairs[i] = out[4 * (block + i / 2) + 2 * row + i % 2];
      auto pack = Pack<T>::rounded(pairs);
      trade_words(pack.words);
      const int column = 8 * (block + static_cast<int>(threadIdx.x % 4));
      if (query < p.visibility.queries && column < p.out_view.size) store(head + column, pack, Plenty{});
    }
  }
}

template <class T, int Size, int ValueSize, bool Quantizes>
__device__ void consume(const ForwardParams& p, int warpgroup) {
  using Memory = ForwardMemory<Size, ValueSize>;
  constexpr int kKeys = Memory::kKeys;
  constexpr bool kIsWide = Memory::kQuerySlots == 1;
  using Keys = typename Memory::Keys;
  using Values = typename Memory::Values;
  const Turns turns{warpgroup};
  if (warpgroup == 1) turns.pass();
  uint32_t step = 0;
  for (typename Memory::Queries queries{0};; ++queries.n, ++step) {
    queries.wait_until_full();
    const Job job = Memory::job(queries);
    if (job.steps == 0) return;
    const auto q = queries.tile().from_row(kBox * warpgroup);
    const int first_query = job.query + kBox * warpgroup;
    const int query = first_query + upper_row();
    Softmax softmax{{keys_seen_by(p.visibility, job.batch, query), keys_seen_by(p.visibility, job.batch, query + 8)}};
    float scores[kKeys / 2];
    float out[ValueSize / 2] = {};
    Piece weights[kKeys / 16];

    Keys{step}.wait_until_full();
    turns.wait();
    start_dot_products<T>(scores, q, Keys{step}.tile());
    turns.pass();
    if (!kIsWide && threadIdx.x % kWarpgroup == 0 && queries.n > 0) {  // The last job's results have left by now.
      wait_for_stores<0>();
      typename Memory::Queries{queries.n - 1}.empty().arrive();
    }
    __syncwarp();
    wait_for_products<0>();
    settle(scores);
    warp_arrives(Keys{step}.empty());
    softmax.add(scores, job.top_key, p.scales);
    round_to_pieces<T>(weights, scores);

    // Each step takes the softmax of one tile while the tile before it is multiplied by its values.
#pragma unroll 1
    for (int i = 1; i < job.steps; ++i, ++step) {
      Keys{step + 1}.wait_until_full();
      turns.wait();
      start_dot_products<T>(scores, q, Keys{step + 1}.tile());
      scale_rows(out, softmax.decay);
      Values{step}.wait_until_full();
      settle(out);
      start_weighted_sums<T>(out, weights, Values{step}.tile());
      turns.pass();
      wait_for_products<1>();
      settle(scores);
      warp_arrives(Keys{step + 1}.empty());
      softmax.add(scores, job.top_key - i * kKeys, p.scales);
      settle(scores);
      wait_for_products<0>();
      settle(out);
      warp_arrives(Values{step}.empty());
      round_to_pieces<T>(weights, scores);
    }
    if constexpr (kIsWide) warp_arrives(queries.empty());
    scale_rows(out, softmax.decay);
    Values{step}.wait_until_full();
    settle(out);
    start_weighted_sums<T>(out, weights, Values{step}.tile());
    wait_for_products<0>();
    settle(out);
    warp_arrives(Values{step}.empty());
    finish_rows(p, job, query, softmax, out);
    if constexpr (kIsWide) write_rows<T>(p, job, query, out);
    if constexpr (!kIsWide) store_heads<T>(out, q, p.out, job.batch, first_query, job.head);
    if constexpr (Quantizes) write_codes(p, job, query, out);
  }
}

template <class T, int Size, int ValueSize, bool Quantizes>
__global__ void __launch_bounds__(kBlockThreads, 1) attention_kernel(const __grid_constant__ ForwardParams p) {
  using Memory = ForwardMemory<Size, ValueSize>;
  if (threadIdx.x < Memory::kQuerySlots)
    typename Memory::Queries{threadIdx.x}.init(Memory::kQuerySlots == 1 ? kConsumerWarps : 2);
  if (threadIdx.x < Memory::kStages) {
    typename Memory::Keys{threadIdx.x}.init(kConsumerWarps);
    typename Memory::Values{threadIdx.x}.init(kConsumerWarps);
  }
  specialize_warps([&] { produce<Memory>(p); },
                   [&](int warpgroup) { consume<T, Size, ValueSize, Quantizes>(p, warpgroup); });
}

}  // namespace

void launch_attention(const AttentionArgs& args, const AttentionExtras& extras, int* next_tile, Stream stream) {
  dispatch_heads(args, [&]<class T, int Size, int ValueSize>() {
    using Memory = ForwardMemory<Size, ValueSize>;
    const auto tiles = static_cast<int>(ceil_div(args.q.length, kRows));
    const ForwardParams params{.q = heads_map(args.q, kRows),
                               .k = heads_map(args.k, Memory::kKeys),
                               .v = heads_map(args.v, Memory::kKeys),
                               .out = heads_map(args.out, kBox),
                               .out_view = args.out,
                               .visibility = args.visibility,
                               .scales = ScoreScales(args),
                               .order = {tiles, args.q.heads},
                               .heads = args.q.heads,
                               .group = args.q.heads / args.k.heads,

                               .jobs = args.q.batch * tiles * args.q.heads,
                               .log_sum_exp = args.log_sum_exp,
                               .extras = extras,
                               .next_job = next_tile};
    const int blocks = std::min(params.jobs, device_attribute(cudaDevAttrMultiProcessorCount));
    const auto kernel = extras.codes != nullptr ? attention_kernel<__nv_bfloat16, Size, ValueSize, true>
                                                : attention_kernel<T, Size, ValueSize, false>;
    launch_specialized(kernel, blocks, Memory::kBytes, stream, params);
  });
}

}  // namespace rhea::kernels
