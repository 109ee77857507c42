// The epilogue of an FP8 weight gradient in float32. Each warp hands its 16 rows to TMA, a span at a time, to be stored
// or added. No element gets more than one addition, so the order of the tiles cannot change a result.
#pragma once

#include "wgmma/storage.cuh"
#include "wgmma/tma.cuh"

namespace gemmsmith::wgmma {

constexpr int kFloatBoxRows = kAtomRows / kWarpsPerGroup, kFloatBoxCols = kSpanBytes / 4;

// `buffers` are the consumer's store buffers, of which each warp uses its own quarter.
template <class C>
GS_DEVICE void store_floats_by_tma(const WgmmaParams& p, uint32_t buffers, PipelineState<C::store_buffers>& buffer,
                                   const float* acc, const Tile& tile, int atom) {
  using T = Traits<C>;
  static_assert(!C::swap && T::atoms == 1 && C::tile_n % kFloatBoxCols == 0);
  // If ptxas thought that lanes could leave apart, it would take the main loop out of the uniform registers.
  const uint32_t thread = late_thread_index();
  const int first_row = warp::uniform(thread / kWarp) % kWarpsPerGroup * kFloatBoxRows, lane = thread % kWarp;
  const int row = atom * kAtomRows + first_row;
  if (row >= tile.rows || (p.problem.out.accumulate && !tile.k_size)) return;
  const uint32_t place = lane / 4 * kSpanBytes + (lane % 4 / 2 ^ lane / 4) * 16 + lane % 2 * 8;
#pragma unroll
  for (int col = 0; col < C::tile_n; col += kFloatBoxCols, buffer.advance()) {
    const uint32_t box = buffers + buffer.index * T::subtile_bytes + first_row * kSpanBytes;
    wait_for_stores<C::store_buffers - 1>();
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kFloatBoxCols / 2; i += 2)
      store_shared(box + (place ^ i / 4 * 32) + i % 4 / 2 * 8 * kSpanBytes,
                   float2{acc[col / 2 + i], acc[col / 2 + i + 1]});
    fence_async_proxy();
    __syncwarp();
    if (elect_one())
      store_plain_box(p.out, box, {tile.col + col, tile.row + row, tile.group}, p.problem.out.accumulate, p.out_policy);
  }
}

}  // namespace gemmsmith::wgmma
