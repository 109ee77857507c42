// Integers of 8 bits, in two's complement.
#pragma once

#include "formats/codec.cuh"

namespace gemmsmith {

template <Type x_type>
struct Codec<Type::PI8, x_type> {
  GS_DEVICE static uint32_t decode(uint32_t word, int index) { return widen_integers<x_type, 8>(word >> index * 8); }
};

}  // namespace gemmsmith
