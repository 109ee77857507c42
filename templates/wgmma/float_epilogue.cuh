// The way out to a result that TMA cannot write: raw float32 sums pass through shared memory, and threads store them.
#pragma once

#include "common/output.cuh"
#include "wgmma/epilogue.cuh"

namespace gemmsmith::wgmma {

// Scales and stores four columns of the tile, in every `step`-th row of [row, end). `sum_of(row)` gives their sums.
template <class C, class Quad>
GS_DEVICE void finish_rows(const Problem& p, const Tile& tile, const Factors<C>& f, int row, int end, int step, int col,
                           Quad sum_of) {
  const int valid = lesser(C::tile_n, p.n - tile.col) - col;
  if (valid <= 0) return;
  const float4 w = *reinterpret_cast<const float4*>(f.w_scale + col),
               b = *reinterpret_cast<const float4*>(f.bias + col);
  int64_t at = position(p.out, tile.group, tile.row + row, tile.col + col);
#pragma unroll 1
  for (; row < end; row += step, at += step * p.out.row_stride) {
    const float x = f.x_scale[row];
    const float4 s = sum_of(row);
    store(p.out, at,
          {scaled(s.x, x, w.x, b.x), scaled(s.y, x, w.y, b.y), scaled(s.z, x, w.z, b.z), scaled(s.w, x, w.w, b.w)},
          valid);
  }
}

// A chunk lies in two store buffers as 64 output rows, whose quads are swizzled.
GS_DEVICE uint32_t float_offset(int row, int col) { return (row * kSlab + (col ^ row % 8 * 4)) * 4; }

template <class C>
GS_DEVICE void stage_floats(uint32_t buffer, const typename Shape<C>::Sum* sums, int chunk) {
#pragma unroll
  for (int i = 0; i < lesser(32, Shape<C>::b_rows / 2 - chunk * 32); ++i) {
    // Steps of 8 rows leave the swizzle as it is, which saves address registers.
    const int a = fragment_row() + i % 4 / 2 * 8, b = fragment_col() + i % 2;
    const uint32_t at = C::swap ? float_offset(b, a) + float_offset(i / 4 * 8, 0) : float_offset(a, b + i / 4 * 8);
    store_shared(buffer + at, float(sums[chunk * 32 + i]));
  }
}

template <class C>
GS_DEVICE void store_anywhere(const Problem& p, Shared<C>& shared, const typename Shape<C>::Sums& sums,
                              const Tile& tile, const Factors<C>& factors, int consumer, int first_slab) {
  using S = Shape<C>;
  const uint32_t buffer = shared.staging(consumer);
#pragma unroll 1
  for (int turn = 0; turn < S::slabs * S::chunks; ++turn) {
    const int a = (first_slab + turn / S::chunks) * kSlab, b = turn % S::chunks * kSlab;
    const int first_row = C::swap ? b : a, first_col = C::swap ? a : b, col = threadIdx.x % 16 * 4;
    if (first_row >= tile.rows) continue;
#pragma unroll
    for (int i = 0; i < S::slabs * S::chunks; ++i)
      if (i == turn) stage_floats<C>(buffer, sums[i / S::chunks], i % S::chunks);
    sync_threads(1 + consumer, kWarpGroup);
    finish_rows(p, tile, factors, first_row + threadIdx.x % kWarpGroup / 16, lesser(first_row + kSlab, tile.rows),
                kWarpGroup / 16, first_col + col,
                [&](uint32_t row) { return load_shared(buffer + float_offset(row % kSlab, col)); });
    sync_threads(1 + consumer, kWarpGroup);
  }
}

}  // namespace gemmsmith::wgmma
