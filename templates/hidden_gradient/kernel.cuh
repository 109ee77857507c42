// The step between an expert's two backward products. A warp passes once over a row and gives the gradient of the
// pre-activation, the weighted hidden row and the gradient of the routing weight.
#pragma once

#include "common/warp.cuh"
#include "hidden_gradient/config.h"
#include "hidden_gradient/pack.cuh"

namespace gemmsmith::hidden_gradient {

template <IsConfig C>
GS_DEVICE void run(const HiddenGradientParams& p) {
  const int64_t valid_rows = read_count(p.valid, 0, p.rows), warps = blockDim.x / kWarp;
#pragma unroll 1
  for (int64_t row = blockIdx.x * warps + warp::index(); row < p.rows; row += gridDim.x * warps) {
    const bool valid = row < valid_rows;
    const float weight = valid ? load_value(p.weights, row * p.weights.stride, 1.f) : 0.f;
    float d_weight = 0.f;
#pragma unroll 1
    for (int col = warp::lane() * kPack; col < p.inner; col += kWarp * kPack)
      d_weight += differentiate<C::aligned>(p, p.preactivation.type, row, col,
                                            load_inputs<C::aligned>(p, row, col, valid), weight);
#pragma unroll
    for (int bit = 1; bit < kWarp; bit *= 2) d_weight += warp::shuffle_xor(d_weight, bit);
    if (warp::lane() == 0 && p.d_weights) p.d_weights[row] = d_weight;
  }
}

}  // namespace gemmsmith::hidden_gradient
