#include "rhea/kernels/matrix_step/launch.h"
#include "rhea/kernels/random/rounding.h"

namespace rhea::kernels {
namespace {

template <class Grad, class T>
struct MomentumOp {
  using Slot = MomentumSlot;
  Momentum constant;
  const Momentum* varying;
  const UpdateControl* control;
  float* partials;

  __device__ void operator()(const Slot& slot, const Chunk& chunk) const {
    ChunkPacks<Grad> grads;
    ChunkPacks<float> before;
    chunk.load_all(slot.grad, grads);
    chunk.load_all(slot.momentum, before);
    const bool skip = control->skip != 0;
    const float grad_factor = control->grad_factor;
    Momentum m = constant;
    if (varying != nullptr) m = *varying;
    float squares = 0;
#pragma unroll
    for (int p = 0; p < kChunkPacks; ++p) {
      Floats<kChunkPack> after;
      Floats<kChunkPack> x;
#pragma unroll
      for (int i = 0; i < kChunkPack; ++i) {
        const float grad = grads[p][i] * grad_factor;
        after[i] = m.keep * before[p][i] + m.add * grad;
        x[i] = skip ? 0 : m.of_momentum * after[i] + m.of_gradient * grad;
      }
      const auto rounded = Pack<T, kChunkPack>::rounded(x);
#pragma unroll
      for (int i = 0; i < kChunkPack; ++i) squares += rounded[i] * rounded[i];
      const int64_t index = chunk.pack_index(p);
      store(slot.momentum + index, after, skip ? 0 : chunk.end - index);
      store(static_cast<T*>(slot.out) + index, rounded, chunk.end - index);
    }
    squares = reduce_row(squares);
    if (threadIdx.x == 0) partials[chunk.number] = squares;
  }
};

template <class T>
struct ApplyOp {
  using Slot = DirectionSlot;
  UpdateArgs args;
  float scale;

  __device__ void operator()(const Slot& slot, const Chunk& chunk) const {
    ChunkPacks<float> weights;
    ChunkPacks<T> directions;
    chunk.load_all(slot.target.weight, weights);
    chunk.load_all(slot.direction, directions);
    if (args.control->skip != 0) return;
    const WeightStep<> step(args, slot.target);
#pragma unroll
    for (int p = 0; p < kChunkPacks; ++p) {
      Floats<kChunkPack> scaled;
#pragma unroll
      for (int i = 0; i < kChunkPack; ++i) scaled[i] = scale * directions[p][i];
      step.apply(chunk.pack_index(p), chunk.end - chunk.pack_index(p), weights[p], scaled);
    }
  }
};

struct RoundingOp {
  using Slot = ScaleSlot;
  const UpdateControl* control;

  __device__ void operator()(const Slot& slot, const Chunk& chunk) const {
    ChunkPacks<float> values;
    chunk.load_all(slot.in, values);
#pragma unroll
    for (int p = 0; p < kChunkPacks; ++p) {
      Floats<kChunkPack> rounded;
#pragma unroll
      for (int i = 0; i < kChunkPack; ++i) rounded[i] = round_stochastically(values[p][i], control->step);
      store(static_cast<__nv_bfloat16*>(slot.out) + chunk.pack_index(p), rounded, chunk.end - chunk.pack_index(p));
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

void launch_stochastic_rounding(const ScaleSlot& slot, const UpdateControl* control, Stream stream) {
  launch_multi_tensor(RoundingOp{control}, {&slot, 1}, stream);
}

void launch_apply_directions(std::span<const DirectionSlot> slots, Dtype dtype, float scale, const UpdateArgs& args,
                             Stream stream) {
  dispatch(dtype, [&]<class T>() { launch_multi_tensor(ApplyOp<T>{args, scale}, slots, stream); });
}

}  // namespace rhea::kernels
