#include "rhea/kernels/matrix_step/launch.h"

namespace rhea::kernels {
namespace {

template <class Grad, class T>
struct MomentumOp {
  using Slot = MomentumSlot;
  Momentum constant;
  const Momentum* varying;
  const UpdateControl* control;
  float* partials;

  __device__ void operator()(const Slot& slot, const auto& chunk) const {
    ChunkPacks<Grad> grads;
    chunk.load_all(slot.grad, grads);
    const Stored& momentum = slot.momentum;
    const StoredChunk stored(momentum, chunk);
    const bool skip = control->skip != 0;
    const float grad_factor = control->grad_factor;
    const Rounder round(control->step);
    Momentum m = constant;
    if (varying != nullptr) m = *varying;
    float squares = 0;
#pragma unroll
    for (int p = 0; p < kChunkPacks; ++p) {
      const Floats<kChunkPack> before = stored.packs[p].decode(momentum.storage);
      Floats<kChunkPack> after;
      Floats<kChunkPack> x;
#pragma unroll
      for (int i = 0; i < kChunkPack; ++i) {
        const float grad = grads[p][i] * grad_factor;
        after[i] = m.keep * before[i] + m.add * grad;
        x[i] = skip ? 0 : m.of_momentum * after[i] + m.of_gradient * grad;
      }
      const auto rounded = Pack<T, kChunkPack>::rounded(x);
#pragma unroll
      for (int i = 0; i < kChunkPack; ++i) squares += rounded[i] * rounded[i];
      const int64_t index = chunk.pack_index(p);
      if (!skip) store(momentum, index, chunk.left(p), after, round);
      store(static_cast<T*>(slot.out) + index, rounded, chunk.left(p));
    }
    squares = reduce_row(squares);
    if (threadIdx.x == 0) partials[chunk.number] = squares;
  }
};

template <class T>
struct DecayOp {
  using Slot = MarkedSlot;
  const float* factor;
  const UpdateControl* control;

  __device__ void operator()(const Slot& slot, const auto& chunk) const {
    ChunkPacks<T> marks;
    chunk.load_all(slot.marks, marks);
    uint32_t any = 0;
#pragma unroll
    for (const auto& pack : marks) {
      for (const uint32_t word : pack.words) any |= word;
    }
    if (control->skip != 0 || !__any_sync(~0U, any != 0)) return;  // Rows without a mark cost no access to the state.
    const StoredChunk stored(slot.momentum, chunk);
    const Rounder round(control->step);
#pragma unroll
    for (int p = 0; p < kChunkPacks; ++p) {
      Floats<kChunkPack> values = stored.packs[p].decode(slot.momentum.storage);
#pragma unroll
      for (int i = 0; i < kChunkPack; ++i) values[i] *= __float_as_uint(marks[p][i]) != 0 ? *factor : 1;
      store(slot.momentum, chunk.pack_index(p), chunk.left(p), values, round);
    }
  }
};

template <class T>
struct ApplyOp {
  using Slot = DirectionSlot;
  UpdateArgs args;
  float scale;

  __device__ void operator()(const Slot& slot, const auto& chunk) const {
    const Stored& weight = slot.target.weight;
    const StoredChunk weights(weight, chunk);
    ChunkPacks<T> directions;
    chunk.load_all(slot.direction, directions);
    if (args.control->skip != 0) return;
    const WeightStep<> step(args, slot.target);
#pragma unroll
    for (int p = 0; p < kChunkPacks; ++p) {
      Floats<kChunkPack> scaled;
#pragma unroll
      for (int i = 0; i < kChunkPack; ++i) scaled[i] = scale * directions[p][i];
      step.apply(chunk.pack_index(p), chunk.left(p), weights.packs[p].decode(weight.storage), scaled);
    }
  }
};

}  // namespace

void launch_momentum(std::span<const MomentumSlot> slots, Momentum momentum, const Momentum* varying,
                     const UpdateControl* control, bool bf16_grads, Dtype dtype, float* partials, Stream stream) {
  dispatch_bf16(bf16_grads, [&]<class Grad>() {
    dispatch(dtype, [&]<class T>() {
      launch_multi_tensor(MomentumOp<Grad, T>{momentum, varying, control, partials}, slots, stream);
    });
  });
}

void launch_decay_marked(std::span<const MarkedSlot> slots, Dtype dtype, const float* factor,
                         const UpdateControl* control, Stream stream) {
  dispatch(dtype, [&]<class T>() { launch_multi_tensor(DecayOp<T>{factor, control}, slots, stream); });
}

void launch_apply_directions(std::span<const DirectionSlot> slots, Dtype dtype, float scale, const UpdateArgs& args,
                             Stream stream) {
  dispatch(dtype, [&]<class T>() { launch_multi_tensor(ApplyOp<T>{args, scale}, slots, stream); });
}

}  // namespace rhea::kernels
