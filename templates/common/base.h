// Type traits and integer helpers, which the device and the host tests share.
//
// Two words serve all kernels. A K tile is the tile_k elements of K that a main loop takes at a time. A piece is 16
// contiguous bytes, which one thread loads at once.
#pragma once

#include "common/params.h"
#include "language.h"

namespace gemmsmith {

template <Type type>
constexpr bool kIsHalf = TypeTraits<type>::half;

template <Type type>
constexpr bool kIsFp8 = TypeTraits<type>::fp8;

template <Type type>
constexpr bool kIsPacked = TypeTraits<type>::packed;

template <Type type>
constexpr int kGroupSize = TypeTraits<type>::group_size;

template <Type type>
constexpr bool kIsMicroscaled = kGroupSize<type> > 0;

template <Type type>
constexpr int kBits = TypeTraits<type>::bits;

template <Type type>
constexpr int kBytes = kBits<type> / 8;

// Only the types of x that a GEMM takes have an accumulator.
template <Type x_type>
struct AccumulatorTraits;

template <Type x_type>
  requires(kIsHalf<x_type> || kIsFp8<x_type>)
struct AccumulatorTraits<x_type> {
  using type = float;
};

template <>
struct AccumulatorTraits<Type::I8> {
  using type = int32_t;
};

template <Type x_type>
using AccumulatorOf = typename AccumulatorTraits<x_type>::type;

// min and max, which unlike CUDA's are constexpr and refuse mixed types.
template <class T>
GS_DEVICE constexpr T lesser(T a, T b) {
  return a < b ? a : b;
}

template <class T>
GS_DEVICE constexpr T greater(T a, T b) {
  return a > b ? a : b;
}

template <class T>
GS_DEVICE constexpr T clamp(T value, T low, T high) {
  return lesser(greater(value, low), high);
}

// Unsigned, because it is faster and cannot overflow for sizes below 2^31.
GS_DEVICE constexpr int ceil_div(uint32_t a, uint32_t b) { return (a + b - 1) / b; }

// One count, clamped to [0, limit].
template <class T>
GS_DEVICE T read_count(const Counts& counts, int64_t index, T limit) {
  if (!counts.data) return limit;
  const int64_t at = index * counts.stride;
  const int64_t count = counts.type == Type::I64 ? static_cast<const int64_t*>(counts.data)[at]
                                                 : static_cast<const int32_t*>(counts.data)[at];
  return clamp<int64_t>(count, 0, limit);
}

}  // namespace gemmsmith
