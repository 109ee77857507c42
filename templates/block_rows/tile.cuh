// A tile of 128 x 128 16-bit values in shared memory, and the two passes that quantize it.
#pragma once

#include "block_rows/params.h"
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
constexpr int kRuns = 4;                    // of a thread, in neighbouring rows or columns
static_assert(kRuns * kRun * kThreads == kScaleBlock * kScaleBlock);

template <Type type>
struct Tile {
  Pack<type> packs[kScaleBlock][kPacksAcross];

  // Neighbouring lanes read every second pack of a row, or one pack of every 16th row. Neither meets in a bank.
  GS_DEVICE Pack<type>& at(uint32_t row, uint32_t pack) { return packs[row][pack ^ pack / kLanes ^ row / kRun]; }
};

// The larger magnitudes of two pairs, of which `most` has no signs. Compared as integers, NaN is the largest of all.
GS_DEVICE uint32_t larger_magnitudes(uint32_t most, uint32_t pair) { return __vmaxu2(most, pair & 0x7FFF7FFF); }

// Its only floor keeps it a normal number, whose reciprocal is finite. The comparison lets NaN pass.
GS_DEVICE float dynamic_scale(float amax) {
  constexpr float kLeastAmax = 0x1p-126f * kLargest<Type::E4M3>;
  return __fdiv_rn(amax < kLeastAmax ? kLeastAmax : amax, kLargest<Type::E4M3>);
}

// From each thread's largest magnitudes of its four runs, in pairs. Of the lanes that share them, lane i gets that of
// the row or column of run i.
template <Type type>
GS_DEVICE float amax_of_lanes(uint32_t first_two, uint32_t last_two) {
  const auto with_lane = [](uint32_t own, uint32_t offered, int bit) {
    return __vmaxu2(own, warp::shuffle(offered, warp::lane() ^ bit));
  };
  const bool keeps_last = warp::lane() & 2;
  uint32_t most = with_lane(keeps_last ? last_two : first_two, keeps_last ? first_two : last_two, 2);
  most = with_lane(most, most, 1);
  most = with_lane(most, most, 4);
  return unpack<type>(warp::lane() & 1 ? most >> 16 : most, 0);
}

// The weight gradient is faster on a tile whose columns have one scale. A column that is near enough to the largest
// loses nothing by that, since e4m3 is as precise in any of its 15 binades. All threads call it, at most once.
GS_DEVICE float shared_if_near(float amax) {
  constexpr float kNear = 64;
  __shared__ uint32_t of_warps[kThreads / kWarp];
  uint32_t most = warp::reduce_max(__float_as_uint(amax));
  if (warp::lane() == 0) of_warps[threadIdx.x / kWarp] = most;
  __syncthreads();
#pragma unroll
  for (uint32_t each : of_warps) most = max(most, each);
  return __uint_as_float(most) / kNear <= amax ? __uint_as_float(most) : amax;
}

// The scales of a thread's four runs. Each lane divides for one only.
struct RunScales {
  float own, own_reciprocal;

  GS_DEVICE explicit RunScales(float amax) : own(dynamic_scale(amax)), own_reciprocal(__frcp_rn(own)) {}

  // Stores the codes of value(0) to value(15). A division would make these kernels wait for arithmetic.
  template <class Value>
  GS_DEVICE void store(int run, bool wanted, uint8_t* to, Value value) const {
    using Codes = Pack<Type::E4M3>;
    const float reciprocal = warp::shuffle(own_reciprocal, warp::lane() / kLanes * kLanes + run);
    const Codes low = Codes::of([&](int i) { return __fmul_rn(value(i), reciprocal); });
    const Codes high = Codes::of([&](int i) { return __fmul_rn(value(kPack + i), reciprocal); });
    if (wanted) *reinterpret_cast<uint4*>(to) = uint4{low.words[0], low.words[1], high.words[0], high.words[1]};
  }
};

// The larger half of each word, as one pair.
GS_DEVICE uint32_t larger_halves(uint32_t first, uint32_t second) {
  return __vmaxu2(__byte_perm(first, second, 0x5410), __byte_perm(first, second, 0x7632));
}

// Gives each row a scale. The tile begins at column `first_col` of a result of `rows` rows.
template <Type type>
GS_DEVICE void quantize_rows(Tile<type>& tile, const TwoLayouts& out, const RowBlock& block, int first_col, int rows) {
  if (!out.row_codes) return;
  const uint32_t lane = threadIdx.x % kLanes, row = threadIdx.x / kLanes * kRuns;
  Pack<type> packs[kRuns][2];
  uint32_t most[kRuns] = {};
#pragma unroll
  for (int j = 0; j < kRuns; ++j) {
    packs[j][0] = (&tile.at(row, 2 * lane))[j * kPacksAcross];
    packs[j][1] = (&tile.at(row, 2 * lane + 1))[j * kPacksAcross];
#pragma unroll
    for (int i = 0; i < kRun / 2; ++i) most[j] = larger_magnitudes(most[j], packs[j][i / 4].words[i % 4]);
  }
  const RunScales scales(amax_of_lanes<type>(larger_halves(most[0], most[1]), larger_halves(most[2], most[3])));
  const uint32_t first = block.first_row + row, col = first_col + lane * kRun;
  if (lane < kRuns && row + lane < block.rows)
    out.row_scales[int64_t(uint32_t(first_col) / kScaleBlock) * rows + first + lane] = scales.own;
  const int own_rows = col < out.width ? block.rows - int(row) : 0;
  uint8_t* to = out.row_codes + first * out.row_bytes + col;
#pragma unroll
  for (int j = 0; j < kRuns; ++j, to += out.row_bytes)
    scales.store(j, j < own_rows, to, [&](int i) { return packs[j][i / kPack][i % kPack]; });
}

// Gives each column a scale, and stores it as a row.
template <Type type>
GS_DEVICE void quantize_columns(Tile<type>& tile, const TwoLayouts& out, const RowBlock& block, int first_col) {
  if (!out.column_codes) return;
  const uint32_t lane = threadIdx.x % kLanes, col = threadIdx.x / kLanes * kRuns;
  const Pack<type>* const top = &tile.at(lane * kRun, col / kPack);
  uint2 words[kRun];
  uint32_t most[2] = {};
#pragma unroll
  for (int i = 0; i < kRun; ++i) {
    words[i] = reinterpret_cast<const uint2*>(top + i * kPacksAcross)[col % kPack / kRuns];
    most[0] = larger_magnitudes(most[0], words[i].x);
    most[1] = larger_magnitudes(most[1], words[i].y);
  }
  const float amax = amax_of_lanes<type>(most[0], most[1]);
  const RunScales scales(out.shares_scales ? shared_if_near(amax) : amax);
  const int64_t first = int64_t(block.index) * out.width + (first_col + col);
  const bool inside = first_col + col < out.width;
  if (inside && lane < kRuns) out.column_scales[first + lane] = scales.own;
  uint8_t* const to = out.column_codes + first * kScaleBlock + lane * kRun;
#pragma unroll
  for (int j = 0; j < kRuns; ++j)
    scales.store(j, inside, to + j * kScaleBlock,
                 [&](int i) { return unpack<type>(j / 2 ? words[i].y : words[i].x, j % 2); });
}

}  // namespace gemmsmith::block_rows
