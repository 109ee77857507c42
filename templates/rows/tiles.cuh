// Quantizes matrices in tiles of 128 x 128, as block-scaled weights are stored. A block of threads takes a tile.
#pragma once

#include "rows/kernel.cuh"

namespace gemmsmith::rows {

// `rows_per_count` is the height of one matrix.
template <IsConfig C>
GS_DEVICE void tiles(const RowParams& p) {
  constexpr int kLanes = kScaleBlock / kPack, kRowsAtOnce = kScaleBlock / C::packs;
  const int64_t across = ceil_div(p.width, kScaleBlock), down = ceil_div(int(p.rows_per_count), kScaleBlock);
  Team team(false);
#pragma unroll 1
  for (int64_t tile = blockIdx.x; tile < p.rows / p.rows_per_count * down * across; tile += gridDim.x) {
    const int64_t tile_row = tile / across, matrix_row = tile_row / down * p.rows_per_count;
    const int first = tile_row % down * kScaleBlock + threadIdx.x / kLanes;
    const int col = tile % across * kScaleBlock + threadIdx.x % kLanes * kPack;
    const auto width_of = [&](int i) { return first + i * kRowsAtOnce < p.rows_per_count ? p.width : 0; };
    Floats values[C::packs];
    uint32_t bits = 0;
#pragma unroll
    for (int i = 0; i < C::packs; ++i) {
      values[i] = load_floats<false>(p.in, p.in_type, matrix_row + first + i * kRowsAtOnce, col, width_of(i));
      bits = max(bits, values[i].amax_bits());
    }
    const Divider divide(scale_of<C>(p, team.reduce_max(bits), p.amax_limit));
#pragma unroll
    for (int i = 0; i < C::packs; ++i)
      store_pack<false>(p.out, matrix_row + first + i * kRowsAtOnce, col, width_of(i),
                        Pack<C::out_type>::of([&](int j) { return divide(values[i][j]); }));
    if (threadIdx.x == 0) p.scale[tile_row * p.scale_stride + tile % across * p.scale_block_stride] = divide.divisor;
  }
}

}  // namespace gemmsmith::rows
