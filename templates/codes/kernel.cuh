// Gathers rows that are already quantized, with their scales. A warp copies a row and never decodes it.
#pragma once

#include "codes/config.h"
#include "codes/params.h"
#include "common/launch.cuh"
#include "common/numeric.cuh"
#include "common/warp.cuh"

namespace gemmsmith::codes {

template <IsConfig C>
GS_DEVICE void copy_row(const uint8_t* from, uint8_t* to, int width) {
  const int pieces = width / 16;
#pragma unroll 1
  for (int first = warp::lane(); first < pieces; first += C::pieces * kWarp) {
    uint4 held[C::pieces];
#pragma unroll
    for (int i = 0; i < C::pieces; ++i)
      held[i] = reinterpret_cast<const uint4*>(from)[lesser(first + i * kWarp, pieces - 1)];
#pragma unroll
    for (int i = 0; i < C::pieces; ++i)
      if (first + i * kWarp < pieces) reinterpret_cast<uint4*>(to)[first + i * kWarp] = held[i];
  }
  if (const int col = pieces * 16 + warp::lane(); col < width) to[col] = from[col];
}

template <IsConfig C>
GS_DEVICE void run(const CodesParams& p) {
  wait_for_previous_kernel();
  start_next_kernel();
  const uint32_t valid = read_count(p.valid, 0, p.rows), warps = blockDim.x / kWarp;
#pragma unroll 1
  for (uint32_t row = blockIdx.x * warps + warp::index(); row < valid; row += gridDim.x * warps) {
    const int token = p.tokens[row];
    const float weight = p.weights ? p.weights[row] : 1.f;
    copy_row<C>(p.x.data + token * p.x.row_bytes, static_cast<uint8_t*>(p.out.data) + row * p.out.row_stride, p.width);
    float* scales = static_cast<float*>(p.out_scale.data) + row * p.out_scale.row_stride;
    for (int block = warp::lane(); block < p.scales; block += kWarp)
      scales[block * p.out_scale.col_stride] = weight * load_value(p.x_scale, offset_of(p.x_scale, token, block), 1.f);
  }
}

}  // namespace gemmsmith::codes
