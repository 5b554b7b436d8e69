// With p = softmax(scores), delta = sum over channels of (grad_out * out) - grad_log_sum_exp, and
// grad_scores = p * (grad_out v^T - delta):
//   grad_v = p^T grad_out      grad_k = scale * grad_scores^T q      grad_q = scale * grad_scores k
//
// A block owns 128 keys, keeps their two gradients in registers, and walks over the tiles of queries that see them. It
// computes p and grad_scores transposed, with a row for each key. Its terms of grad_q are added to fp32 sums in global
// memory, in no fixed order. One small kernel before it prepares the rows' terms, and one after it rounds those sums.
#include "rhea/kernels/attention/backward.cuh"

namespace rhea::kernels {
namespace {

using namespace hopper;

/// A tile of queries has this many values, so 64 or 128 rows. Its sums of grad_q are stored as the warps hold them:
/// [8 warps, 8 blocks of columns, 32 lanes, 4].
constexpr int kTileValues = 8192;
constexpr int kWarpValues = kTileValues / kConsumerWarps;
constexpr int kSmallThreads = 256;

/// Shared memory. Step n uses slot n % 2 for its inputs, and slot n % 3 for its grad_scores.
template <int Size>
struct BackwardMemory {
  static constexpr int kRows = kTileValues / Size;
  using KeyTile = Tile<kKeys, Size>;
  using QueryTile = Tile<kRows, Size>;
  using ScoreTile = Tile<kKeys, kRows>;

  static constexpr uint32_t kTermBytes = 2 * kRows * sizeof(float);
  static constexpr uint32_t kQueries = 2 * KeyTile::kBytes;
  static constexpr uint32_t kScores = kQueries + 4 * QueryTile::kBytes;
  static constexpr uint32_t kOutbox = kScores + 3 * ScoreTile::kBytes;
  static constexpr uint32_t kTerms = kOutbox + kTileValues * sizeof(float);
  static constexpr uint32_t kBarriers = kTerms + 2 * kTermBytes;
  static constexpr uint32_t kBytes = kBarriers + 8 * 8;

  __device__ static KeyTile k() { return {shared_address(0)}; }
  __device__ static KeyTile v() { return {shared_address(KeyTile::kBytes)}; }
  __device__ static QueryTile q(uint32_t n) { return {shared_address(kQueries + n % 2 * 2 * QueryTile::kBytes)}; }
  __device__ static QueryTile grad_out(uint32_t n) { return {q(n).address + QueryTile::kBytes}; }
  __device__ static ScoreTile grad_scores(uint32_t n) { return {shared_address(kScores + n % 3 * ScoreTile::kBytes)}; }
  __device__ static uint32_t terms(uint32_t n) { return kTerms + n % 2 * kTermBytes; }

