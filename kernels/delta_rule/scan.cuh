// A block of one warpgroup carries one slice of one head's state through a segment of the sequence.
//
// It works on the transposes of all matrices. The state S^T is then a matmul's fp32 sums, which stay in registers, and
// each result is the left operand of the next matmul without a trip through shared memory.
//
// A segment takes a state S to M S + L. Where a sequence has several, a first pass sums each one up: L comes from a
// scan that starts at zero, and M from one that starts at the identity and has no values. A block of the second pass
// then reaches its own segment in one matmul for each earlier one. The gradient goes back through M's transpose.
#pragma once

#include "rhea/kernels/delta_rule/parts.cuh"

namespace rhea::kernels::delta {

enum class Scan : uint8_t {
  kSummaries,
  kOutputs,        // Writes O.
  kStates,         // Writes U and each chunk's S, for the backward pass.
  kGradSummaries,  // This and the next run backwards.
  kGradients,      // Writes dV and each chunk's dS'.
};

template <Scan Pass>
struct ScanShape {
  static constexpr bool kIsBackward = Pass == Scan::kGradSummaries || Pass == Scan::kGradients;
  static constexpr bool kSumsUp = Pass == Scan::kSummaries || Pass == Scan::kGradSummaries;
  static constexpr bool kReadsQueries = kIsBackward || Pass == Scan::kOutputs;
  static constexpr bool kWritesStates = Pass == Scan::kStates || Pass == Scan::kGradients;

  // Shared memory: the outgoing values and state, the stages, and a barrier for each stage and for the summaries.
  static constexpr int kMostStages = 3;
  static constexpr uint32_t kOutboxBytes = kSumsUp ? 0 : Square::kBytes + KeyTile::kBytes;
  static constexpr uint32_t kStageBytes =
      (kReadsQueries ? 2 : 1) * (KeyTile::kBytes + Square::kBytes) + Square::kBytes + kRowsBytes;
  RHEA_HOST_DEVICE static constexpr uint32_t barriers(int stages) { return kOutboxBytes + stages * kStageBytes; }
  static constexpr uint32_t bytes(int stages) { return barriers(stages) + 8 * (kMostStages + 1); }

  RHEA_HOST_DEVICE static int slices(const DeltaRuleArgs& a) {
    return a.slices + (Pass == Scan::kSummaries ? kDeltaKeySlices : 0);
  }
  /// Nothing follows the last segment, so it needs no summary.
  RHEA_HOST_DEVICE static int segments(const DeltaRuleArgs& a) { return a.segments - (kSumsUp ? 1 : 0); }
};

/// One chunk's inputs. `values` is V going forwards, and dO going backwards. A scan without queries lacks q and P.
struct Stage {
  KeyTile k, q;
  Square values, scores, solution;

  __device__ Stage(uint32_t start, bool has_queries)
      : k{start},
        q{start + KeyTile::kBytes},
        values{q.address + (has_queries ? KeyTile::kBytes : 0)},
        scores{values.address + (has_queries ? Square::kBytes : 0)},
        solution{scores.address + Square::kBytes} {}

