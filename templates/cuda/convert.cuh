// Conversions in PTX; CUDA's own half and FP8 headers would double the compile time.
#pragma once

#include "common/fp8.cuh"

namespace gemmsmith {

constexpr bool kHasFp8 = __CUDA_ARCH__ >= 890;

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
  if constexpr (kBytes<type> == 1 && !kHasFp8) {
    return encode_fp8<type>(low) | encode_fp8<type>(high) << 8;
  } else if constexpr (kBytes<type> == 1) {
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

GS_DEVICE uint32_t fma_bf16(uint32_t a, uint32_t b, uint32_t c) {
  asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

// Bytes 2 * Pair and 2 * Pair + 1 of a word, each with its sign extended to 16 bits.
template <int Pair>
GS_DEVICE uint32_t extend_signs(uint32_t word) {
  asm("prmt.b32 %0, %0, 0, %1;" : "+r"(word) : "n"(Pair ? 0xB3A2 : 0x9180));
  return word;
}

// Two e4m3 values with extended signs. Their bits move to the low end of the wider exponent.
template <Type to>
GS_DEVICE uint32_t from_e4m3(uint32_t extended) {
  if constexpr (to == Type::F16) {
    const uint32_t small = extended << 7 & 0xBF80BF80;
    return small | ((small + 0x00800080) & 0x40004000);  // only NaN carries into the exponent's fifth bit
  } else {
    const uint32_t value = fma_bf16(extended << 4 & 0x87F087F0, 0x7B807B80, 0);  // times 2^120
    // NaN has become 480, the only value that overflows when multiplied by 1.125 * 2^119.
    return fma_bf16(fma_bf16(value, 0x7B107B10, 0), 0, value);
  }
}

// How many times too small the results of `widen` are. It is cheaper to correct the sums than each value.
template <Type from, Type to>
constexpr float kShrunk = from == Type::E4M3 && to == Type::F16 && !kHasFp8 ? 256.f : 1.f;

// Four FP8 values as four 16-bit ones, exactly.
template <Type from, Type to>
GS_DEVICE uint2 widen(uint32_t word) {
  if constexpr (from == Type::E4M3 && !kHasFp8) {
    return {from_e4m3<to>(extend_signs<0>(word)), from_e4m3<to>(extend_signs<1>(word))};
  } else {
    uint2 halves = spread_e5m2(word);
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
}

}  // namespace gemmsmith
