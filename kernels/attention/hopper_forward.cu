// out = softmax(q k^T) v, for tiles of 128 queries. Each block takes the next tile from a counter, since documents make
// the tiles' costs uneven. It then walks over the keys that the tile sees, 128 at a time and from the last one down.
#include "rhea/kernels/attention/tiles.cuh"
#include "rhea/kernels/float8/quantizer.cuh"

namespace rhea::kernels {
namespace {

using namespace hopper;

constexpr int kRows = kAttentionTile;

struct ForwardParams {
  CUtensorMap q, k, v, out;
  Visibility visibility;
  ScoreScales scales;
  int heads, group, tiles, jobs, value_size;
  float* log_sum_exp;
  AttentionExtras extras;
  int* next_job;
};

/// One head's tile of queries, and the keys for it: `steps` tiles, the last of which starts at `top_key`.
struct Job {
  int batch, head, query, top_key, steps;
};

/// Step n of a ring of tiles. The producer fills a slot, and the consumers empty it.
template <int Size, int Slots, uint32_t Tiles, uint32_t Barriers>
struct RingSlot {
  uint32_t n;

  __device__ Tile<kRows, Size> tile() const { return {shared_address(Tiles + n % Slots * Tile<kRows, Size>::kBytes)}; }
  __device__ Barrier full() const { return {shared_address(Barriers + n % Slots * 16)}; }
  __device__ Barrier empty() const { return {full().address + 8}; }
  __device__ void wait_until_full() const { full().wait(n / Slots % 2); }
  __device__ void wait_until_empty() const { empty().wait((n / Slots % 2) ^ 1); }

  __device__ void load(const CUtensorMap& map, int batch, int token, int head) const {
    full().expect(Tile<kRows, Size>::kBytes);
    tile().load(map, batch, token, head, full());
  }
};

/// Shared memory. A tile of results leaves through the slot of its queries.
template <int Size>
struct ForwardMemory {
  static constexpr int kStages = 256 / Size;
  static constexpr uint32_t kTile = Tile<kRows, Size>::kBytes;
  static constexpr uint32_t kBarriers = (2 + 2 * kStages) * kTile;
  static constexpr uint32_t kJobs = kBarriers + (2 + 2 * kStages) * 16;
  static constexpr uint32_t kBytes = kJobs + 2 * sizeof(Job);

  using Queries = RingSlot<Size, 2, 0, kBarriers>;
  using Keys = RingSlot<Size, kStages, 2 * kTile, kBarriers + 2 * 16>;
  using Values = RingSlot<Size, kStages, (2 + kStages) * kTile, kBarriers + (2 + kStages) * 16>;

  __device__ static Job& job(Queries slot) { return reinterpret_cast<Job*>(attention_memory + kJobs)[slot.n % 2]; }
};

/// Late queries see the most keys, so they come first. A job of no steps ends the kernel.
__device__ Job take_job(const ForwardParams& p) {
  const int index = atomicAdd(p.next_job, 1);
  if (index >= p.jobs) return {};
  const int batch = index / p.heads / p.tiles;
  const int query = (p.tiles - 1 - index / p.heads % p.tiles) * kRows;
  const int first = keys_seen_by(p.visibility, batch, query).first;
  const int end = keys_seen_by(p.visibility, batch, query + kRows - 1).end;
  return {batch, index % p.heads, query, end - kRows, (end - first + kRows - 1) / kRows};
}

template <int Size>
__device__ void produce(const ForwardParams& p) {
  using Memory = ForwardMemory<Size>;
  uint32_t step = 0;
  for (typename Memory::Queries queries{0};; ++queries.n) {
    const Job job = take_job(p);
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
        keys.load(p.k, job.batch, job.top_key - i * kRows, kv_head);
      }
      if (const typename Memory::Values values{step + i - 1}; i > 0) {
        values.wait_until_empty();
        values.load(p.v, job.batch, job.top_key - (i - 1) * kRows, kv_head);
      }
    }
    step += job.steps;
  }
}

/// The warpgroups take turns at the tensor cores, so that one's softmax runs beside the other's products.
struct Turns {
  static constexpr int kFirstBarrier = 3;  // After those of sync_warpgroup().
  int warpgroup;

  __device__ void wait() const {
    asm volatile("bar.sync %0, %1;" ::"r"(kFirstBarrier + warpgroup), "n"(2 * kWarpgroup) : "memory");
  }
  __device__ void pass() const {
    asm volatile("bar.arrive %0, %1;" ::"r"(kFirstBarrier + 1 - warpgroup), "n"(2 * kWarpgroup) : "memory");
  }
};

/// The online softmax of a thread's two rows. Four neighbouring lanes share a row.
struct Softmax {
  Run runs[2];
  float largest[2] = {-INFINITY, -INFINITY};
  float sum[2] = {};  // Of this lane's columns.
  float decay[2];     // What the last add() has scaled the earlier terms by.

