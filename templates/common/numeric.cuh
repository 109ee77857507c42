// Conversions in PTX; CUDA's own half and FP8 headers would double the compile time.
#pragma once

#include "common/base.h"

namespace gemmsmith {

template <Type type>
constexpr float kLargest = type == Type::E4M3 ? 448.f : 57344.f;

// One of the two 16-bit values in a word.
template <Type type>
GS_DEVICE float unpack(uint32_t pair, int half) {
  if constexpr (type == Type::BF16) return __uint_as_float(half ? pair & 0xFFFF0000 : pair << 16);
  float value;
  if (half) {
    asm("{.reg .b16 low, high; mov.b32 {low, high}, %1; cvt.f32.f16 %0, high;}" : "=f"(value) : "r"(pair));
  } else {
    asm("{.reg .b16 low, high; mov.b32 {low, high}, %1; cvt.f32.f16 %0, low;}" : "=f"(value) : "r"(pair));
  }
  return value;
}

// Rounds two values to nearest even. FP8 saturates, and fills the low half of the word.
template <Type type>
GS_DEVICE uint32_t pack(float low, float high) {
  if constexpr (kBytes<type> == 1) {
    uint16_t pair;
    if constexpr (type == Type::E4M3) asm("cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;" : "=h"(pair) : "f"(low), "f"(high));
    if constexpr (type == Type::E5M2) asm("cvt.rn.satfinite.e5m2x2.f32 %0, %2, %1;" : "=h"(pair) : "f"(low), "f"(high));
    return pair;
  } else {
    uint32_t pair;
    if constexpr (type == Type::BF16) asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
    if constexpr (type == Type::F16) asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
    return pair;
  }
}

GS_DEVICE uint32_t pack(Type type, float low, float high) {
  return type == Type::BF16 ? pack<Type::BF16>(low, high) : pack<Type::F16>(low, high);
}

// Four FP8 values as four 16-bit ones, exactly.
template <Type from, Type to>
GS_DEVICE uint2 widen(uint32_t word) {
  uint2 halves = {__byte_perm(word, 0, 0x1404), __byte_perm(word, 0, 0x3424)};  // e5m2 is the high byte of a float16
  if constexpr (from == Type::E4M3)
    asm("{.reg .b16 low, high; mov.b32 {low, high}, %2; cvt.rn.f16x2.e4m3x2 %0, low; cvt.rn.f16x2.e4m3x2 %1, high;}"
        : "=r"(halves.x), "=r"(halves.y)
        : "r"(word));
  if constexpr (to == Type::F16) return halves;
  const auto convert = [](uint32_t pair) {
    return __byte_perm(__float_as_uint(unpack<Type::F16>(pair, 0)), __float_as_uint(unpack<Type::F16>(pair, 1)),
                       0x7632);
  };
  return {convert(halves.x), convert(halves.y)};
}

// Loading and decoding are apart, so that other work can hide the load.
GS_DEVICE uint32_t load_bits(const Vector& vector, int64_t at) {
  if (!vector.data) return 0;
  return vector.type == Type::F32 ? static_cast<const uint32_t*>(vector.data)[at]
                                  : static_cast<const uint16_t*>(vector.data)[at];
}

GS_DEVICE float decode(const Vector& vector, uint32_t bits, float absent) {
  if (!vector.data) return absent;
  if (vector.type == Type::F32) return __uint_as_float(bits);
  return vector.type == Type::BF16 ? unpack<Type::BF16>(bits, 0) : unpack<Type::F16>(bits, 0);
}

GS_DEVICE float load_value(const Vector& vector, int64_t at, float absent) {
  return decode(vector, load_bits(vector, at), absent);
}

GS_DEVICE int64_t position(const Vector& vector, int group, int64_t index) {
  return group * vector.group_stride + index * vector.stride;
}

// Every kernel applies its factors in this order.
GS_DEVICE float scaled(float sum, float x_scale, float w_scale, float bias) {
  return fmaf(sum * x_scale, w_scale, bias);
}

}  // namespace gemmsmith
