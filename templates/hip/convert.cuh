// Conversions, in the FP8 format of the target. templates/cuda/convert.cuh says what each does.
#pragma once

#include "common/fp8.cuh"

namespace gemmsmith {

#ifdef __gfx90a__
constexpr bool kHasFp8 = false;
#else
constexpr bool kHasFp8 = true;
#endif

using HalfPair = VectorOf<_Float16, 2>;

template <Type type>
GS_DEVICE float unpack(uint32_t pair, int half) {
  static_assert(kIsHalf<type>);
  if constexpr (type == Type::BF16) return __uint_as_float(half ? pair & 0xFFFF0000 : pair << 16);
  return __builtin_bit_cast(HalfPair, pair)[half];
}

// In the high half of the word.
GS_DEVICE uint32_t round_to_bf16(float value) {
  const uint32_t bits = __float_as_uint(value);
  return value != value ? 0x7FFF0000 : bits + 0x7FFF + (bits >> 16 & 1);
}

// The instructions turn what is too large into NaN. Comparisons are written so that NaN passes through.
template <Type type>
GS_DEVICE float saturate(float value) {
  return fabsf(value) > kLargest<type> ? copysignf(kLargest<type>, value) : value;
}

// In a sum with 1.5 * 2^23, the last bit of a float32 is worth one.
GS_DEVICE uint32_t round_to_int8(float value) {
  return value != value ? 0 : __float_as_uint(fminf(fmaxf(value, -127.f), 127.f) + 12582912.f) & 0xFF;
}

template <Type type>
GS_DEVICE uint32_t pack(float low, float high) {
  if constexpr (type == Type::BF16) {
    return __byte_perm(round_to_bf16(low), round_to_bf16(high), 0x7632);
  } else if constexpr (type == Type::F16) {
    return __builtin_bit_cast(uint32_t, HalfPair{_Float16(low), _Float16(high)});
  } else if constexpr (type == Type::I8) {
    return round_to_int8(low) | round_to_int8(high) << 8;
  } else if constexpr (!kHasFp8) {
    return encode_fp8<type>(low) | encode_fp8<type>(high) << 8;
  } else if constexpr (type == Type::E4M3) {
    return __builtin_amdgcn_cvt_pk_fp8_f32(saturate<type>(low), saturate<type>(high), 0, false);
  } else {
    static_assert(type == Type::E5M2);
    return __builtin_amdgcn_cvt_pk_bf8_f32(saturate<type>(low), saturate<type>(high), 0, false);
  }
}

// Two floats that the 16-bit type holds exactly.
template <Type type>
GS_DEVICE uint32_t pack_exact(float low, float high) {
  static_assert(kIsHalf<type>);
  if constexpr (type == Type::F16) return pack<type>(low, high);
  return __byte_perm(__float_as_uint(low), __float_as_uint(high), 0x7632);
}

// Four e4m3 values as float16 ones 256 times smaller. Only NaN carries into the fifth bit of the exponent.
GS_DEVICE uint2 spread_e4m3(uint32_t word) {
  constexpr uint32_t kSigns = 0x80808080;
  const uint32_t magnitudes = word & ~kSigns, with_nan = magnitudes | ((magnitudes + 0x01010101) & kSigns);
  const uint32_t high = (word & kSigns) | (with_nan >> 1 & ~kSigns), low = word << 7 & kSigns;
  return {__byte_perm(low, high, 0x5140), __byte_perm(low, high, 0x7362)};
}

// Four 8-bit values as four 16-bit ones, exactly. None comes out subnormal, which matters because an MI200's MFMA reads
// those as zero.
template <Type from, Type to>
GS_DEVICE uint2 widen(uint32_t word) {
  if constexpr (from == Type::I8) {
    const auto byte = [&](int i) { return float(int8_t(word >> 8 * i)); };
    return {pack_exact<to>(byte(0), byte(1)), pack_exact<to>(byte(2), byte(3))};
  } else if constexpr (kHasFp8) {
    static_assert(from == Type::E4M3);
    const auto low = __builtin_amdgcn_cvt_pk_f32_fp8(word, false), high = __builtin_amdgcn_cvt_pk_f32_fp8(word, true);
    return {pack_exact<to>(low[0], low[1]), pack_exact<to>(high[0], high[1])};
  } else {
    static_assert(from == Type::E4M3 || from == Type::E5M2);
    const auto restore = [](uint32_t bits) {
      const HalfPair pair = __builtin_bit_cast(HalfPair, bits) * _Float16(from == Type::E4M3 ? 256 : 1);
      return to == Type::F16 ? __builtin_bit_cast(uint32_t, pair) : pack_exact<to>(pair[0], pair[1]);
    };
    const uint2 halves = from == Type::E4M3 ? spread_e4m3(word) : spread_e5m2(word);
    return {restore(halves.x), restore(halves.y)};
  }
}

}  // namespace gemmsmith