  /// Replaces the dot products by exp(score - the largest score so far).
  __device__ void add(float (&x)[kRows / 2], int first_key, const ScoreScales& scales) {
    if (scales.inner > 0) {
#pragma unroll
      for (float& score : x) score = fast_tanh(score * scales.inner);
    }
    mask_outside(x, runs, first_key);
    float shift[2] = {largest[0], largest[1]};
#pragma unroll
    for (int i = 0; i < kRows / 2; ++i) shift[i / 2 % 2] = fmaxf(shift[i / 2 % 2], x[i]);
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float now = reduce_lanes(shift[row], 4, Max{});
      shift[row] = now == -INFINITY ? 0 : now * scales.outer;  // A row may have seen no key yet.
      decay[row] = fast_exp2(largest[row] * scales.outer - shift[row]);
      largest[row] = now;
      sum[row] *= decay[row];
    }
#pragma unroll
    for (int i = 0; i < kRows / 2; ++i) {
      x[i] = fast_exp2(x[i] * scales.outer - shift[i / 2 % 2]);
      sum[i / 2 % 2] += x[i];
    }
  }
};

template <int Count>
__device__ void scale_rows(float (&sums)[Count], const float (&factors)[2]) {
#pragma unroll
  for (int i = 0; i < Count; ++i) sums[i] *= factors[i / 2 % 2];
}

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
#pragma unroll
  for (int row = 0; row < 2; ++row, query += 8) {
    const bool is_query = query < p.visibility.queries;
    const auto pair = [&](int block) {
      const auto rounded = Pack<__nv_bfloat16, 2>::rounded({out[4 * block + 2 * row], out[4 * block + 2 * row + 1]});
      return quantize(is_query ? rounded[0] : 0, is_query ? rounded[1] : 0);
    };
    uint8_t* head =
        p.extras.codes + ((int64_t{job.batch} * p.visibility.queries + query) * p.heads + job.head) * p.value_size;
#pragma unroll
    for (int block = 0; block < Count / 4; block += 4) {
      const uint2 codes = trade_pairs(pair(block) | pair(block + 1) << 16, pair(block + 2) | pair(block + 3) << 16);
      const int column = 8 * (block + static_cast<int>(threadIdx.x % 4));
      if (is_query && column < p.value_size) *reinterpret_cast<uint2*>(head + column) = codes;
    }
  }
  quantize.report();
}

template <class T, int Size, bool Quantizes>
__device__ void consume(const ForwardParams& p, int warpgroup) {
  using Memory = ForwardMemory<Size>;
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
    float scores[kRows / 2];
    float out[Size / 2] = {};
    Piece weights[kRows / 16];

    Keys{step}.wait_until_full();
    turns.wait();
    start_dot_products<T>(scores, q, Keys{step}.tile());
    turns.pass();
    if (threadIdx.x % kWarpgroup == 0 && queries.n > 0) {  // The last job's results have left by now.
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
      softmax.add(scores, job.top_key - i * kRows, p.scales);
      settle(scores);
      wait_for_products<0>();
      settle(out);
      warp_arrives(Values{step}.empty());
      round_to_pieces<T>(weights, scores);
    }
    scale_rows(out, softmax.decay);
    Values{step}.wait_until_full();
    settle(out);
    start_weighted_sums<T>(out, weights, Values{step}.tile());
    wait_for_products<0>();
    settle(out);
    warp_arrives(Values{step}.empty());
    finish_rows(p, job, query, softmax, out);
    q.template store<T>(out, p.out, job.batch, first_query, job.head);
    if constexpr (Quantizes) write_codes(p, job, query, out);
  }
}

template <class T, int Size, bool Quantizes>
__global__ void __launch_bounds__(kBlockThreads, 1) attention_kernel(const __grid_constant__ ForwardParams p) {
  using Memory = ForwardMemory<Size>;
  const auto init = [](auto slot, int consumers) {
    slot.full().init(1);
    slot.empty().init(consumers);
  };
  if (threadIdx.x < 2) init(typename Memory::Queries{threadIdx.x}, 2);
  if (threadIdx.x < Memory::kStages) {
    init(typename Memory::Keys{threadIdx.x}, kConsumerWarps);
    init(typename Memory::Values{threadIdx.x}, kConsumerWarps);
  }
  specialize_warps([&] { produce<Size>(p); }, [&](int warpgroup) { consume<T, Size, Quantizes>(p, warpgroup); });
}

}  // namespace

void launch_attention(const AttentionArgs& args, const AttentionExtras& extras, int* next_tile, Stream stream) {
  const auto tiles = static_cast<int>(ceil_div(args.q.length, kRows));
  const ForwardParams params{.q = heads_map(args.q, kRows),
                             .k = heads_map(args.k, kRows),
                             .v = heads_map(args.v, kRows),
                             .out = heads_map(args.out, kBox),
                             .visibility = args.visibility,
                             .scales = ScoreScales(args),
                             .heads = args.q.heads,
                             .group = args.q.heads / args.k.heads,
                             .tiles = tiles,
                             .jobs = args.q.batch * tiles * args.q.heads,
                             .value_size = args.out.size,
                             .log_sum_exp = args.log_sum_exp,
                             .extras = extras,
                             .next_job = next_tile};
  const int blocks = std::min(params.jobs, device_attribute(cudaDevAttrMultiProcessorCount));
  dispatch_heads(args, [&]<class T, int Size>() {
    const auto kernel =
        extras.codes != nullptr ? attention_kernel<__nv_bfloat16, Size, true> : attention_kernel<T, Size, false>;
    launch_specialized(kernel, blocks, ForwardMemory<Size>::kBytes, stream, params);
  });
}

}  // namespace rhea::kernels
