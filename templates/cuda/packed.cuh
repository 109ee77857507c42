// Weight-only formats as the 16-bit operands that the matrix instructions take.
//
// A row is cut into pieces of 16 bytes. Pair j of word p of a piece holds its elements 8j + 2p and 8j + 2p + 1, one in
// each half of the word, j codes from the low end. So a word is just what ldmatrix gives a lane for its fragments, and
// one mask extracts a pair. Integer codes are in two's complement, and no FP8 code is NaN.
#pragma once

#include "convert.cuh"

namespace gemmsmith {

template <Type x_type, Type w_type>
class Packed {
 public:
  static constexpr int kPairs = 16 / kBits<w_type>;  // in a word

  // `both` holds the group's scale below its offset.
  GS_DEVICE explicit Packed(uint32_t both) {
    // Written so, it folds into the operands of the multiplication.
    asm("{.reg .b16 s, z; mov.b32 {s, z}, %2; mov.b32 %0, {s, s}; mov.b32 %1, {z, z};}"
        : "=r"(scale_), "=r"(offset_)
        : "r"(both));
  }

  // code * scale + offset, rounded once.
  GS_DEVICE uint32_t pair(uint32_t word, int index) const {
    return fma_pairs<x_type>(codes(word, index), scale_, offset_);
  }

  // The codes alone, which are exact.
  GS_DEVICE static uint32_t codes(uint32_t word, int index) {
    const uint32_t low = word >> index * kBits<w_type>;
    if constexpr (w_type == Type::PE4M3) {
      // The bits move to the low end of the wider exponent, and a power of two makes up for its bias.
      const uint32_t high = index ? word : word << 8;
      const uint32_t small = insert(high >> (kBrain ? 4 : 1), kBrain ? 0x07F007F0 : 0x3F803F80, high & 0x80008000);
      return fma_pairs<x_type>(small, kBrain ? 0x7B807B80 : 0x5C005C00, 0);
    } else if constexpr (w_type == Type::PI8 && kBrain) {
      // Seven bits fill the mantissa, and the sign bit makes what is subtracted 256 and not 128.
      return fma_pairs<x_type>(insert(low, 0x00800080, kWhole), kMinusOne, insert(low, 0x007F007F, kWhole));
    } else {
      constexpr uint32_t kSign = 0x00010001 << (kBits<w_type> - 1), kMask = 2 * kSign - 0x00010001;
      return fma_pairs<x_type>(kWhole | kSign, kMinusOne, insert(low, kMask, kWhole | kSign));
    }
  }

 private:
  static constexpr bool kBrain = x_type == Type::BF16;
  static constexpr uint32_t kMinusOne = kBrain ? 0xBF80BF80 : 0xBC00BC00;
  static constexpr uint32_t kWhole = kBrain ? 0x43004300 : 0x64006400;  // from here on the last bit is worth one

  // (word & mask) ^ bits. The compiler would make two instructions of it.
  GS_DEVICE static uint32_t insert(uint32_t word, uint32_t mask, uint32_t bits) {
    asm("lop3.b32 %0, %0, %1, %2, 0x6A;" : "+r"(word) : "r"(mask), "r"(bits));
    return word;
  }

  uint32_t scale_, offset_;
};

}  // namespace gemmsmith
