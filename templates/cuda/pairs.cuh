// Arithmetic on pairs: two 16-bit floats in one 32-bit word.
#pragma once

#include "common/base.h"

namespace gemmsmith {

// a * b + c, for both values of each word.
template <Type type>
GS_DEVICE uint32_t fma_pairs(uint32_t a, uint32_t b, uint32_t c) {
  static_assert(kIsHalf<type>);
  if constexpr (type == Type::BF16) asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  if constexpr (type == Type::F16) asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

// a * b, where the type holds that exactly.
template <Type type>
GS_DEVICE uint32_t exact_products(uint32_t a, uint32_t b) {
  return fma_pairs<type>(a, b, 0x80008000);
}

// Each half of `word` twice. Written so, it folds into the operands of a multiplication.
GS_DEVICE void repeat_halves(uint32_t word, uint32_t& low, uint32_t& high) {
  asm("{.reg .b16 s, z; mov.b32 {s, z}, %2; mov.b32 %0, {s, s}; mov.b32 %1, {z, z};}"
      : "=r"(low), "=r"(high)
      : "r"(word));
}

// By `bits` modulo 32.
GS_DEVICE uint32_t rotate_right(uint32_t word, uint32_t bits) { return __funnelshift_r(word, word, bits); }

// (word & mask) ^ bits. The compiler would make two instructions of it.
GS_DEVICE uint32_t and_xor(uint32_t word, uint32_t mask, uint32_t bits) {
  asm("lop3.b32 %0, %0, %1, %2, 0x6A;" : "+r"(word) : "r"(mask), "r"(bits));
  return word;
}

// The signed integers in the low `Bits` bits of each half of `word`, as a pair. It is exact.
template <Type type, int Bits>
GS_DEVICE uint32_t widen_integers(uint32_t word) {
  static_assert(kIsHalf<type> && Bits <= 8);
  constexpr bool kBf16 = type == Type::BF16;
  constexpr uint32_t kMinusOne = kBf16 ? 0xBF80BF80 : 0xBC00BC00;
  constexpr uint32_t kMagic = kBf16 ? 0x43004300 : 0x64006400;  // from this number on, the last bit is worth one
  if constexpr (Bits == 8 && kBf16) {
    // Seven bits fill the mantissa, and the sign bit makes what is subtracted 256 and not 128.
    return fma_pairs<type>(and_xor(word, 0x00800080, kMagic), kMinusOne, and_xor(word, 0x007F007F, kMagic));
  } else {
    constexpr uint32_t kSign = 0x00010001 << (Bits - 1), kMask = 2 * kSign - 0x00010001;
    return fma_pairs<type>(kMagic | kSign, kMinusOne, and_xor(word, kMask, kMagic | kSign));
  }
}

}  // namespace gemmsmith