  __device__ const DeltaRows& rows() const { return shared_at<DeltaRows>(solution.address + Square::kBytes); }
};

using State = float[kKeySums];
using RoundedState = Piece[kKeySums / 8];
using RoundedSquare = Piece[kSquareSums / 8];

__device__ inline void decay(State& state, const DeltaRows& rows) {
  const float a_last = fast_exp2(rows.log_decay[kDeltaChunk - 1]);
#pragma unroll
  for (float& x : state) x *= a_last;
}

/// R = V - a * K S      U = T R      O = a * Q S + P U      the next S = a_last S + K^T (e * U)
template <class Ops, bool WantsOutputs>
__device__ void step_forward(State& state, const RoundedState& rounded, const Stage& in, RoundedSquare& result) {
  const DeltaRows& rows = in.rows();
  float x[kSquareSums], out[kSquareSums];
  RoundedSquare pieces, written;
  Ops::template start_matmul<Bf16>(x, rounded, in.k.t(), /*accumulate=*/false);
  if constexpr (WantsOutputs) Ops::template start_matmul<Bf16>(out, rounded, in.q.t(), /*accumulate=*/false);
  in.values.t().read(pieces);
  decay(state, rows);
  Ops::template finish_matmuls<WantsOutputs ? 1 : 0>(x);
#pragma unroll
  for (int i = 0; i < kSquareSums; ++i) x[i] = value_at<Bf16>(pieces, i) - x[i] * at_column(rows.k_read, i);
  round_to_pieces<Bf16>(pieces, x);

  Ops::template start_matmul<Bf16>(x, pieces, in.solution.t(), /*accumulate=*/false);
  if constexpr (WantsOutputs) {
    Ops::template finish_matmuls<1>(out);
#pragma unroll
    for (int i = 0; i < kSquareSums; ++i) out[i] *= at_column(rows.q_read, i);
  }
  Ops::finish_matmuls(x, state);
  round_to_pieces<Bf16>(result, x);
#pragma unroll
  for (int i = 0; i < kSquareSums; ++i) x[i] *= at_column(rows.k_write, i);
  round_to_pieces<Bf16>(written, x);

  if constexpr (WantsOutputs) Ops::template start_matmul<Bf16>(out, result, in.scores.t(), /*accumulate=*/true);
  Ops::template start_matmul<Bf16>(state, written, in.k, /*accumulate=*/true);
  if constexpr (WantsOutputs) {
    Ops::template finish_matmuls<1>(out);
    round_to_pieces<Bf16>(result, out);
  }
  Ops::finish_matmuls(state);
}

/// dU = P^T dO + e * K dS'      dV = T^T dU      dS = a_last dS' + Q^T (a * dO) - K^T (a * dV)
template <class Ops>
__device__ void step_backward(State& grad_state, const RoundedState& rounded, const Stage& in, RoundedSquare& grad_v) {
  const DeltaRows& rows = in.rows();
  float x[kSquareSums], y[kSquareSums];
  RoundedSquare grad_out, by_queries, pieces;
  in.values.t().read(grad_out);
#pragma unroll
  for (int i = 0; i < kSquareSums; ++i) x[i] = value_at<Bf16>(grad_out, i) * at_column(rows.q_read, i);
  round_to_pieces<Bf16>(by_queries, x);
  Ops::template start_matmul<Bf16>(x, rounded, in.k.t(), /*accumulate=*/false);
  Ops::template start_matmul<Bf16>(y, grad_out, in.scores, /*accumulate=*/false);
  decay(grad_state, rows);
  Ops::finish_matmuls(x, y, grad_state);

  Ops::template start_matmul<Bf16>(grad_state, by_queries, in.q, /*accumulate=*/true);
#pragma unroll
  for (int i = 0; i < kSquareSums; ++i) x[i] = y[i] + x[i] * at_column(rows.k_write, i);
  round_to_pieces<Bf16>(pieces, x);
  Ops::template start_matmul<Bf16>(x, pieces, in.solution, /*accumulate=*/false);
  Ops::finish_matmuls(x, grad_state);
  round_to_pieces<Bf16>(grad_v, x);
#pragma unroll
  for (int i = 0; i < kSquareSums; ++i) x[i] *= -at_column(rows.k_read, i);
  round_to_pieces<Bf16>(pieces, x);
  Ops::template start_matmul<Bf16>(grad_state, pieces, in.k, /*accumulate=*/true);
  Ops::finish_matmuls(grad_state);
}

template <class Ops, Scan Pass>
class Scanner : ScanShape<Pass> {
  using Shape = ScanShape<Pass>;
  using Shape::kIsBackward, Shape::kReadsQueries, Shape::kSumsUp, Shape::kWritesStates;

