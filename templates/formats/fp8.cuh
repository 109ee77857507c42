// FP8 codes in e4m3, none of which is NaN.
#pragma once

#include "formats/codec.cuh"

namespace gemmsmith {

template <Type x_type>
struct Codec<Type::PE4M3, x_type> {
  // The bits move to the low end of the wider exponent, and a power of two makes up for its bias.
  GS_DEVICE static uint32_t decode(uint32_t word, int index) {
    constexpr bool kBf16 = x_type == Type::BF16;
    const uint32_t high = index ? word : word << 8;
    const uint32_t small = and_xor(high >> (kBf16 ? 4 : 1), kBf16 ? 0x07F007F0 : 0x3F803F80, high & 0x80008000);
    return fma_pairs<x_type>(small, kBf16 ? 0x7B807B80 : 0x5C005C00, 0);
  }
};

}  // namespace gemmsmith
