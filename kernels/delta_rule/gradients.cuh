// The gradients of q, k, g and beta, from each chunk's S, dS', U and dV.
//
// Both q and k read the state: q for the output, whose gradient is dO, and k for what is taken off v, whose gradient is
// -dV. So one warpgroup takes x = q with dY = dO, the other x = k with dY = -dV, and both compute
//
//   W = dY U^T * D, below the diagonal (for q, also on it)      dx = a * dY S^T + W K
//
// k also writes, which adds e * U dS'^T and the W^T x of both warpgroups to its gradient. Further,
//
//   dbeta = the row sums of dV * U, over beta^2
//   dg_t  = the sum of all terms whose decay spans token t: those of W * x K^T with column < t <= row, those through S
//           with t <= row, those through dS' with row < t, and a_last S . dS'
//
// A block takes a key head's chunk at a time, with all its value heads, each a slice at a time.
#pragma once

#include "rhea/kernels/delta_rule/parts.cuh"

namespace rhea::kernels::delta {

/// A slice of one value head's inputs. After the last one, its tiles serve for the two W and for the results.
struct Slice {
  static constexpr uint32_t kBytes = 3 * Square::kBytes + 2 * KeyTile::kBytes + kRowsBytes;

  uint32_t start;

  __device__ Square grad_out() const { return {start}; }
  __device__ Square grad_v() const { return {start + Square::kBytes}; }
  __device__ Square u() const { return {start + 2 * Square::kBytes}; }
  __device__ KeyTile state() const { return {start + 3 * Square::kBytes}; }
  __device__ KeyTile grad_state() const { return {state().address + KeyTile::kBytes}; }
  __device__ uint32_t rows() const { return grad_state().address + KeyTile::kBytes; }
};

/// What the warps hand over for dg.
struct DecayTerms {
  float by_row[2][kDeltaChunk];     // Of each warpgroup: the terms that end at a token.
  float by_column[8][kDeltaChunk];  // Of each warp: the terms of W that start there.
  float written[kDeltaChunk];       // The terms through dS'.
  float carried[4];                 // Of each of q's warps: S . dS'.
};

/// Shared memory: q, k, the ring of slices, the terms, and a barrier for each slice and for q and k.
struct GradientShape {
  static constexpr int kMostStages = 3;
  RHEA_HOST_DEVICE static constexpr uint32_t terms(int stages) { return 2 * KeyTile::kBytes + stages * Slice::kBytes; }
  RHEA_HOST_DEVICE static constexpr uint32_t barriers(int stages) { return terms(stages) + sizeof(DecayTerms); }
  static constexpr uint32_t bytes(int stages) { return barriers(stages) + 8 * (kMostStages + 1); }
  RHEA_HOST_DEVICE static int jobs(const DeltaRuleArgs& a) { return a.k.batch * a.chunks * a.k.heads; }
};

/// Of the thread's two rows, the dot products of the sums with a tile.
__device__ inline void row_dots(float (&dots)[2], const float (&sums)[kKeySums], KeyTile x) {
  Piece pieces[kKeySums / 8];
  x.read(pieces);
  dots[0] = dots[1] = 0;
#pragma unroll
  for (int i = 0; i < kKeySums; ++i) dots[i / 2 % 2] += sums[i] * value_at<Bf16>(pieces, i);
  for (float& sum : dots) sum = reduce_lanes(sum, 4);
}

template <class Ops, bool IsKey>
class Reader {
 public:
  __device__ explicit Reader(const Params<Ops>& p) : p_(p), a_(p.args.forward), group_(a_.v.heads / a_.k.heads) {}

  __device__ void run() {
    load_keys(0);
    for (int n = 0; n < p_.stages; ++n) load_slice(n);
#pragma unroll 1
    for (int job = 0; has_job(job); ++job) {
      Piece earlier[kKeySums / 8];  // The sum over the value heads so far.
#pragma unroll 1
      for (int member = 0; member < group_; ++member) {
        float grad[kKeySums] = {};
        const Slice last = differentiate(grad, job, member);
#pragma unroll
        for (int i = 0; i < kKeySums; ++i) grad[i] += member > 0 ? value_at<Bf16>(earlier, i) : 0;
        const bool is_last = member + 1 == group_;
        if (is_last && a_.normalizes) undo_norm(grad, shared_at<DeltaRows>(last.rows()));
        round_to_pieces<Bf16>(earlier, grad);
        if (is_last) send(earlier, last, job);
        sync_both_warpgroups();
        load_slice(step_ - 1 + p_.stages);
      }
    }
  }