  __device__ static Barrier barrier(uint32_t i) { return {shared_address(kBarriers + 8 * i)}; }
  __device__ static Barrier keys_full() { return barrier(0); }
  __device__ static Barrier inputs_full(uint32_t n) { return barrier(1 + n % 2); }
  __device__ static Barrier inputs_empty(uint32_t n) { return barrier(3 + n % 2); }
  __device__ static Barrier scores_full(uint32_t n) { return barrier(5 + n % 3); }
};

template <int Size>
__device__ void produce(const BackwardParams& p) {
  using Memory = BackwardMemory<Size>;
  const Walk<Memory::kRows> walk(p);
  if (walk.steps() == 0) return;
  const int kv_head = walk.part / (p.parts / p.kv_heads);
  Memory::keys_full().expect(2 * Memory::KeyTile::kBytes);
  load_heads(Memory::k(), p.k, walk.batch, walk.key, kv_head, Memory::keys_full());
  load_heads(Memory::v(), p.v, walk.batch, walk.key, kv_head, Memory::keys_full());
  auto step = walk.first();
#pragma unroll 1
  for (int n = 0; n < walk.steps(); ++n, step = walk.after(step)) {
    const Barrier full = Memory::inputs_full(n);
    Memory::inputs_empty(n).wait((n / 2 % 2) ^ 1);
    full.expect(2 * Memory::QueryTile::kBytes + Memory::kTermBytes);
    load_heads(Memory::q(n), p.q, walk.batch, step.tile * Memory::kRows, step.head, full);
    load_heads(Memory::grad_out(n), p.grad_out, walk.batch, step.tile * Memory::kRows, step.head, full);
    copy_bytes(shared_address(Memory::terms(n)), p.row_terms + int64_t{walk.index(p, step)} * 2 * Memory::kRows,
               Memory::kTermBytes, full);
  }
}

/// Starts a warpgroup's 64 x 64 part of step n's grad_scores k. Both warpgroups must have written their keys' rows.
template <class T, int Size>
__device__ void start_grad_q(float (&sums)[32], uint32_t n, int warpgroup) {
  using Memory = BackwardMemory<Size>;
  const auto grad_scores = Memory::grad_scores(n).from_column(Size == kBox ? kBox * warpgroup : 0);
  const auto k = Memory::k().from_column(Size == kBox ? 0 : kBox * warpgroup);
  HopperOps::start_matmul<T>(sums, grad_scores.t(), k, /*accumulate=*/false);
}

/// Each warp adds its sums to the tile's in global memory.
template <int Size>
__device__ void send_grad_q(float (&sums)[32], const BackwardParams& p, int tile_index) {
  const unsigned warp = (threadIdx.x - kWarpgroup) / kWarp;
  const unsigned lane = threadIdx.x % kWarp;
  const uint32_t outbox = BackwardMemory<Size>::kOutbox + warp * kWarpValues * sizeof(float);
  settle(sums);
  wait_for_stores<0>();
  __syncwarp();
#pragma unroll
  for (int i = 0; i < 32; i += 4)
    reinterpret_cast<float4*>(tile_memory + outbox)[i / 4 * kWarp + lane] = {sums[i], sums[i + 1], sums[i + 2],
                                                                             sums[i + 3]};
  publish_writes();
  __syncwarp();
  if (lane == 0) {
    add_floats(p.grad_q_sums + int64_t{tile_index} * kTileValues + warp * kWarpValues, shared_address(outbox),
               kWarpValues * sizeof(float));
  }
  __syncwarp();
}

/// Turns the two products that are in flight, k q^T and v grad_out^T, into p and grad_scores.
template <bool Capped, int Count>
__device__ void differentiate_softmax(float (&x)[Count], float (&grad)[Count], const Run (&runs)[2], int first_query,
                                      uint32_t terms, const ScoreScales& scales) {
  const uint32_t deltas = terms + 2 * Count * sizeof(float);
  constexpr bool kInOrder = Count > 32 && !Capped;
  wait_for_products<Capped ? 0 : 1>();
  settle(x);
  if constexpr (Capped) {
    settle(grad);
    with_terms<Count, kInOrder>(deltas, [&](int i, float delta) {
      x[i] = fast_tanh(x[i] * scales.inner);
      grad[i] = (grad[i] - delta) * (1 - x[i] * x[i]);
    });
  }
  mask_outside(x, runs, first_query);
  with_terms<Count, kInOrder>(terms, [&](int i, float term) { x[i] = fast_exp2(x[i] * scales.outer - term); });
  wait_for_products<0>();
  settle(grad);
  with_terms<Count, kInOrder>(deltas,
                              [&](int i, float delta) { grad[i] = x[i] * (Capped ? grad[i] : grad[i] - delta); });
}

/// The gradients leave through the tiles of k and v, once the other warpgroup has read k for the last time.
template <class T, int Size, int Rows>
__device__ void send_key_gradients(float (&grad_k)[Size / 2], float (&grad_v)[Size / 2], const BackwardParams& p,
                                   const Walk<Rows>& walk, int warpgroup) {
  using Memory = BackwardMemory<Size>;
  const int row = kBox * warpgroup;
  settle(grad_k);
  settle(grad_v);
#pragma unroll
  for (int i = 0; i < Size / 2; ++i) grad_k[i] *= p.scale;
  sync_both_warpgroups();
  store_heads<T>(grad_v, Memory::v().from_row(row), p.grad_v, walk.batch, walk.key + row, walk.part);
  store_heads<T>(grad_k, Memory::k().from_row(row), p.grad_k, walk.batch, walk.key + row, walk.part);
}

template <class T, int Size, bool Capped>
__device__ void consume(const BackwardParams& p, int warpgroup) {
  using Memory = BackwardMemory<Size>;
  constexpr int kRows = Memory::kRows;
  const Walk<kRows> walk(p);
  const int first_key = walk.key + kBox * warpgroup;
  const Run runs[] = {run_of_key(p.visibility, walk.batch, first_key + upper_row()),
                      run_of_key(p.visibility, walk.batch, first_key + upper_row() + 8)};
  const auto k = Memory::k().from_row(kBox * warpgroup);
  const auto v = Memory::v().from_row(kBox * warpgroup);
  float grad_k[Size / 2] = {};
  float grad_v[Size / 2] = {};
  auto step = walk.first();
  int earlier_index = 0;
  const auto wait_for_scores = [](uint32_t n) { Memory::scores_full(n).wait(n / 3 % 2); };

  // grad_q needs both warpgroups' grad_scores. It lags one step behind, so that neither waits for the other.
  const auto take_step = [&]<bool IsFirst>(uint32_t n) {
    float scores[kRows / 2];
    float grad_scores[kRows / 2];
    Memory::inputs_full(n).wait(n / 2 % 2);
    start_dot_products<T>(scores, k, Memory::q(n));
    start_dot_products<T>(grad_scores, v, Memory::grad_out(n));
    differentiate_softmax<Capped>(scores, grad_scores, runs, step.tile * kRows, Memory::terms(n), p.scales);
    Piece probabilities[kRows / 16];
    Piece grads[kRows / 16];
    round_to_pieces<T>(probabilities, scores);
    round_to_pieces<T>(grads, grad_scores);

    // The slot is free once the other warpgroup has written step n - 1, since it has then finished the grad_q of step
    // n - 3. Writing it behind the products is a little faster, but with 64 channels leaves too few registers for them.
    const auto slot = Memory::grad_scores(n).from_row(kBox * warpgroup);
    if constexpr (!IsFirst) wait_for_scores(n - 1);
    if constexpr (Size == kBox) HopperOps::write(slot, grads);
    float grad_q[32];
    if constexpr (!IsFirst) start_grad_q<T, Size>(grad_q, n - 1, warpgroup);
    start_weighted_sums<T>(grad_v, probabilities, Memory::grad_out(n));
    if constexpr (Size != kBox) HopperOps::write(slot, grads);
    publish_writes();
    __syncwarp();
    warp_arrives(Memory::scores_full(n));
    start_weighted_sums<T>(grad_k, grads, Memory::q(n));
    if constexpr (!IsFirst) {
      wait_for_products<2>();
      send_grad_q<Size>(grad_q, p, earlier_index);
    }
    earlier_index = walk.index(p, step);
    step = walk.after(step);
    wait_for_products<0>();
    warp_arrives(Memory::inputs_empty(n));
  };
  if (walk.steps() > 0) {
    Memory::keys_full().wait(0);
    take_step.template operator()<true>(0);
#pragma unroll 1
    for (int n = 1; n < walk.steps(); ++n) take_step.template operator()<false>(n);
    float grad_q[32];
    wait_for_scores(walk.steps() - 1);
    start_grad_q<T, Size>(grad_q, walk.steps() - 1, warpgroup);
    wait_for_products<0>();
    send_grad_q<Size>(grad_q, p, earlier_index);
  }
  send_key_gradients<T, Size>(grad_k, grad_v, p, walk, warpgroup);
}

template <class T, int Size, bool Capped>
__global__ void __launch_bounds__(kBlockThreads, 1)
    attention_backward_kernel(const __grid_constant__ BackwardParams p) {
  using Memory = BackwardMemory<Size>;
  if (threadIdx.x == 0) Memory::keys_full().init(1);
  if (threadIdx.x < 2) {
    Memory::inputs_full(threadIdx.x).init(1);
    Memory::inputs_empty(threadIdx.x).init(kConsumerWarps);
  }
  if (threadIdx.x < 3) Memory::scores_full(threadIdx.x).init(kConsumerWarps);
  specialize_warps([&] { produce<Size>(p); }, [&](int warpgroup) { consume<T, Size, Capped>(p, warpgroup); });
}

/// Puts a tile of keys at its place in its row's order. The longest walks start first, and the short ones fill the
/// gaps.
__device__ void rank_key_tile(const AttentionBackwardArgs& a, int key_tiles, int index) {
  const int batch = index / key_tiles;
  const int own = index % key_tiles;
  const auto length = [&](int tile) {
    const Run run = queries_of_tile(a.forward.visibility, batch, tile);
    return run.end - run.first;
  };
  float earlier = 0;
  for (int tile = static_cast<int>(threadIdx.x); tile < key_tiles; tile += kSmallThreads)
    earlier += length(tile) > length(own) || (length(tile) == length(own) && tile < own) ? 1 : 0;
  earlier = reduce_row(earlier);
  if (threadIdx.x == 0) a.order[batch * key_tiles + static_cast<int>(earlier)] = own;
}

/// The tile of queries of a block of the two small kernels. Neighbouring blocks take neighbouring heads.
struct QueryTile {
  int batch, head, tile;
  int64_t index;

