// What the two backward kernels share.
#pragma once

#include "rhea/kernels/attention/tiles.cuh"

namespace rhea::kernels::hopper {

constexpr int kKeys = kAttentionTile;

struct BackwardParams {
  CUtensorMap q, k, v, grad_out, grad_q, grad_k, grad_v;
  Visibility visibility;
  ScoreScales scales;
  float scale;
  int heads, kv_heads, parts;  // A part is a key head, with all or some of its query heads.
  int query_tiles, key_tiles;
  const float* row_terms;
  float* grad_q_sums;
  JobOrder of_keys, of_queries;
  const int* order;
};

/// The queries that see any key of a tile.
__device__ inline Run queries_of_tile(const Visibility& v, int batch, int key_tile) {
  return {queries_that_see(v, batch, key_tile * kKeys).first,
          queries_that_see(v, batch, (key_tile + 1) * kKeys - 1).end};
}

/// A block's keys, and its steps: each is a tile of one head's queries.
template <int Rows>
struct Walk {
  int batch, key, part, heads, top_tile, tiles;
  bool is_by_head;

  __device__ explicit Walk(const BackwardParams& p)
      : batch(p.of_keys.batch(static_cast<int>(blockIdx.x))),
        key(p.order[batch * p.key_tiles + p.of_keys.rank(static_cast<int>(blockIdx.x))] * kKeys),
        part(p.of_keys.head(static_cast<int>(blockIdx.x))),
        heads(p.heads / p.parts) {
    const Run run = queries_of_tile(p.visibility, batch, key / kKeys);
    top_tile = (run.end - 1) / Rows;
    tiles = run.end > run.first ? top_tile - run.first / Rows + 1 : 0;
    // The blocks that run at one time should find each other's queries in the L2 cache. They start at the same tile and
    // stay in step, unless a window ends their runs. Then they are closest if each finishes one head before the next.
    is_by_head = run.end + p.visibility.first_query == key + kKeys - 1 + p.visibility.window;
  }

  __device__ int steps() const { return tiles * heads; }

  struct Step {
    int head, tile;
  };

  __device__ Step first() const { return {part * heads, top_tile}; }

  __device__ Step after(Step step) const {
    if (is_by_head)
      return step.tile > top_tile - tiles + 1 ? Step{step.head, step.tile - 1} : Step{step.head + 1, top_tile};
    return step.head + 1 < (part + 1) * heads ? Step{step.head + 1, step.tile} : Step{part * heads, step.tile - 1};
  }

  /// The tile's number in row_terms and grad_q_sums.
  __device__ int index(const BackwardParams& p, Step step) const {
    return (batch * p.heads + step.head) * p.query_tiles + step.tile;
  }
};

/// For boxes of this many queries and keys. row_terms has tiles of `term_rows`.
inline BackwardParams backward_params(const AttentionBackwardArgs& args, int queries, int keys, int term_rows) {
  const AttentionArgs& f = args.forward;
  return {.q = heads_map(f.q, queries),
          .k = heads_map(f.k, keys),
          .v = heads_map(f.v, keys),
          .grad_out = heads_map(args.grad_out, queries),
          .grad_q = heads_map(args.grad_q, kBox),
          .grad_k = heads_map(args.grad_k, kBox),
          .grad_v = heads_map(args.grad_v, kBox),
          .visibility = f.visibility,
          .scales = ScoreScales(f),
          .scale = f.scale,
          .heads = f.q.heads,
          .kv_heads = f.k.heads,
          .parts = args.grad_k.heads,
          .query_tiles = static_cast<int>(ceil_div(f.q.length, term_rows)),
          .key_tiles = static_cast<int>(ceil_div(f.k.length, kKeys)),
          .row_terms = args.row_terms,
          .grad_q_sums = args.grad_q_sums,
          .of_keys = {ceil_div(f.k.length, kKeys), args.grad_k.heads},
          .of_queries = {ceil_div(f.q.length, kKeys), f.q.heads},
          .order = args.order};
}

/// A row beyond the keys is masked whole. Its zeros would otherwise have a probability.
__device__ inline Run run_of_key(const Visibility& v, int batch, int key) {
  return key < v.keys ? queries_that_see(v, batch, key) : Run{1 << 30, 0};
}

/// Calls `use(i, term)` for each of the thread's sums, with one of row_terms' two numbers for that sum's query.
/// `InOrder` stops the compiler from hoisting all the loads, where that leaves too few registers for the products.
template <int Count, bool InOrder, class Use>
__device__ void with_terms(uint32_t terms, Use use) {
  const float2* pairs = reinterpret_cast<const float2*>(tile_memory + terms) + threadIdx.x % 4;
#pragma unroll
  for (int i = 0; i < Count; i += 4) {
    float2 pair;
    if constexpr (InOrder) {
      asm volatile("ld.volatile.shared.v2.f32 {%0, %1}, [%2];"
                   : "=f"(pair.x), "=f"(pair.y)
                   : "l"(__cvta_generic_to_shared(pairs + i)));
    } else {
      pair = pairs[i];
    }
#pragma unroll
    for (int j = i; j < i + 4; ++j) use(j, j % 2 == 0 ? pair.x : pair.y);
  }
}

/// Once row_terms, in tiles of kBox queries, and the order are written.
void launch_wide_backward(const AttentionBackwardArgs& args, Stream stream);

}  // namespace rhea::kernels::hopper
