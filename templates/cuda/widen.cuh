// FP8 operands as the 16-bit ones that mma.sync takes. No bit is lost, and NaN stays NaN.
#pragma once

#include "convert.cuh"
#include "pairs.cuh"

namespace gemmsmith {

// Ampere has no conversion from e4m3, so its bits are moved to the low end of the wider exponent. That scales every
// value, which is cheaper to undo in the accumulators, and makes NaN a number: the 480 that would follow 448.
template <Type x_type, Type w_type>
class Widening {
 public:
  static constexpr Type kType = x_type == Type::BF16 ? Type::BF16 : Type::F16;
  static constexpr bool kScales = w_type == Type::E4M3 && kType == Type::F16 && !kHasFp8;

  // Four values of x or of w.
  template <Type from>
  GS_DEVICE static uint2 widen(uint32_t word) {
    static_assert(from == Type::E4M3 || from == Type::E5M2);
    if constexpr (from == Type::E4M3 && !kHasFp8) {
      return {move_bits(extend_signs<0>(word)), move_bits(extend_signs<1>(word))};
    } else {
      uint2 halves = spread_e5m2(word);
      if constexpr (from == Type::E4M3)
        asm("{.reg .b16 low, high; mov.b32 {low, high}, %2; cvt.rn.f16x2.e4m3x2 %0, low; cvt.rn.f16x2.e4m3x2 %1, high;}"
            : "=r"(halves.x), "=r"(halves.y)
            : "r"(word));
      if constexpr (kType == Type::F16) return halves;
      const auto convert = [](uint32_t pair) {
        return __byte_perm(__float_as_uint(unpack<Type::F16>(pair, 0)), __float_as_uint(unpack<Type::F16>(pair, 1)),
                           0x7632);
      };
      return {convert(halves.x), convert(halves.y)};
    }
  }

  // The true value of an accumulator of widened values.
  GS_DEVICE static float restore(float acc) {
    if constexpr (!kScales) return acc;
    if constexpr (x_type != Type::E4M3) return acc * 256.f;
    // A Newton step makes the division exact wherever the quotient is, and turns an infinity back into NaN.
    constexpr float kScale = 144 * 144;
    const float rough = acc * (1 / kScale);
    return fmaf(fmaf(rough, -kScale, acc), 1 / kScale, rough);
  }

 private:
  // Bytes 2 * Pair and 2 * Pair + 1, each with its sign extended to 16 bits.
  template <int Pair>
  GS_DEVICE static uint32_t extend_signs(uint32_t word) {
    asm("prmt.b32 %0, %0, 0, %1;" : "+r"(word) : "n"(Pair ? 0xB3A2 : 0x9180));
    return word;
  }

  // A product with 1.125 times a power of two is exact, and can be made to overflow for 480 alone.
  GS_DEVICE static uint32_t move_bits(uint32_t pair) {
    if constexpr (kType == Type::BF16) {
      const uint32_t value = fma_pairs<kType>(pair << 4 & 0x87F087F0, 0x7B807B80, 0);  // times 2^120
      return fma_pairs<kType>(fma_pairs<kType>(value, 0x7B107B10, 0), 0, value);       // zero times infinity is NaN
    }
    const uint32_t small = pair << 7 & 0xBF80BF80;  // over 256
    // Where neither operand can be infinite, infinity may stand for NaN. This is 144 times the value.
    if constexpr (x_type == Type::E4M3) return fma_pairs<kType>(small, 0x78807880, 0);
    return small | ((small + 0x00800080) & 0x40004000);  // only 480 carries into the exponent's fifth bit
  }
};

}  // namespace gemmsmith
