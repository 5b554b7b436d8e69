// The gradients of hopper_backward.cu for heads of over 128 channels, where a block's registers cannot hold all three.
//
// Each gets a pass of its own. A block owns 128 queries or keys, keeps their gradient in registers, and walks over the
// other side, 64 at a time. So the scores are worked out three times. In return nothing is added up in global memory,
// which at these sizes would take as long as the matmuls.
#include "rhea/kernels/attention/backward.cuh"

namespace rhea::kernels::hopper {
namespace {

enum class Wanted : uint8_t { kQueries, kKeys, kValues };

/// x is q or k, and y is grad_out or v. The scores are own x . other x, and p's gradient is own y . other y.
template <int Size, int ValueSize, Wanted What>
struct WidePass {
  static constexpr bool kOwnsQueries = What == Wanted::kQueries;
  static constexpr bool kWantsX = What != Wanted::kValues;
  /// Dot products of two tiles take all of shared memory's bandwidth. So where the registers have room, they hold the
  /// own rows for a step's first dot products.
  static constexpr int kHeldSize = Size > 192 ? 0 : kWantsX ? ValueSize : Size;
  static constexpr int kGradSize = kWantsX ? Size : ValueSize;

  using OwnX = Tile<kKeys, Size>;
  using OwnY = Tile<kKeys, ValueSize>;
  using X = Tile<kBox, Size>;
  using Y = Tile<kBox, ValueSize>;

  // Shared memory: the own tiles, a ring for the others with row_terms for each slot, and the barriers.
  static constexpr uint32_t kRing = OwnX::kBytes + (kWantsX ? OwnY::kBytes : 0);
  static constexpr int kSlots = std::min(((224 << 10) - kRing) / X::kBytes, 5U);
  static constexpr uint32_t kTermBytes = 2 * kBox * sizeof(float);
  static constexpr uint32_t kTerms = kRing + kSlots * X::kBytes;
  static constexpr uint32_t kBarriers = kTerms + kSlots * kTermBytes;
  static constexpr uint32_t kBytes = kBarriers + 16 * kSlots + 8;
  static_assert(kBytes <= kMostSharedBytes);
  using Slot = RingSlot<X, kSlots, kRing, kBarriers>;

  __device__ static OwnX own_x() { return {shared_address(0)}; }
  __device__ static OwnY own_y() { return {shared_address(OwnX::kBytes)}; }
  __device__ static Barrier own_full() { return {shared_address(kBarriers + 16 * kSlots)}; }

  /// Of a step's two tiles, the one that is needed longer comes second. Three slots then leave time for each load.
  __device__ static Slot x(uint32_t step) { return {2 * step + (kWantsX ? 1 : 0)}; }
  __device__ static Slot y(uint32_t step) { return {2 * step + (kWantsX ? 0 : 1)}; }
  __device__ static uint32_t terms(uint32_t step) { return kTerms + (2 * step + 1) % kSlots * kTermBytes; }
};

/// The walk of a block that owns keys.
struct OverQueries : Walk<kBox> {
  using Walk::Walk;

  __device__ int own_token() const { return key; }
  __device__ int own_head(const BackwardParams& p) const { return part / (p.parts / p.kv_heads); }
  __device__ int result_head() const { return part; }
  __device__ static int token(Step step) { return step.tile * kBox; }
  __device__ Run run_of(const Visibility& v, int row) const { return run_of_key(v, batch, key + row); }
};

/// The same for a block that owns queries. Late ones see the most keys, so they come first.
struct OverKeys {
  struct Step {
    int head, key;
  };

  int batch, query, head, count;
  Step top;

  __device__ explicit OverKeys(const BackwardParams& p) {
    const auto job = static_cast<int>(blockIdx.x);
    batch = p.of_queries.batch(job);
    query = (p.of_queries.tiles - 1 - p.of_queries.rank(job)) * kKeys;
    head = p.of_queries.head(job);
    const int end = run_of(p.visibility, kKeys - 1).end;
    count = (end - run_of(p.visibility, 0).first + kBox - 1) / kBox;
    top = {head / (p.heads / p.kv_heads), end - kBox};
  }

  __device__ int steps() const { return count; }
  __device__ Step first() const { return top; }
  __device__ static Step after(Step step) { return {step.head, step.key - kBox}; }
  __device__ int own_token() const { return query; }
  __device__ int own_head(const BackwardParams& /*p*/) const { return head; }
  __device__ int result_head() const { return head; }
  __device__ static int token(Step step) { return step.key; }
  __device__ Run run_of(const Visibility& v, int row) const { return keys_seen_by(v, batch, query + row); }

