// The matrix instruction for packed weights, which are first widened to x's type.
#pragma once

#include "formats/dequantizer.cuh"
#include "mfma.cuh"

namespace gemmsmith {

template <Type x_type, Type w_type>
  requires kIsPacked<w_type>
struct Mfma<x_type, w_type> : Mfma<x_type, x_type> {
  GS_DEVICE static float restore(float acc) { return kIsMicroscaled<w_type> ? acc / kLift : acc; }
};

}  // namespace gemmsmith