 private:
  __device__ static KeyTile q() { return {shared_address(0)}; }
  __device__ static KeyTile k() { return {shared_address(KeyTile::kBytes)}; }
  __device__ static KeyTile x() { return IsKey ? k() : q(); }
  __device__ Slice slice(int step) const {
    return {shared_address(2 * KeyTile::kBytes + step % p_.stages * Slice::kBytes)};
  }
  __device__ DecayTerms& terms() const {
    return shared_at<DecayTerms>(shared_address(GradientShape::terms(p_.stages)));
  }
  __device__ Barrier barrier(int i) const { return {shared_address(GradientShape::barriers(p_.stages) + 8 * i)}; }
  __device__ Barrier keys_loaded() const { return barrier(GradientShape::kMostStages); }

  __device__ static int job_index(int job) { return static_cast<int>(job * gridDim.x + blockIdx.x); }
  __device__ bool has_job(int job) const { return job_index(job) < GradientShape::jobs(a_); }
  __device__ Chunk chunk(int job, int member) const {
    const int index = job_index(job), heads = a_.k.heads;
    return {index / heads / a_.chunks, index / heads % a_.chunks, index % heads * group_ + member};
  }

  __device__ void load_keys(int job) const {
    if (!has_job(job)) return;
    Ops::load(q(), p_.q, chunk(job, 0).keys(a_), keys_loaded());
    Ops::load(k(), p_.k, chunk(job, 0).keys(a_), keys_loaded());
    Ops::end_loads(keys_loaded());
  }

  __device__ void load_slice(int step) const {
    const int job = step / a_.slices / group_, number = step % a_.slices;
    if (!has_job(job)) return;
    const Chunk at = chunk(job, step / a_.slices % group_);
    const Slice to = slice(step);
    const Barrier done = barrier(step % p_.stages);
    const int64_t index = at.index(a_) * a_.slices + number;
    Ops::load(to.grad_out(), p_.grad_out, at.values(number), done);
    Ops::load(to.grad_v(), p_.grad_v, at.values(number), done);
    Ops::load(to.u(), p_.out, at.values(number), done);
    Ops::load(to.state().address, p_.args.states + index, sizeof(DeltaState), done);
    Ops::load(to.grad_state().address, p_.args.grad_states + index, sizeof(DeltaState), done);
    if (number + 1 == a_.slices) Ops::load(to.rows(), &a_.solved[at.index(a_)].rows, sizeof(DeltaRows), done);
    Ops::end_loads(done);
  }

