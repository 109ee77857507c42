// E2m1 codes with a power of two for each 32. Its exponent is stored so that the largest of a row is 254, and the
// scale of the row makes up for that. 255 is infinity, which has codes of zero and so gives NaN.
#pragma once

#include "formats/e2m1.cuh"

namespace gemmsmith {

template <Type x_type>
struct Codec<Type::MXFP4, x_type> : E2m1<x_type> {
  GS_DEVICE static uint32_t scales(uint32_t word, uint32_t byte) {
    if constexpr (x_type == Type::BF16) return rotate_right(word, 8 * byte - 7) & 0x7F807F80;
    // Float16 takes the low five bits. An exponent under 224 has codes of zero, and must only not become infinite.
    word &= 0xFEFEFEFE | (word >> 5 & word >> 6 & word >> 7);
    return rotate_right(word, 8 * byte - 10) & 0x7C007C00;
  }
};

}  // namespace gemmsmith