  /// A row's log-sum-exp and delta.
  __device__ float2 terms_of(const BackwardParams& p, int row) const {
    const int at = min(query + row, p.visibility.queries - 1);
    const float* terms = p.row_terms + ((int64_t{batch} * p.heads + head) * p.query_tiles + at / kBox) * 2 * kBox;
    return {terms[at % kBox], terms[kBox + at % kBox]};
  }
};

template <class Pass>
using WalkOf = std::conditional_t<Pass::kOwnsQueries, OverKeys, OverQueries>;

template <class Pass>
__device__ void produce(const BackwardParams& p) {
  constexpr bool kOwnsQueries = Pass::kOwnsQueries;
  const WalkOf<Pass> walk(p);
  if (walk.steps() == 0) return;
  Pass::own_full().expect(Pass::kRing);
  load_heads(Pass::own_x(), kOwnsQueries ? p.q : p.k, walk.batch, walk.own_token(), walk.own_head(p), Pass::own_full());
  if constexpr (Pass::kWantsX) {
    load_heads(Pass::own_y(), kOwnsQueries ? p.grad_out : p.v, walk.batch, walk.own_token(), walk.own_head(p),
               Pass::own_full());
  }
  auto step = walk.first();
#pragma unroll 1
  for (int n = 0; n < 2 * walk.steps(); ++n) {
    const typename Pass::Slot slot{static_cast<uint32_t>(n)};
    const bool is_second = n % 2 == 1;
    slot.wait_until_empty();
    if constexpr (!kOwnsQueries) {
      if (is_second) {
        slot.full().expect_more(Pass::kTermBytes);
        copy_bytes(shared_address(Pass::terms(n / 2)), p.row_terms + int64_t{walk.index(p, step)} * 2 * kBox,
                   Pass::kTermBytes, slot.full());
      }
    }
    if (is_second == Pass::kWantsX) {
      slot.load(kOwnsQueries ? p.k : p.q, walk.batch, walk.token(step), step.head);
    } else {
      slot.template load<typename Pass::Y>(kOwnsQueries ? p.v : p.grad_out, walk.batch, walk.token(step), step.head);
    }
    if (is_second) step = walk.after(step);
  }
}

constexpr int kLogSumExp = 0, kDelta = 1;  // The two halves of a tile of row_terms.

/// One warpgroup's 64 rows. In its turn, it adds the last step's term to the gradient and takes this step's dot
/// products.
template <class T, class Pass>
class Consumer {
  static constexpr bool kWantsX = Pass::kWantsX;
  static constexpr bool kHolds = Pass::kHeldSize > 0;
  static constexpr int kSums = kBox / 2;
  using Slot = typename Pass::Slot;

 public:
  __device__ Consumer(const BackwardParams& p, int warpgroup)
      : p_(p),
        walk_(p),
        turns_{warpgroup},
        own_x_(Pass::own_x().from_row(kBox * warpgroup)),
        own_y_(Pass::own_y().from_row(kBox * warpgroup)) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = kBox * warpgroup + upper_row() + 8 * half;
      runs_[half] = walk_.run_of(p.visibility, row);
      if constexpr (Pass::kOwnsQueries) own_terms_[half] = walk_.terms_of(p, row);
    }
  }

  __device__ void run() {
    if (auto step = walk_.first(); walk_.steps() > 0) {
      if (turns_.warpgroup == 1) turns_.pass();
      Pass::own_full().wait(0);
      if constexpr (kHolds && kWantsX) own_y_.read(held_);
      if constexpr (kHolds && !kWantsX) own_x_.read(held_);
      take_step</*IsFirst=*/true>(0, walk_.token(step));
#pragma unroll 1
      for (int n = 1; n < walk_.steps(); ++n) take_step</*IsFirst=*/false>(n, walk_.token(step = walk_.after(step)));
      start_adding(walk_.steps() - 1);
      wait_for_products<0>();
    }
    settle(grad_);
    if constexpr (kWantsX) scale_rows(grad_, {p_.scale, p_.scale});
    sync_warpgroup(turns_.warpgroup);
    const CUtensorMap& to = Pass::kOwnsQueries ? p_.grad_q : kWantsX ? p_.grad_k : p_.grad_v;
    store_heads<T>(grad_, own_x_, to, walk_.batch, walk_.own_token() + kBox * turns_.warpgroup, walk_.result_head());
  }

 private:
  __device__ static typename Pass::Y y(uint32_t n) { return {Pass::y(n).tile().address}; }

  template <bool IsFirst, class Own, class Other>
  __device__ void start_dots(float (&sums)[kSums], Own own, Other other) const {
    if constexpr (IsFirst && kHolds) {
      HopperOps::start_matmul<T>(sums, held_, other.t(), /*accumulate=*/false);
    } else {
      start_dot_products<T>(sums, own, other);
    }
  }

  __device__ void start_adding(uint32_t n) {
    if constexpr (kWantsX) start_weighted_sums<T>(grad_, weights_, Pass::x(n).tile());
    if constexpr (!kWantsX) start_weighted_sums<T>(grad_, weights_, y(n));
  }

