// Integer helpers that the device and the host tests share.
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
constexpr int kBits = TypeTraits<type>::bits;

template <Type type>
constexpr int kBytes = kBits<type> / 8;

// What products of this type are summed in. The types of x that a GEMM takes have one.
template <Type type>
struct Accumulator;

template <Type type>
  requires(kIsHalf<type> || kIsFp8<type>)
struct Accumulator<type> {
  using Sum = float;
};

template <>
struct Accumulator<Type::I8> {
  using Sum = int32_t;
};

template <Type x_type>
using SumOf = typename Accumulator<x_type>::Sum;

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
