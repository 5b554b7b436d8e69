#pragma once

#include <string_view>

namespace rhea::fuser {

/// What generated kernels are written in. It includes no header, which keeps NVRTC quick.
constexpr std::string_view kPrelude = R"cuda(
using Long = long long;
using Int = int;
using Float = float;
using Double = double;
using Bool = bool;
struct BFloat16 { unsigned short bits; };
struct Half { unsigned short bits; };

// The rows are made up of `Axes` axes, which come from the innermost.
template <int Axes> struct Operand { char* data; Long step, strides[Axes]; };

template <int Axes, int Tensors, int Scalars> struct Args {
  Long rows, columns, sizes[Axes];
  Long tiles, span;  // A block takes `span` columns of its rows.
  Operand<Axes> tensors[Tensors];
  union { Float f; Double d; Long l; Bool b; } scalars[Scalars + 1];
};

#define EACH _Pragma("unroll") for (int i = 0; i < N; ++i)

template <class T> T larger(T a, T b) { return a > b || a != a ? a : b; }
Float larger(Float a, Float b) { Float r; asm("max.NaN.f32 %0, %1, %2;" : "=f"(r) : "f"(a), "f"(b)); return r; }
Float exponential(Float a) { Float r; asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(r) : "f"(a * 1.442695041f)); return r; }
Double exponential(Double a) { return exp(a); }
Float sigmoid(Float a) { Float r; asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(r) : "f"(1 + exponential(-a))); return r; }
Double sigmoid(Double a) { return 1 / (1 + exp(-a)); }
Double normal_cdf(Double a) { return normcdf(a); }
Float normal_cdf(Float a) {  // Abramowitz and Stegun 26.2.17: within 1e-7, in half the instructions of erf.
  Float t;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(t) : "f"(1 + 0.2316419f * abs(a)));
  const Float series = 0.127414796f + t * (-0.142248368f + t * (0.710706871f + t * (-0.726576013f + t * 0.530702714f)));
  const Float tail = t * series * exponential(-0.5f * (a * a));
  return a < 0 ? tail : 1 - tail;
}
template <class T> T lowest() { return T(__int_as_float(0xff800000)); }
template <> Long lowest() { return -0x7fffffffffffffffLL - 1; }

template <class S> S widen(S x) { return x; }
Long widen(Int x) { return x; }
Float widen(BFloat16 x) { return __uint_as_float(unsigned(x.bits) << 16); }
Float widen(Half x) { Float r; asm("cvt.f32.f16 %0, %1;" : "=f"(r) : "h"(x.bits)); return r; }

// Eight values as they lie in memory. Converting only on use lets all loads be in flight at once.
template <class S> struct alignas(sizeof(S) == 1 ? 8 : 16) Pack {
  S values[8];
  auto get(int i) const { return widen(values[i]); }
  template <class T> void set(int i, T a, T b) { values[i] = S(a); values[i + 1] = S(b); }
};
template <> struct alignas(16) Pack<BFloat16> {
  unsigned words[4];
  Float get(int i) const { return __uint_as_float(i % 2 == 0 ? words[i / 2] << 16 : words[i / 2] & 0xffff0000u); }
  void set(int i, Float a, Float b) { asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(words[i / 2]) : "f"(b), "f"(a)); }
};
template <> struct alignas(16) Pack<Half> {
  unsigned words[4];
  Float get(int i) const { return widen(Half{(unsigned short)(words[i / 2] >> i % 2 * 16)}); }
  void set(int i, Float a, Float b) { asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(words[i / 2]) : "f"(b), "f"(a)); }
};

template <class S> struct Packs {
  Pack<S> packs[2];
  auto operator[](int i) const { return packs[i / 8].get(i % 8); }
};

template <class T> struct Same {
  T value;
  T operator[](int) const { return value; }
};

template <class S, class T> void put(S* to, T value) { *to = S(value); }
template <class T> void put(BFloat16* to, T value) { asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(to->bits) : "f"(Float(value))); }
template <class T> void put(Half* to, T value) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(to->bits) : "f"(Float(value))); }