 public:
  __device__ explicit Scanner(const Params<Ops>& p) : p_(p), a_(p.args.forward) {
    auto block = static_cast<int>(blockIdx.x);
    const auto take = [&](int count) {
      const int digit = block % count;
      block /= count;
      return digit;
    };
    slice_ = take(Shape::slices(a_));
    head_ = take(a_.v.heads);
    segment_ = take(Shape::segments(a_)) + (Pass == Scan::kGradSummaries ? 1 : 0);
    batch_ = block;
    steps_ = min(a_.segment_chunks, a_.chunks - segment_ * a_.segment_chunks);
  }

  __device__ void run() const {
    if (threadIdx.x <= Shape::kMostStages) Ops::init(barrier(static_cast<int>(threadIdx.x)));
    __syncthreads();
    State state;
    RoundedState rounded;
    start(state);
    if constexpr (!kSumsUp) cross_segments(state);
    for (int n = 0; n < p_.stages; ++n) load(n, n);
#pragma unroll 1
    for (int n = 0, slot = 0, round = 0; n < steps_; ++n) {
      RoundedSquare result;
      round_to_pieces<Bf16>(rounded, state);
      Ops::wait(barrier(slot), round);
      if constexpr (kIsBackward) step_backward<Ops>(state, rounded, stage(slot), result);
      if constexpr (!kIsBackward) step_forward<Ops, Pass == Scan::kOutputs>(state, rounded, stage(slot), result);
      Ops::finish_stores();
      __syncthreads();
      load(n + p_.stages, slot);
      if constexpr (!kSumsUp) send(chunk(n), result, rounded);
      if (++slot == p_.stages) slot = 0, ++round;
    }
    if constexpr (kSumsUp) {
      round_to_pieces<Bf16>(rounded, state);
      Ops::write(stage(0).k, rounded);
      Ops::publish();
      __syncthreads();
      Ops::store(own_summary(segment_), stage(0).k.address, sizeof(DeltaState));
    }
    if (Pass == Scan::kOutputs && a_.last_state != nullptr && segment_ == a_.segments - 1)
      with_places(state, [&](float& x, int64_t place) { a_.last_state[place] = x; });
    Ops::finish_stores();
  }

 private:
  __device__ Barrier barrier(int slot) const { return {shared_address(Shape::barriers(p_.stages) + 8 * slot)}; }
  __device__ Stage stage(int slot) const {
    return {shared_address(Shape::kOutboxBytes + slot * Shape::kStageBytes), kReadsQueries};
  }
  __device__ Chunk chunk(int step) const {
    return {batch_, segment_ * a_.segment_chunks + (kIsBackward ? steps_ - 1 - step : step), head_};
  }

  __device__ int64_t summary_index(int segment) const {
    return ((int64_t{batch_} * (a_.segments - 1) + segment) * a_.v.heads + head_) * (a_.slices + kDeltaKeySlices);
  }
  __device__ DeltaState* own_summary(int segment) const {
    return (kIsBackward ? p_.args.grad_summaries + summary_index(segment - 1) : a_.summaries + summary_index(segment)) +
           slice_;
  }

  /// Calls use(sum, its index in first_state and last_state).
  template <class Use>
  __device__ void with_places(State& state, const Use& use) const {
#pragma unroll
    for (int i = 0; i < kKeySums; ++i) {
      const int key = column_of_sum(i), value = slice_ * kDeltaSlice + row_of_sum(i);
      if (key < a_.k.size && value < a_.v.size)
        use(state[i], ((int64_t{batch_} * a_.v.heads + head_) * a_.k.size + key) * a_.v.size + value);
    }
  }

  __device__ void start(State& state) const {
#pragma unroll
    for (int i = 0; i < kKeySums; ++i)
      state[i] = Pass == Scan::kSummaries && (slice_ - a_.slices) * kDeltaSlice + row_of_sum(i) == column_of_sum(i);
    if (Pass == Scan::kOutputs && a_.first_state != nullptr)
      with_places(state, [&](float& x, int64_t place) { x = a_.first_state[place]; });
  }

