// The GEMM for a few rows. It has no descriptors, stages or set-up, so its first load leaves at once.
//
// Block (i, j) takes the i-th tile of weight rows for strip j, and its warps share out K. If rows must be cleared, a
// last row of blocks does that.
#pragma once

#include "common/launch.cuh"
#include "common/output.cuh"
#include "direct/dot.cuh"
#include "direct/params.h"

namespace gemmsmith::direct {

template <IsConfig C>
GS_DEVICE void run(const DirectParams& params) {
  using Partials = AccumulatorOf<C::x_type>[C::tile_m][Dot<C>::kPitch];
  static_assert(sizeof(Partials) == C::warp_shared_bytes);
  extern __shared__ __align__(16) uint8_t memory[];
  constexpr int kStripRows = C::one_token ? 1 : C::tile_m;
  Partials* partials = reinterpret_cast<Partials*>(memory);
  const Problem& p = params.problem;
  const int warp = threadIdx.x / kWarp, warps = blockDim.x / kWarp;
  if (C::groups == Groups::Dense && threadIdx.x == 0 && blockIdx.y == 0) prefetch_share(params.prefetch, 0, blockIdx.x);
  wait_for_previous_kernel();
  start_next_kernel();

  Group group = {0, 0, p.m, 0, 0};
  if constexpr (C::groups != Groups::Dense) {
    if (p.out.zero_rest && blockIdx.y == gridDim.y - 1)
      return clear_rest<C::groups>(p, blockIdx.x * warps + warp, gridDim.x * warps);
    if (!GroupCursor<C::groups, kStripRows>().seek(p, blockIdx.y, group)) return;
  }
  const int offset = (blockIdx.y - group.first_strip) * kStripRows;
  const int first_row = group.begin + offset, rows = lesser(group.size - offset, kStripRows);
  const int first_col = blockIdx.x * C::tile_n;

  // Rows past the edge repeat the last one, and their results are dropped.
  Dot<C> dot;
#pragma unroll
  for (int i = 0; i < dot.kRows; ++i)
    dot.w[i] = params.w.data + group.index * params.w.group_bytes +
               lesser(first_col + dot.row(i), p.n - 1) * params.w.row_bytes;
#pragma unroll
  for (int i = 0; i < dot.kTokens; ++i)
    dot.x[i] = params.x.data + group.index * params.x.group_bytes +
               (first_row + lesser(dot.row(i), rows - 1)) * params.x.row_bytes;

  const int col = first_col + threadIdx.x % C::tile_n;
  int row = threadIdx.x / C::tile_n;
  const bool stores = row < rows && col < p.n;
  uint32_t x_scale = 0, w_scale = 0, bias = 0;
  const auto load_scales_and_bias = [&] {
    if (!stores) return;
    x_scale = load_bits(p.x_scale, offset_of(p.x_scale, group.index, first_row + row));
    w_scale = load_bits(p.w_scale, offset_of(p.w_scale, group.index, col));
    bias = load_bits(p.bias, offset_of(p.bias, group.index, col));
  };
  dot.run(p.k, warp, warps, load_scales_and_bias, [&](uint32_t k, int w_row, int token) {
    const ScalesAlongK& b = params.blocks;
    const auto w = w_scale_at<C::w_type>(b, k, group.index, first_col + (C::blockwise ? 0 : w_row), p.n);
    if constexpr (kBytes<C::x_type> == 2) {  // only FP8 x has block scales
      return w;
    } else {
      return w * x_scales(b, group.index, first_row + lesser(token, rows - 1))[k / kScaleBlock * b.x.block_stride];
    }
  });
  dot.save(partials[warp]);
  __syncthreads();
  if (!stores) return;
  while (true) {
    AccumulatorOf<C::x_type> sum = 0;
#pragma unroll 4
    for (int part = 0; part < warps; ++part) sum += partials[part][row][threadIdx.x % C::tile_n];
    store(p.out, offset_of(p.out, group.index, first_row + row, col),
          scaled<C>(p.out, sum, to_float(p.x_scale, x_scale, 1.f), to_float(p.w_scale, w_scale, 1.f),
                    to_float(p.bias, bias, 0.f)));
    row += blockDim.x / C::tile_n;
    if (row >= rows) return;
    x_scale = load_bits(p.x_scale, offset_of(p.x_scale, group.index, first_row + row));
  }
}

}  // namespace gemmsmith::direct
