// E2m1 codes with an e4m3 scale for each 16. It is stored as an unsigned e5m3, in which none is subnormal, and the
// weights come out 128 times too small. The scale of the row makes up for that, and holds the global scale.
#pragma once

#include "formats/e2m1.cuh"

namespace gemmsmith {

template <Type x_type>
struct Codec<Type::NVFP4, x_type> : E2m1<x_type> {
  GS_DEVICE static uint32_t scales(uint32_t word, uint32_t byte) {
    if constexpr (x_type == Type::BF16) return and_xor(rotate_right(word, 8 * byte - 4), 0x0FF00FF0, 0x70007000);
    return rotate_right(word, 8 * byte - 7) & 0x7F807F80;
  }
};

}  // namespace gemmsmith
