// The range of FP8, and its conversions in integer arithmetic for GPUs that have no instructions for them.
#pragma once

#include "common/base.h"

namespace gemmsmith {

// Of the 8-bit types that values are quantized to. `mantissa` and `bias` are those of OCP's formats.
template <Type type>
struct Limits;

template <>
struct Limits<Type::E4M3> {
  static constexpr float largest = kFnuz ? 240.f : 448.f;
  static constexpr int mantissa = 3, bias = 7;
};

template <>
struct Limits<Type::E5M2> {
  static constexpr float largest = 57344.f;
  static constexpr int mantissa = 2, bias = 15;
};

template <>
struct Limits<Type::I8> {
  static constexpr float largest = 127.f;
};

template <Type type>
constexpr float kLargest = Limits<type>::largest;

// Rounds to nearest even and saturates.
template <Type type>
GS_DEVICE uint32_t encode_fp8(float value) {
  constexpr int kDropped = 23 - Limits<type>::mantissa;
  constexpr uint32_t kLeastNormal = (128 - Limits<type>::bias) << 23;
  const float magnitude = fminf(fabsf(value), kLargest<type>);
  // In a sum with this power of two, the last bit of a float32 is worth the last bit of the result.
  const uint32_t exponent = greater(__float_as_uint(magnitude) & 0x7F800000, kLeastNormal);
  const uint32_t steps = __float_as_uint(magnitude + __uint_as_float(exponent + (kDropped << 23))) & 0xFF;
  const uint32_t code = ((exponent - kLeastNormal) >> kDropped) + steps;
  return value != value ? 0x7F : code | (__float_as_uint(value) >> 24 & 0x80);
}

// Exactly, in the GPU's own kind of e4m3.
GS_DEVICE float decode_e4m3(uint32_t code) {
  const uint32_t magnitude = code & 0x7F;
  if (kFnuz ? code == 0x80 : magnitude == 0x7F) return __uint_as_float(0x7FC00000);
  const float value = magnitude < 8 ? magnitude * (1.f / 512) : __uint_as_float((magnitude << 20) + (120 << 23));
  return (code & 0x80 ? -value : value) * (kFnuz ? 0.5f : 1.f);
}

// An e5m2 value is the high byte of a float16.
GS_DEVICE uint2 spread_e5m2(uint32_t word) { return {__byte_perm(word, 0, 0x1404), __byte_perm(word, 0, 0x3424)}; }

}  // namespace gemmsmith
