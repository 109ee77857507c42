// The codes of MXFP4 and NVFP4: a sign, two bits of exponent and one of mantissa.
//
// At the low end of a 16-bit float's exponent those bits are a tiny number in exact proportion to the code's value, so
// the multiplication by the scale can widen them too. They are stored so that eight instructions bring the four pairs
// of a word there for bfloat16:
//
//   pair 0       lies in place, with its magnitude in bits 6 to 8 of each half and its sign in bit 15;
//   pairs 1, 2   lie as pair 0 would after the word is rotated left by 3 and by 6 bits;
//   pair 3       takes the rest: bits 3, 4 and 0 are its magnitude and bit 1 its sign. One product moves them all.
#pragma once

#include "formats/codec.cuh"

namespace gemmsmith {

template <Type x_type>
struct E2m1 {
  // The values over 2^126 in bfloat16, and over 2^14 in float16.
  GS_DEVICE static uint32_t decode(uint32_t word, int index) {
    constexpr uint32_t kSigns = 0x80008000, kMagnitudes = 0x01C001C0;
    const uint32_t placed = index < 3 ? rotate_right(word, 3 * index) : (word & 0x001B001B) * 0x4108;
    if constexpr (x_type == Type::BF16) return placed & (kSigns | kMagnitudes);
    return (placed & (kSigns | kMagnitudes)) * 9 & (kSigns | kMagnitudes << 3);  // adds a copy three bits on
  }
};

}  // namespace gemmsmith
