// Copies a caller's FP8 codes and scales, unchanged, into the blocks that the FP8 weight gradient reads.
//
// A group may begin at any row, so it loads single bytes, with the lanes along whichever dimension is contiguous.
#pragma once

#include "block_codes/config.h"
#include "block_codes/params.h"
#include "common/launch.cuh"
#include "common/scales.cuh"

namespace gemmsmith::block_codes {

template <IsConfig C>
GS_DEVICE void run(const BlockCodesParams& p) {
  constexpr int kWords = kScaleBlock / 4, kPitch = kScaleBlock + 4;  // the spare word keeps columns in other banks
  constexpr int kLinesAtOnce = C::threads / kScaleBlock, kLoads = 16;
  __shared__ __align__(4) uint8_t staged[kScaleBlock * kPitch];
  const uint32_t across = ceil_div(p.width, kScaleBlock);
  wait_for_previous_kernel();
  const RowBlock block = p.table[blockIdx.x / across];
  if (block.rows == 0) return;
  const int first_col = blockIdx.x % across * kScaleBlock, cols = lesser(p.width - first_col, kScaleBlock);

  // A line is a column if the lanes lie along the rows, and else a row.
  const bool along_rows = p.in.row_stride < p.in.col_stride;
  const int at = threadIdx.x % kScaleBlock;
  const int lines = at >= (along_rows ? block.rows : cols) ? 0 : along_rows ? cols : block.rows;
  const int64_t line_stride = along_rows ? p.in.col_stride : p.in.row_stride;
  const uint8_t* const from = static_cast<const uint8_t*>(p.in.data) + block.first_row * p.in.row_stride +
                              first_col * p.in.col_stride + at * (along_rows ? p.in.row_stride : p.in.col_stride);
  uint8_t* const to = staged + at * (along_rows ? 1 : kPitch);
#pragma unroll 1
  for (int first = threadIdx.x / kScaleBlock; first < kScaleBlock; first += kLoads * kLinesAtOnce) {
    uint8_t codes[kLoads];
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const int line = first + i * kLinesAtOnce;
      codes[i] = line < lines ? from[line * line_stride] : 0;
    }
#pragma unroll
    for (int i = 0; i < kLoads; ++i) to[(first + i * kLinesAtOnce) * (along_rows ? kPitch : 1)] = codes[i];
  }
  __syncthreads();

  const int64_t first = int64_t(block.index) * p.width + first_col;
  uint32_t* const words = reinterpret_cast<uint32_t*>(p.column_codes + first * kScaleBlock);
#pragma unroll 4
  for (uint32_t i = threadIdx.x; i < cols * kWords; i += C::threads)
    words[i] = *reinterpret_cast<const uint32_t*>(staged + i / kWords * kPitch + i % kWords * 4);
  if (threadIdx.x >= cols) return;
  const int64_t scale = block.group * p.scales.group_stride + block.first_row / kScaleBlock * p.scales.block_stride +
                        (first_col + threadIdx.x) * p.scales.row_stride;
  p.column_scales[first + threadIdx.x] = p.scales.data ? p.scales.data[scale] : 1.f;
}

}  // namespace gemmsmith::block_codes