  __device__ QueryTile(int block, int heads, int tiles)
      : batch(block / heads / tiles),
        head(block % heads),
        tile(block / heads % tiles),
        index((int64_t{batch} * heads + head) * tiles + tile) {}
};

/// The first blocks order the tiles of keys. Each other one clears a tile's sums, and writes its row_terms: each row's
/// log-sum-exp to base 2, and then each row's delta.
template <class T, int Size, int ValueSize, bool HasSums>
__global__ void __launch_bounds__(kSmallThreads)
    prepare_kernel(const __grid_constant__ AttentionBackwardArgs a, int query_tiles, int key_tiles) {
  constexpr int kRows = kTileValues / Size;
  constexpr int kLanes = ValueSize / kPack;
  const HeadsView& out = a.forward.out;
  const int block = static_cast<int>(blockIdx.x) - out.batch * key_tiles;
  if (block < 0) return rank_key_tile(a, key_tiles, static_cast<int>(blockIdx.x));
  const QueryTile at(block, out.heads, query_tiles);
  const auto column = static_cast<int>(threadIdx.x % kLanes * kPack);
  float deltas[kRows * kLanes / kSmallThreads] = {};
  const auto row_of = [](int i) { return static_cast<int>((i * kSmallThreads + threadIdx.x) / kLanes); };
#pragma unroll
  for (int i = 0; i < kRows * kLanes / kSmallThreads; ++i) {
    const int query = at.tile * kRows + row_of(i);
    if (query >= out.length || column >= out.size) continue;
    const auto x = *reinterpret_cast<const Pack<T>*>(out.at<T>(at.batch, query, at.head) + column);
    const auto grad = *reinterpret_cast<const Pack<T>*>(a.grad_out.at<T>(at.batch, query, at.head) + column);
#pragma unroll
    for (int j = 0; j < kPack; ++j) deltas[i] += x[j] * grad[j];
  }
#pragma unroll
  for (int i = 0; i < kRows * kLanes / kSmallThreads; ++i) {
    const float delta = reduce_lanes(deltas[i], kLanes);
    if (column != 0) continue;
    const int query = at.tile * kRows + row_of(i);
    const int64_t row = (int64_t{at.batch} * out.heads + at.head) * out.length + query;
    const bool exists = query < out.length;
    float* terms = a.row_terms + at.index * 2 * kRows + row_of(i);
    terms[0] = exists ? a.forward.log_sum_exp[row] * kLog2E : 0;
    terms[kRows] = exists && a.grad_log_sum_exp != nullptr ? delta - a.grad_log_sum_exp[row] : delta;
  }
#pragma unroll
  for (int i = 0; HasSums && i < kTileValues / 4; i += kSmallThreads)
    reinterpret_cast<float4*>(a.grad_q_sums + at.index * kTileValues)[i + threadIdx.x] = {};
}

/// A thread takes the sums of four neighbouring lanes, which are eight channels of two queries.
template <class T, int Size>
__global__ void __launch_bounds__(kSmallThreads)
    finish_kernel(const __grid_constant__ AttentionBackwardArgs a, int query_tiles) {
  const QueryTile at(static_cast<int>(gridDim.x - 1 - blockIdx.x), a.grad_q.heads, query_tiles);
#pragma unroll
  for (int item = static_cast<int>(threadIdx.x); item < kTileValues / 16; item += kSmallThreads) {
    const int warp = item / 64;
    const int row = item / 8 % 8;
    const int block = item % 8;
    const auto* sums = reinterpret_cast<const float4*>(a.grad_q_sums + at.index * kTileValues + warp * kWarpValues);
    Floats<> rows[2];
#pragma unroll
    for (int lane = 0; lane < 4; ++lane) {
      const float4 x = sums[block * kWarp + row * 4 + lane];
      rows[0][2 * lane] = x.x * a.forward.scale;
      rows[0][2 * lane + 1] = x.y * a.forward.scale;
      rows[1][2 * lane] = x.z * a.forward.scale;
      rows[1][2 * lane + 1] = x.w * a.forward.scale;
    }
    const int query = at.tile * (kTileValues / Size) + (Size == kBox ? warp : warp % 4) * 16 + row;
    const int column = (Size == kBox ? 0 : warp / 4 * kBox) + block * kPack;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (query + 8 * half >= a.grad_q.length || column >= a.grad_q.size) continue;
      *reinterpret_cast<Pack<T>*>(a.grad_q.at<T>(at.batch, query + 8 * half, at.head) + column) =
          Pack<T>::rounded(rows[half]);
    }
  }
}

}  // namespace

void launch_attention_backward(const AttentionBackwardArgs& args, Stream stream) {
  const AttentionArgs& f = args.forward;
  dispatch_heads(f, [&]<class T, int Size, int ValueSize>() {
    constexpr int kNarrow = std::min(Size, 128);
    using Memory = BackwardMemory<kNarrow>;
    const BackwardParams p = backward_params(args, Memory::kRows, kKeys, Memory::kRows);
    const unsigned query_tiles = f.q.batch * f.q.heads * p.query_tiles;
    const int key_tiles = f.q.batch * p.key_tiles;
    launch(prepare_kernel<T, kNarrow, ValueSize, Size == kNarrow>, {key_tiles + query_tiles, kSmallThreads}, stream,
           args, p.query_tiles, p.key_tiles);
    if (has_wide_heads(f)) return launch_wide_backward(args, stream);
    launch_specialized(
        f.softcap > 0 ? attention_backward_kernel<T, kNarrow, true> : attention_backward_kernel<T, kNarrow, false>,
        key_tiles * p.parts, Memory::kBytes, stream, p);
    launch(finish_kernel<T, kNarrow>, {query_tiles, kSmallThreads}, stream, args, p.query_tiles);
  });
}

}  // namespace rhea::kernels