  /// Through the segments before this one, or backwards through those after it.
  __device__ void cross_segments(State& state) const {
    const KeyTile own{shared_address(0)};
    const Tile<kDeltaKeys, kDeltaKeys> transition{shared_address(KeyTile::kBytes)};
    static_assert(KeyTile::kBytes + transition.kBytes <= Shape::barriers(1));
    const Barrier loaded = barrier(Shape::kMostStages);
#pragma unroll 1
    for (int n = 0; n < (kIsBackward ? a_.segments - 1 - segment_ : segment_); ++n) {
      const int segment = kIsBackward ? a_.segments - 1 - n : n;
      // The last segment has no M. The gradient is still zero there, so that of the segment before serves as well.
      const DeltaState* parts = a_.summaries + summary_index(min(segment, a_.segments - 2)) + a_.slices;
      Ops::load(own.address, own_summary(segment), sizeof(DeltaState), loaded);
#pragma unroll
      for (int box = 0; box < kDeltaKeySlices * kDeltaKeySlices; ++box) {
        const int row = box / kDeltaKeySlices * kBox, column = box % kDeltaKeySlices * kBox;
        Ops::load(transition.from_row(row).from_column(column).address,
                  reinterpret_cast<const uint8_t*>(parts) + box * kBoxBytes, kBoxBytes, loaded);
      }
      Ops::end_loads(loaded);
      RoundedState rounded, added;
      round_to_pieces<Bf16>(rounded, state);
      Ops::wait(loaded, n);
      own.read(added);
      if constexpr (kIsBackward) Ops::template start_matmul<Bf16>(state, rounded, transition.t(), /*accumulate=*/false);
      if constexpr (!kIsBackward) Ops::template start_matmul<Bf16>(state, rounded, transition, /*accumulate=*/false);
      Ops::finish_matmuls(state);
#pragma unroll
      for (int i = 0; i < kKeySums; ++i) state[i] += value_at<Bf16>(added, i);
      __syncthreads();
    }
  }

  /// The slices that start at the identity lie beyond v, so they read zeros.
  __device__ void load(int step, int slot) const {
    if (step >= steps_) return;
    const Chunk at = chunk(step);
    const Stage to = stage(slot);
    const Barrier done = barrier(slot);
    const DeltaChunk& solved = a_.solved[at.index(a_)];
    Ops::load(to.k, p_.k, at.keys(a_), done);
    Ops::load(to.values, kIsBackward ? p_.grad_out : p_.v, at.values(slice_), done);
    if constexpr (kReadsQueries) {
      Ops::load(to.q, p_.q, at.keys(a_), done);
      Ops::load(to.scores.address, &solved, sizeof(DeltaChunk), done);
    } else {
      Ops::load(to.solution.address, solved.solution, sizeof(DeltaChunk) - Square::kBytes, done);
    }
    Ops::end_loads(done);
  }

  __device__ void send(Chunk at, const RoundedSquare& result, const RoundedState& state) const {
    const Square values{shared_address(0)};
    const KeyTile states{shared_address(Square::kBytes)};
    Ops::write(values.t(), result);
    if constexpr (kWritesStates) Ops::write(states, state);
    Ops::publish();
    __syncthreads();
    Ops::store(kIsBackward ? p_.grad_v : p_.out, at.values(slice_), values);
    if constexpr (kWritesStates) {
      Ops::store((kIsBackward ? p_.args.grad_states : p_.args.states) + at.index(a_) * a_.slices + slice_,
                 states.address, sizeof(DeltaState));
    }
  }

  const Params<Ops>& p_;
  const DeltaRuleArgs& a_;
  int slice_, head_, segment_, batch_, steps_;
};

template <class Ops, Scan Pass>
__global__ void __launch_bounds__(kWarpgroup, 1) scan_kernel(const __grid_constant__ Params<Ops> p) {
  Scanner<Ops, Pass>(p).run();
}

}  // namespace rhea::kernels::delta
