// Arithmetic on pairs of 16-bit floats. templates/cuda/pairs.cuh says what each function does.
#pragma once

#include "convert.cuh"

namespace gemmsmith {

// Bfloat16 has no such instruction, and goes through float32, in which the product is exact.
template <Type type>
GS_DEVICE uint32_t fma_pairs(uint32_t a, uint32_t b, uint32_t c) {
  static_assert(kIsHalf<type>);
  if constexpr (type == Type::F16) {
    const auto pair = [](uint32_t bits) { return __builtin_bit_cast(HalfPair, bits); };
    return __builtin_bit_cast(uint32_t, __builtin_elementwise_fma(pair(a), pair(b), pair(c)));
  } else {
    // A NaN that comes from bfloat16 has no low bits, and so needs no test.
    const auto rounded = [&](int half) {
      const uint32_t bits = __float_as_uint(fmaf(unpack<type>(a, half), unpack<type>(b, half), unpack<type>(c, half)));
      return bits + 0x7FFF + (bits >> 16 & 1);
    };
    return __byte_perm(rounded(0), rounded(1), 0x7632);
  }
}

// An MI200's MFMA reads subnormal numbers as zero, so there the products are this much larger than they should be.
#ifdef __gfx90a__
constexpr float kLift = 1024;
#else
constexpr float kLift = 1;
#endif

template <Type type>
GS_DEVICE uint32_t exact_products(uint32_t a, uint32_t b) {
  if constexpr (type == Type::F16) {
    return __builtin_bit_cast(uint32_t,
                              __builtin_bit_cast(HalfPair, a) * __builtin_bit_cast(HalfPair, b) * _Float16(kLift));
  } else {
    const auto product = [&](int half) { return unpack<type>(a, half) * unpack<type>(b, half) * kLift; };
    return pack_exact<type>(product(0), product(1));
  }
}

GS_DEVICE void repeat_halves(uint32_t word, uint32_t& low, uint32_t& high) {
  low = __byte_perm(word, 0, 0x1010), high = __byte_perm(word, 0, 0x3232);
}

GS_DEVICE uint32_t and_xor(uint32_t word, uint32_t mask, uint32_t bits) { return (word & mask) ^ bits; }

GS_DEVICE uint32_t rotate_right(uint32_t word, uint32_t bits) { return __builtin_rotateright32(word, bits); }

template <Type type, int Bits>
GS_DEVICE uint32_t widen_integers(uint32_t word) {
  static_assert(kIsHalf<type> && Bits <= 8);
  const auto value = [&](int half) { return float(int32_t(word << (32 - Bits - 16 * half)) >> (32 - Bits)); };
  return pack_exact<type>(value(0), value(1));
}

}  // namespace gemmsmith
