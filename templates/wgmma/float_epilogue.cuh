// The epilogue for a result that TMA cannot store: raw accumulators pass through shared memory, and threads store them.
#pragma once

#include "common/output.cuh"
#include "wgmma/storage.cuh"

namespace gemmsmith::wgmma {

// Scales and stores four columns of the tile, in every `step`-th row of [row, end). `acc_of(row)` gives their
// accumulators.
template <class C, class AccOf>
GS_DEVICE void store_rows(const Problem& p, const Tile& tile, const ScaleBias<C>& scale_bias, int row, int end,
                          int step, int col, AccOf acc_of) {
  const int valid = lesser(C::tile_n, p.n - tile.col) - col;
  if (valid <= 0) return;
  const float4 w = *reinterpret_cast<const float4*>(scale_bias.w_scale + col),
               b = *reinterpret_cast<const float4*>(scale_bias.bias + col);
  int64_t at = offset_of(p.out, tile.group, tile.row + row, tile.col + col);
#pragma unroll 1
  for (; row < end; row += step, at += step * p.out.row_stride) {
    const float x = scale_bias.x_scale[row];
    const float4 s = acc_of(row);
    store(p.out, at,
          {scaled<C>(p.out, s.x, x, w.x, b.x), scaled<C>(p.out, s.y, x, w.y, b.y), scaled<C>(p.out, s.z, x, w.z, b.z),
           scaled<C>(p.out, s.w, x, w.w, b.w)},
          valid);
  }
}

// The output rows of a subtile that pass at once. Two store buffers hold all of them, and one holds those of two warps.
template <class C>
constexpr int kFloatRows = C::store_buffers > 1 ? kSubtile : kSubtile / 2;

// Their pieces are swizzled.
GS_DEVICE uint32_t float_offset(int row, int col) { return (row * kSubtile + (col ^ row % 8 * 4)) * 4; }

template <class C>
GS_DEVICE void floats_to_shared(uint32_t buffer, const typename Traits<C>::Accumulator* acc, int subtile) {
#pragma unroll
  for (int i = 0; i < lesser(32, Traits<C>::b_rows / 2 - subtile * 32); ++i) {
    // Steps of 8 rows leave the swizzle as it is, which saves address registers.
    const int a = (C::store_buffers > 1 ? fragment_row() : fragment_row() % kFloatRows<C>)+i % 4 / 2 * 8,
              b = fragment_col() + i % 2;
    const uint32_t at = C::swap ? float_offset(b, a) + float_offset(i / 4 * 8, 0) : float_offset(a, b + i / 4 * 8);
    store_shared(buffer + at, float(acc[subtile * 32 + i]));
  }
}

// Whether the tiles are added to aligned rows. Only a weight gradient's are, and it has no scales or bias left to
// apply.
template <class C>
GS_DEVICE bool accumulates_in_pieces(const Problem& p) {
  return Traits<C>::k_grouped && p.out.accumulate && p.out.aligned;
}

// A warp asks L2 for what a tile will be added to.
template <class C>
GS_DEVICE void prefetch_result(const Problem& p, const Tile& tile) {
  const int bytes = lesser(p.n - tile.col, C::tile_n) * 4;
  for (int row = warp::lane(); row < tile.rows && bytes > 0; row += kWarp)
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(
                     static_cast<float*>(p.out.data) + offset_of(p.out, tile.group, tile.row + row, tile.col)),
                 "r"(bytes));
}

// Adds a subtile to the result. Several of a thread's loads are under way at once.
template <class C>
GS_DEVICE void accumulate_rows(const Problem& p, const Tile& tile, uint32_t buffer, int first_row, int first_col) {
  constexpr int kStep = kWarpGroup / 16,
                kAtOnce = Traits<C>::atoms * Traits<C>::b_rows > 256 ? 2 : kFloatRows<C> / kStep;
  const int col = threadIdx.x % 16 * 4;
  const int rows =
      first_col + col < lesser(C::tile_n, p.n - tile.col) ? lesser(tile.rows - first_row, kFloatRows<C>) : 0;
#pragma unroll 1
  for (int row = threadIdx.x % kWarpGroup / 16; row < rows; row += kAtOnce * kStep) {
    float* first = static_cast<float*>(p.out.data) +
                   offset_of(p.out, tile.group, tile.row + first_row + row, tile.col + first_col + col);
    const auto place = [&](int i) { return reinterpret_cast<float4*>(first + i * kStep * p.out.row_stride); };
    float4 old[kAtOnce] = {};
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i)
      if (row + i * kStep < rows) old[i] = *place(i);
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const float4 v = load_shared(buffer + float_offset(row + i * kStep, col));
      if (row + i * kStep < rows) *place(i) = {v.x + old[i].x, v.y + old[i].y, v.z + old[i].z, v.w + old[i].w};
    }
  }
}

template <class C>
GS_DEVICE void store_without_tma(const Problem& p, SharedStorage<C>& shared,
                                 const typename Traits<C>::Accumulators& acc, const Tile& tile,
                                 const ScaleBias<C>& scale_bias, int consumer, int first_atom) {
  using T = Traits<C>;
  constexpr int kParts = kSubtile / kFloatRows<C>;
  const uint32_t buffer = shared.epilogue_buffers(consumer);
#pragma unroll 1
  for (int turn = 0; turn < T::atoms * T::subtiles * kParts; ++turn) {
    const int round = turn / kParts, part = turn % kParts;
    const int a = (first_atom + round / T::subtiles) * kAtomRows, b = round % T::subtiles * kSubtile;
    const int first_row = (C::swap ? b : a) + part * kFloatRows<C>, first_col = C::swap ? a : b,
              col = threadIdx.x % 16 * 4;
    if (first_row >= tile.rows) continue;
#pragma unroll
    for (int i = 0; i < T::atoms * T::subtiles; ++i)
      if (i == round && (kParts == 1 || fragment_row() / kFloatRows<C> == part))
        floats_to_shared<C>(buffer, acc[i / T::subtiles], i % T::subtiles);
    sync_consumer(consumer);
    // Where TMA adds nearly all such results, the rest are not worth the registers.
    if (!C::stores_floats && accumulates_in_pieces<C>(p)) {
      accumulate_rows<C>(p, tile, buffer, first_row, first_col);
    } else {
      store_rows(p, tile, scale_bias, first_row + threadIdx.x % kWarpGroup / 16,
                 lesser(first_row + kFloatRows<C>, tile.rows), kWarpGroup / 16, first_col + col,
                 [&](uint32_t row) { return load_shared(buffer + float_offset(row % kFloatRows<C>, col)); });
    }
    sync_consumer(consumer);
  }
}

}  // namespace gemmsmith::wgmma