// One row, and a thread's columns in it: two packs for `fast`, or one column at a time for `general`.
template <int Axes> struct Row {
  unsigned index[Axes], column, end;
  bool exists;

  template <class A> Row(const A& a, unsigned row, unsigned start, unsigned per_thread) {
    exists = row < unsigned(a.rows);
    row = exists ? row : 0;
    _Pragma("unroll") for (int axis = 0; axis < Axes - 1; ++axis) {
      index[axis] = row % unsigned(a.sizes[axis]);
      row /= unsigned(a.sizes[axis]);
    }
    index[Axes - 1] = row;
    column = start + threadIdx.x * per_thread;
    end = exists ? min(unsigned(a.columns), start + unsigned(a.span)) : 0;
  }

  template <class S> S* of(const Operand<Axes>& t) const {
    Long offset = 0;
    _Pragma("unroll") for (int axis = 0; axis < Axes; ++axis) offset += index[axis] * t.strides[axis];
    return (S*)t.data + offset;
  }
  unsigned pack(int p) const { return column + p * blockDim.x * 8; }
  bool has(int p) const { return pack(p) < end; }

  // A pack beyond the row reads the row's first, so that no load waits behind a branch.
  template <class S> Pack<S>* place(const Operand<Axes>& t, int p) const { return (Pack<S>*)(of<S>(t) + (has(p) ? pack(p) : 0)); }
  template <class S> Packs<S> load_fast(const Operand<Axes>& t) const { return {*place<S>(t, 0), *place<S>(t, 1)}; }
  template <class S> void prefetch(const Operand<Axes>& t) const {
    asm volatile("prefetch.global.L2 [%0]; prefetch.global.L2 [%1];" :: "l"(place<S>(t, 0)), "l"(place<S>(t, 1)));
  }
  template <class S, class V> void store_fast(const Operand<Axes>& t, const V& v) const {
    _Pragma("unroll") for (int p = 0; p < 2; ++p) {
      Pack<S> x;
      _Pragma("unroll") for (int i = 0; i < 8; i += 2) x.set(i, v[8 * p + i], v[8 * p + i + 1]);
      if (has(p)) *place<S>(t, p) = x;
    }
  }
  template <class T, class V, class F> T fold_fast(T total, const V& v, F combine) const {
    _Pragma("unroll") for (int p = 0; p < 2; ++p) {
      T part = v[8 * p];
      _Pragma("unroll") for (int i = 1; i < 8; ++i) part = combine(part, v[8 * p + i]);
      total = has(p) ? combine(total, part) : total;
    }
    return total;
  }

  template <class S> auto load_general(const Operand<Axes>& t) const {
    return Same<decltype(widen(S()))>{widen(of<S>(t)[column * t.step])};
  }
  template <class S, class V> void store_general(const Operand<Axes>& t, const V& v) const { put(of<S>(t) + column * t.step, v[0]); }
  template <class T, class V, class F> T fold_general(T total, const V& v, F combine) const { return combine(total, v[0]); }
};

// Over the threads of a row. Rounds take turns with the halves of `shared`, so one barrier is enough.
template <class T, class F> T reduce(T value, T nothing, T (&shared)[2][16], int round, F combine) {
  if (blockDim.x <= 32) {
    _Pragma("unroll 1") for (unsigned step = 1; step < blockDim.x; step *= 2) value = combine(value, __shfl_xor_sync(~0u, value, step));
    return value;
  }
  _Pragma("unroll") for (int step = 1; step < 32; step *= 2) value = combine(value, __shfl_xor_sync(~0u, value, step));
  const unsigned warps = blockDim.x / 32;
  T* partials = shared[round % 2] + threadIdx.y * warps;
  if (threadIdx.x % 32 == 0) partials[threadIdx.x / 32] = value;
  __syncthreads();
  value = threadIdx.x % 16 < warps ? partials[threadIdx.x % 16] : nothing;
  _Pragma("unroll") for (int step = 1; step < 16; step *= 2) value = combine(value, __shfl_xor_sync(~0u, value, step));
  return value;
}
)cuda";

}  // namespace rhea::fuser
