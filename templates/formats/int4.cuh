// Integers of 4 bits, in two's complement.
#pragma once

#include "formats/codec.cuh"

namespace gemmsmith {

template <Type x_type>
struct Codec<Type::PI4, x_type> {
  GS_DEVICE static uint32_t decode(uint32_t word, int index) { return widen_integers<x_type, 4>(word >> index * 4); }
};

}  // namespace gemmsmith
