// A tile of 128 x 128 16-bit values in shared memory, and the two passes that quantize it.
#pragma once

#include "block_rows/params.h"
#include "common/divider.cuh"
#include "common/scales.cuh"
#include "common/warp.cuh"
#include "rows/pack.cuh"

namespace gemmsmith::block_rows {

using rows::kPack;
using rows::Pack;

constexpr int kThreads = 256;
constexpr int kPacksAcross = kScaleBlock / kPack;
constexpr int kRun = 16;                    // the codes under one scale that a thread stores at once
constexpr int kLanes = kScaleBlock / kRun;  // that share a scale

template <Type type>
struct Tile {
  Pack<type> packs[kScaleBlock][kPacksAcross];

  // Neighbouring lanes read every second pack of a row, or one pack of every 16th row. Neither meets in a bank.
  GS_DEVICE Pack<type>& at(uint32_t row, uint32_t pack) { return packs[row][pack ^ pack / kLanes ^ row / kRun]; }
};

// The larger magnitudes of two pairs, of which `most` has no signs. Compared as integers, NaN is the largest of all.
GS_DEVICE uint32_t larger_magnitudes(uint32_t most, uint32_t pair) { return __vmaxu2(most, pair & 0x7FFF7FFF); }

GS_DEVICE uint32_t largest_of_lanes(uint32_t most) {
#pragma unroll
  for (int bit = 1; bit < kLanes; bit *= 2) most = __vmaxu2(most, warp::shuffle(most, warp::lane() ^ bit));
  return most;
}

// Its only floor keeps it a normal number, whose reciprocal is finite. The comparison lets NaN pass.
GS_DEVICE float dynamic_scale(float amax) {
  constexpr float kLeastAmax = 0x1p-126f * kLargest<Type::E4M3>;
  return __fdiv_rn(amax < kLeastAmax ? kLeastAmax : amax, kLargest<Type::E4M3>);
}

// Stores the codes of value(0) to value(15). A division would make these kernels wait for arithmetic.
template <class Value>
GS_DEVICE void store_run(uint8_t* to, float scale, Value value) {
  using Codes = Pack<Type::E4M3>;
  const float reciprocal = __frcp_rn(scale);
  const Codes low = Codes::of([&](int i) { return __fmul_rn(value(i), reciprocal); });
  const Codes high = Codes::of([&](int i) { return __fmul_rn(value(kPack + i), reciprocal); });
  __stwb(reinterpret_cast<uint4*>(to), uint4{low.words[0], low.words[1], high.words[0], high.words[1]});
}

// Gives each row a scale. The tile begins at column `first_col` of a result of `rows` rows.
template <Type type>
GS_DEVICE void quantize_rows(Tile<type>& tile, const TwoLayouts& out, const RowBlock& block, int first_col, int rows) {
  if (!out.row_codes) return;
  constexpr int kRowsAtOnce = kThreads / kLanes;
  const uint32_t lane = threadIdx.x % kLanes, first = threadIdx.x / kLanes;
  const int col = first_col + lane * kRun;
  uint8_t* const codes = out.row_codes + (block.first_row + first) * out.row_bytes + col;
  float* const scales = out.row_scales + int64_t(first_col / kScaleBlock) * rows + block.first_row + first;
#pragma unroll
  for (int step = 0; step < kScaleBlock; step += kRowsAtOnce) {
    const int row = first + step;
    const Pack<type> packs[2] = {tile.at(row, 2 * lane), tile.at(row, 2 * lane + 1)};
    uint32_t most = 0;
#pragma unroll
    for (int i = 0; i < kRun / 2; ++i) most = larger_magnitudes(most, packs[i / 4].words[i % 4]);
    most = largest_of_lanes(most);
    const float scale = dynamic_scale(unpack<type>(max(most & 0xFFFF, most >> 16), 0));
    if (row >= block.rows || col >= out.width) continue;
    store_run(codes + step * out.row_bytes, scale, [&](int i) { return packs[i / kPack][i % kPack]; });
    if (lane == 0) scales[step] = scale;
  }
}

// Gives each column a scale, and stores it as a row. A thread takes 16 rows of four columns.
template <Type type>
GS_DEVICE void quantize_columns(Tile<type>& tile, const TwoLayouts& out, const RowBlock& block, int first_col) {
  if (!out.column_codes) return;
  constexpr int kColumns = kScaleBlock * kLanes / kThreads;
  static_assert(kColumns == 4);
  const uint32_t lane = threadIdx.x % kLanes, col = threadIdx.x / kLanes * kColumns;
  uint2 words[kRun];
  uint32_t most[2] = {};
#pragma unroll
  for (int i = 0; i < kRun; ++i) {
    words[i] = reinterpret_cast<const uint2*>(&tile.at(lane * kRun + i, col / kPack))[col % kPack / kColumns];
    most[0] = larger_magnitudes(most[0], words[i].x);
    most[1] = larger_magnitudes(most[1], words[i].y);
  }
  most[0] = largest_of_lanes(most[0]);
  most[1] = largest_of_lanes(most[1]);

  // Each lane divides for one column only.
  const uint32_t pair = lane & 2 ? most[1] : most[0];
  const float own_scale = dynamic_scale(unpack<type>(lane & 1 ? pair >> 16 : pair, 0));
  const int64_t first = int64_t(block.index) * out.width + first_col + col;
  const bool inside = first_col + col < out.width;
  if (inside && lane < kColumns) out.column_scales[first + lane] = own_scale;
#pragma unroll
  for (int j = 0; j < kColumns; ++j) {
    const float scale = warp::shuffle(own_scale, warp::lane() - lane + j);
    if (inside)
      store_run(out.column_codes + (first + j) * kScaleBlock + lane * kRun, scale,
                [&](int i) { return unpack<type>(j / 2 ? words[i].y : words[i].x, j % 2); });
  }
}

}  // namespace gemmsmith::block_rows