  /// One value head's term of dx, while the norm is held constant. Returns the last slice, which is not refilled yet.
  __device__ Slice differentiate(float (&grad)[kKeySums], int job, int member) {
    float w[kSquareSums] = {}, written[kKeySums] = {};
    float carried = 0, beta_sum = 0;
#pragma unroll 1
    for (int number = 0; number < a_.slices; ++number, ++step_) {
      const Slice in = slice(step_);
      const Square grad_y = IsKey ? in.grad_v() : in.grad_out();
      Ops::wait(barrier(step_ % p_.stages), step_ / p_.stages);
      Ops::template start_matmul<Bf16>(grad, grad_y, in.state(), /*accumulate=*/true);
      Ops::template start_matmul<Bf16>(w, grad_y, in.u().t(), /*accumulate=*/true);
      if constexpr (IsKey) {
        Ops::template start_matmul<Bf16>(written, in.u(), in.grad_state(), /*accumulate=*/true);
        Ops::finish_matmuls(grad, w, written);
      } else {
        add_plain_dots(in, carried, beta_sum);
        Ops::finish_matmuls(grad, w);
      }
      sync_both_warpgroups();
      if (number + 1 < a_.slices) load_slice(step_ + p_.stages);
    }
    const Slice last = slice(step_ - 1);
    const DeltaRows& rows = shared_at<DeltaRows>(last.rows());
    float ending[2];
    Ops::wait(keys_loaded(), job);
    weigh_states(grad, written, ending, rows);
    Piece pieces[kSquareSums / 8];
    weigh_tokens(w, ending, rows);
    round_to_pieces<Bf16>(pieces, w);
    Ops::write(IsKey ? last.grad_v() : last.grad_out(), pieces);
    if constexpr (!IsKey) {
      carried = reduce_lanes(carried);
      if (lane_of_warp() == 0) terms().carried[threadIdx.x / kWarp] = carried;
      write_grad_beta(chunk(job, member), reduce_lanes(beta_sum, 2), rows);
    }
    Ops::publish();
    sync_both_warpgroups();

    if (!IsKey && threadIdx.x < kWarp) write_grad_g(chunk(job, member), rows);
    Ops::template start_matmul<Bf16>(grad, pieces, k(), /*accumulate=*/true);
    if constexpr (IsKey) {
      Ops::template start_matmul<Bf16>(grad, last.grad_out().t(), q(), /*accumulate=*/true);
      Ops::template start_matmul<Bf16>(grad, last.grad_v().t(), k(), /*accumulate=*/true);
    }
    Ops::finish_matmuls(grad);
    return last;
  }

  /// S . dS', and dV . U for the row that two threads share.
  __device__ static void add_plain_dots(Slice in, float& carried, float& beta_sum) {
#pragma unroll
    for (uint32_t i = 0; i < KeyTile::kBytes; i += 16 * kWarpgroup)
      carried += dot(in.state().address + i + 16 * threadIdx.x, in.grad_state().address + i + 16 * threadIdx.x);
#pragma unroll
    for (int i = 0; i < kBox / 2; i += kPack) {
      const auto row = static_cast<int>(threadIdx.x / 2), column = static_cast<int>(threadIdx.x % 2 * kBox / 2) + i;
      beta_sum += dot(in.grad_v().address_of(row, column), in.u().address_of(row, column));
    }
  }

  /// Gives the sums through S and dS' their decays, and adds them up in `grad`.
  __device__ void weigh_states(float (&grad)[kKeySums], float (&written)[kKeySums], float (&ending)[2],
                               const DeltaRows& rows) const {
    const int row = upper_row();
    scale_rows(grad,
               {IsKey ? -rows.k_read[row] : rows.q_read[row], IsKey ? -rows.k_read[row + 8] : rows.q_read[row + 8]});
    row_dots(ending, grad, x());
    if constexpr (IsKey) {
      float dots[2];
      scale_rows(written, {rows.k_write[row], rows.k_write[row + 8]});
      row_dots(dots, written, k());
      if (threadIdx.x % 4 == 0) terms().written[row] = dots[0], terms().written[row + 8] = dots[1];
#pragma unroll
      for (int i = 0; i < kKeySums; ++i) grad[i] += written[i];
    }
  }

  /// Turns dY U^T into W, and hands over the sums of W * x K^T.
  __device__ void weigh_tokens(float (&w)[kSquareSums], const float (&ending)[2], const DeltaRows& rows) const {
    float products[kSquareSums], by_row[2] = {};
    Ops::template start_matmul<Bf16>(products, x(), k().t(), /*accumulate=*/false);
#pragma unroll
    for (int i = 0; i < kSquareSums; ++i) {
      const int row = row_of_sum(i);
      const float factor = (IsKey ? -rows.k_factor[row] : rows.q_factor[row]) * at_column(rows.k_factor, i);
      const float decayed = w[i] * factor * fast_exp2(rows.log_decay[row] - at_column(rows.log_decay, i));
      w[i] = column_of_sum(i) < row + (IsKey ? 0 : 1) ? decayed : 0;
    }
    Ops::finish_matmuls(products);
#pragma unroll
    for (int i = 0; i < kSquareSums; ++i) {
      products[i] = column_of_sum(i) < row_of_sum(i) ? products[i] * w[i] : 0;
      by_row[i / 2 % 2] += products[i];
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float sum = reduce_lanes(by_row[half], 4) + ending[half];
      if (threadIdx.x % 4 == 0) terms().by_row[IsKey][upper_row() + 8 * half] = sum;
    }
#pragma unroll
    for (int i = 0; i < kSquareSums; ++i) {
      if (i % 4 >= 2) continue;
      float sum = products[i] + products[i + 2];
      for (int step = 4; step < kWarp; step *= 2) sum += __shfl_xor_sync(~0U, sum, step);
      if (lane_of_warp() < 4) terms().by_column[threadIdx.x / kWarp][column_of_sum(i)] = sum;
    }
  }

