// How a subtile in 16 bits passes through shared memory, where it turns from fragments into rows.
#pragma once

#include "common/numeric.cuh"
#include "wgmma/storage.cuh"

namespace gemmsmith::wgmma {

// Writes a subtile as rows of the output: swizzled rows of 128 bytes, or tight ones in a tail.
template <class C, Type type>
GS_DEVICE void subtile_to_shared(uint32_t buffer, const float4 (&values)[8], int fragments, bool tail) {
  const uint32_t thread = Traits<C>::shares_scales ? late_thread_index() : threadIdx.x;  // it has no spare registers
  const int lane = thread % kWarp, warp = thread / kWarp % kWarpsPerGroup;
#pragma unroll
  for (int i = 0; i < fragments; ++i) {
    const uint32_t upper = pack<type>(values[i].x, values[i].y), lower = pack<type>(values[i].z, values[i].w);
    const int row = C::swap ? 8 * i + lane % 8 : warp * 16 + lane % 16;
    const int piece = C::swap ? warp * 2 + lane / 8 % 2 : i;
    const uint32_t to = buffer + (tail ? row * fragments + piece : row * 8 + (piece ^ lane % 8)) * 16;
    if constexpr (C::swap) {
      asm volatile("stmatrix.sync.aligned.m8n8.x2.trans.shared.b16 [%0], {%1, %2};" ::"r"(to), "r"(upper), "r"(lower));
    } else {
      asm volatile("stmatrix.sync.aligned.m8n8.x2.shared.b16 [%0], {%1, %2};" ::"r"(to), "r"(upper), "r"(lower));
    }
  }
}

// Reads a piece of a swizzled row back.
GS_DEVICE uint4 load_piece(uint32_t buffer, int row, int piece) {
  const float4 v = load_shared(buffer + (row * 8 + (piece ^ row % 8)) * 16);
  return {__float_as_uint(v.x), __float_as_uint(v.y), __float_as_uint(v.z), __float_as_uint(v.w)};
}

}  // namespace gemmsmith::wgmma
