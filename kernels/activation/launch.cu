#include "rhea/kernels/activation/launch.h"
#include "rhea/kernels/activation/unit.cuh"
#include "rhea/kernels/common/cuda.cuh"

namespace rhea::kernels {
namespace {

/// A pack of the gates (`half` 0) or of the ups (1), with its bias.
template <class T>
__device__ Floats<> read_inputs(const ActivationArgs& a, int64_t row, int64_t column, int half) {
  const int64_t width = a.gated ? 2 * a.units : a.units;
  const int64_t place = half * a.units + column;
  const auto x = load(static_cast<const T*>(a.x) + row * width + place, a.units - column);
  Floats<> values;
#pragma unroll
  for (int i = 0; i < kPack; ++i) values[i] = x[i];
  if (const int64_t own = a.biases != nullptr ? a.bias_rows[row] : -1; own >= 0 && own < a.bias_count) {
    const auto bias = load(static_cast<const T*>(a.biases) + own * width + place, a.units - column);
#pragma unroll
    for (int i = 0; i < kPack; ++i) values[i] += bias[i];
  }
  return values;
}

/// Handles one pack. In the backward pass, returns its share of the row weight's gradient.
template <class T, class U, bool Backward>
__device__ float activate_pack(const ActivationArgs& a, int64_t row, int64_t column) {
  const float weight = a.weights != nullptr ? a.weights[row] : 1;
  float grad_weight = 0;
  const int64_t left = a.units - column;
  const int64_t narrow = row * a.units + column;
  const Floats<> gate = read_inputs<T>(a, row, column, 0);
  const Floats<> up = a.gated ? read_inputs<T>(a, row, column, 1) : Floats<>{1, 1, 1, 1, 1, 1, 1, 1};
  T* out = static_cast<T*>(a.out);
  if constexpr (Backward) {
    const auto grad = load(static_cast<const T*>(a.grad) + narrow, left);
    Floats<> grad_gate;
    Floats<> grad_up;
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      const U unit(gate[i], up[i]);
      grad_gate[i] = unit.grad_gate(weight * grad[i]);
      grad_up[i] = unit.grad_up(weight * grad[i]);
      grad_weight += grad[i] * unit.value();
    }
    const int64_t wide = a.gated ? narrow + row * a.units : narrow;
    store(out + wide, grad_gate, left);
    if (a.gated) store(out + wide + a.units, grad_up, left);
  } else {
    Floats<> result;
#pragma unroll
    for (int i = 0; i < kPack; ++i) result[i] = weight * U(gate[i], up[i]).value();
    store(out + narrow, result, left);
  }
  return grad_weight;
}

template <class T, class U, bool Backward>
__global__ void activation_kernel(ActivationArgs a) {
  const int64_t packs = ceil_div(a.units, kPack);
  const int64_t row = global_thread() / packs;
  if (row < a.rows) activate_pack<T, U, Backward>(a, row, (global_thread() - row * packs) * kPack);
}

/// One warp for each row, since the weight's gradient is a sum over it.
template <class T, class U>
__global__ void weighted_backward_kernel(ActivationArgs a) {
  const int64_t row = global_thread() / kWarp;
  if (row >= a.rows) return;
  float sum = 0;
  for (int64_t column = threadIdx.x % kWarp * kPack; column < a.units; column += kWarp * kPack)
    sum += activate_pack<T, U, true>(a, row, column);
  sum = reduce_lanes(sum);
  if (threadIdx.x % kWarp == 0) a.grad_weights[row] = sum;
}

template <class U>
void launch_units(const ActivationArgs& args, Stream stream) {
  dispatch(args.dtype, [&]<class T>() {
    if (args.grad_weights != nullptr)
      return launch(weighted_backward_kernel<T, U>, flat_grid(args.rows * kWarp), stream, args);
    launch(args.grad != nullptr ? activation_kernel<T, U, true> : activation_kernel<T, U, false>,
           flat_grid(args.rows * ceil_div(args.units, kPack)), stream, args);
  });
}

}  // namespace

void launch_activation(const ActivationArgs& args, Stream stream) {
  switch (args.function) {
    case Nonlinearity::kSilu:
      return launch_units<Swiglu>(args, stream);
    case Nonlinearity::kGelu:
      return launch_units<Unit<Nonlinearity::kGelu>>(args, stream);
    case Nonlinearity::kGeluTanh:
      return launch_units<Unit<Nonlinearity::kGeluTanh>>(args, stream);
    case Nonlinearity::kRelu:
      return launch_units<Unit<Nonlinearity::kRelu>>(args, stream);
    case Nonlinearity::kReluSquared:
      return launch_units<Unit<Nonlinearity::kReluSquared>>(args, stream);
    case Nonlinearity::kClampedSilu:
      return launch_units<Unit<Nonlinearity::kClampedSilu>>(args, stream);
  }
}

}  // namespace rhea::kernels