  __device__ void write_grad_beta(Chunk at, float sum, const DeltaRows& rows) const {
    const auto row = static_cast<int>(threadIdx.x / 2);
    if (const int64_t index = at.token_index(a_, row); index >= 0 && threadIdx.x % 2 == 0)
      p_.args.grad_beta[index] = __fdividef(sum, rows.beta[row] * rows.beta[row]);
  }

  /// One warp, with two tokens to a lane. All terms through S span token 0. From each token to the next, those that end
  /// there drop out, and those that start there come in.
  __device__ void write_grad_g(Chunk at, const DeltaRows& rows) const {
    const DecayTerms& t = terms();
    const int first = 2 * lane_of_warp();
    float change[2], through_state = 0;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      float net = t.by_row[0][first + i] + t.by_row[1][first + i];
      for (const auto& of_warp : t.by_column) net -= of_warp[first + i];
      through_state += net;
      change[i] = t.written[first + i] - net;
    }
    const float carried = t.carried[0] + t.carried[1] + t.carried[2] + t.carried[3];
    float grad = reduce_lanes(through_state) + fast_exp2(rows.log_decay[kDeltaChunk - 1]) * carried +
                 sum_before(change[0] + change[1]);
#pragma unroll
    for (int i = 0; i < 2; grad += change[i++]) {
      const int row = first + i;
      const bool is_erased = rows.log_decay[row] - (row > 0 ? rows.log_decay[row - 1] : 0) < kErased + 1;
      if (const int64_t index = at.token_index(a_, row); index >= 0) p_.args.grad_g[index] = is_erased ? 0 : grad;
    }
  }

  /// x / |x| does not change along x, so that part of the gradient goes.
  __device__ void undo_norm(float (&grad)[kKeySums], const DeltaRows& rows) const {
    float along[2];
    row_dots(along, grad, x());
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = upper_row() + 8 * half;
      const float inverse_norm = IsKey ? rows.k_factor[row] : __fdividef(rows.q_factor[row], a_.scale);
      along[half] *= inverse_norm * inverse_norm;
    }
    Piece pieces[kKeySums / 8];
    x().read(pieces);
#pragma unroll
    for (int i = 0; i < kKeySums; ++i) grad[i] -= along[i / 2 % 2] * value_at<Bf16>(pieces, i);
  }

  __device__ void send(const Piece (&grad)[kKeySums / 8], Slice through, int job) const {
    Ops::write(IsKey ? through.grad_state() : through.state(), grad);
    Ops::publish();
    sync_both_warpgroups();
    Ops::store(p_.grad_q, chunk(job, 0).keys(a_), through.state());
    Ops::store(p_.grad_k, chunk(job, 0).keys(a_), through.grad_state());
    load_keys(job + 1);
    Ops::finish_stores();
  }

  const Params<Ops>& p_;
  const DeltaRuleArgs& a_;
  int group_;
  int step_ = 0;  // The slices that this block has taken.
};

template <class Ops>
__global__ void __launch_bounds__(2 * kWarpgroup, 1) gradients_kernel(const __grid_constant__ Params<Ops> p) {
  if (threadIdx.x <= GradientShape::kMostStages)
    Ops::init({shared_address(GradientShape::barriers(p.stages) + 8 * threadIdx.x)});
  __syncthreads();
  if (__shfl_sync(~0U, threadIdx.x / kWarpgroup, 0) == 0) {
    Reader<Ops, /*IsKey=*/false>(p).run();
  } else {
    Reader<Ops, /*IsKey=*/true>(p).run();
  }
}

}  // namespace rhea::kernels::delta