  /// Calls use(i, term) for each sum, with its query's log-sum-exp or delta.
  template <class Use>
  __device__ void with_term(uint32_t n, int which, Use use) const {
    if constexpr (Pass::kOwnsQueries) {
#pragma unroll
      for (int i = 0; i < kSums; ++i) use(i, which == kDelta ? own_terms_[i / 2 % 2].y : own_terms_[i / 2 % 2].x);
    } else {
      with_terms<kSums, /*InOrder=*/false>(Pass::terms(n) + which * kBox * sizeof(float), use);
    }
  }

  template <bool IsFirst>
  __device__ void take_step(uint32_t n, int first_token) {
    // This keeps the compiler from working out all the operands' descriptors ahead of the loop, and spilling them.
    asm volatile("" : "+r"(own_x_.address), "+r"(own_y_.address));
    float scores[kSums], grad_scores[kSums];
    const auto start_scores = [&] {
      Pass::x(n).wait_until_full();
      start_dots</*IsFirst=*/!kWantsX>(scores, own_x_, Pass::x(n).tile());
      turns_.pass();
    };
    turns_.wait();
    if constexpr (!IsFirst) start_adding(n - 1);
    if constexpr (kWantsX) {
      Pass::y(n).wait_until_full();
      start_dots</*IsFirst=*/true>(grad_scores, own_y_, y(n));
    } else {
      start_scores();
    }
    if constexpr (!IsFirst) {
      wait_for_products<1>();
      warp_arrives(Slot{2 * n - 1}.empty());
    }
    if constexpr (kWantsX) {
      start_scores();
      HopperOps::finish_matmuls<1>(grad_scores);
      warp_arrives(Pass::y(n).empty());
      with_term(n, kDelta, [&](int i, float delta) { grad_scores[i] -= delta; });
      HopperOps::finish_matmuls(scores);
    } else {
      Pass::y(n).wait_until_full();
      HopperOps::finish_matmuls(scores);
      warp_arrives(Pass::x(n).empty());
    }
    if (p_.scales.inner > 0) {
#pragma unroll
      for (int i = 0; i < kSums; ++i) {
        scores[i] = fast_tanh(scores[i] * p_.scales.inner);
        if constexpr (kWantsX) grad_scores[i] *= 1 - scores[i] * scores[i];
      }
    }
    mask_outside(scores, runs_, first_token);
    with_term(n, kLogSumExp, [&](int i, float term) {
      scores[i] = fast_exp2(scores[i] * p_.scales.outer - term);
      if constexpr (kWantsX) scores[i] *= grad_scores[i];
    });
    round_to_pieces<T>(weights_, scores);
  }

  const BackwardParams& p_;
  const WalkOf<Pass> walk_;
  const Turns turns_;
  typename Pass::OwnX own_x_;
  typename Pass::OwnY own_y_;
  Piece held_[kHolds ? Pass::kHeldSize / 16 : 1];
  Run runs_[2];
  float2 own_terms_[2];
  float grad_[Pass::kGradSize / 2] = {};
  Piece weights_[kBox / 16];  // p for v's gradient, and otherwise the scores' gradient.
};

template <class T, int Size, int ValueSize, Wanted What>
__global__ void __launch_bounds__(kBlockThreads, 1) wide_backward_kernel(const __grid_constant__ BackwardParams p) {
  using Pass = WidePass<Size, ValueSize, What>;
  if (threadIdx.x == 0) Pass::own_full().init(1);
  if (threadIdx.x < Pass::kSlots) typename Pass::Slot{threadIdx.x}.init(kConsumerWarps);
  specialize_warps([&] { produce<Pass>(p); }, [&](int warpgroup) { Consumer<T, Pass>(p, warpgroup).run(); });
}

template <class T, int Size, int ValueSize, Wanted What>
void launch_pass(const AttentionBackwardArgs& args, Stream stream) {
  using Pass = WidePass<Size, ValueSize, What>;
  const HeadsView& q = args.forward.q;
  const BackwardParams p =
      backward_params(args, Pass::kOwnsQueries ? kKeys : kBox, Pass::kOwnsQueries ? kBox : kKeys, kBox);
  const int blocks = Pass::kOwnsQueries ? p.of_queries.tiles * q.heads : p.key_tiles * p.parts;
  launch_specialized(wide_backward_kernel<T, Size, ValueSize, What>, q.batch * blocks, Pass::kBytes, stream, p);
}

}  // namespace

void launch_wide_backward(const AttentionBackwardArgs& args, Stream stream) {
  dispatch_heads(args.forward, [&]<class T, int Size, int ValueSize>() {
    if constexpr (Size > 128) {
      launch_pass<T, Size, ValueSize, Wanted::kQueries>(args, stream);
      launch_pass<T, Size, ValueSize, Wanted::kKeys>(args, stream);
      launch_pass<T, Size, ValueSize, Wanted::kValues>(args, stream);
    }
  });
}

}  // namespace rhea::kernels::hopper
