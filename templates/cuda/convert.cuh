// Conversions in PTX; CUDA's own half and FP8 headers would double the compile time.
#pragma once

#include "common/fp8.cuh"

namespace gemmsmith {

constexpr bool kHasFp8 = __CUDA_ARCH__ >= 890;

// One of the two 16-bit values in a word.
template <Type type>
GS_DEVICE float unpack(uint32_t pair, int half) {
  static_assert(kIsHalf<type>);
  if constexpr (type == Type::BF16) return __uint_as_float(half ? pair & 0xFFFF0000 : pair << 16);
  float value;
  if (half) {
    asm("{.reg .b16 low, high; mov.b32 {low, high}, %1; cvt.f32.f16 %0, high;}" : "=f"(value) : "r"(pair));
  } else {
    asm("{.reg .b16 low, high; mov.b32 {low, high}, %1; cvt.f32.f16 %0, low;}" : "=f"(value) : "r"(pair));
  }
  return value;
}

GS_DEVICE uint32_t round_to_int8(float value) {
  uint32_t code;
  asm("{.reg .f32 v; max.NaN.f32 v, %1, 0fC2FE0000; cvt.rni.sat.s8.f32 %0, v;}" : "=r"(code) : "f"(value));
  return code;
}

// Rounds two values to nearest even. Those of 8 bits saturate, and fill the low half of the word. Int8 stops at -127,
// and its NaN is zero.
template <Type type>
GS_DEVICE uint32_t pack(float low, float high) {
  if constexpr (type == Type::I8) {
    return __byte_perm(round_to_int8(low), round_to_int8(high), 0x40) & 0xFFFF;
  } else if constexpr (kIsFp8<type> && !kHasFp8) {
    return encode_fp8<type>(low) | encode_fp8<type>(high) << 8;
  } else if constexpr (kIsFp8<type>) {
    static_assert(type == Type::E4M3 || type == Type::E5M2);
    uint16_t pair;
    if constexpr (type == Type::E4M3) asm("cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;" : "=h"(pair) : "f"(low), "f"(high));
    if constexpr (type == Type::E5M2) asm("cvt.rn.satfinite.e5m2x2.f32 %0, %2, %1;" : "=h"(pair) : "f"(low), "f"(high));
    return pair;
  } else {
    static_assert(kIsHalf<type>);
    uint32_t pair;
    if constexpr (type == Type::BF16) asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
    if constexpr (type == Type::F16) asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
    return pair;
  }
}

}  // namespace gemmsmith
