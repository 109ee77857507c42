// Quantizes trained weights in tiles of 128 x 128, and writes the codes both as they lie and transposed.
//
// A tile whose fingerprint shows that it has not changed is left as it is. Only the device can know that, because the
// host sees neither a write through `.data` nor one by a replayed graph.
#pragma once

#include "block_rows/tile.cuh"
#include "block_weights/config.h"
#include "block_weights/params.h"
#include "common/divider.cuh"
#include "common/launch.cuh"

namespace gemmsmith::block_weights {

using block_rows::kPacksAcross;
using block_rows::kThreads;
using rows::kPack;
using rows::Pack;

// A thread holds 8 x 8 weights.
static_assert(kThreads == kPacksAcross * kPacksAcross);

// One-to-one, so a change to a single word always changes the result. A product passes a flip of its top bit on
// unchanged, which the next word's signs could undo, so there are two.
GS_DEVICE uint64_t mixed(uint64_t state, uint64_t word) {
  state = (state ^ word) * 0x9E3779B97F4A7C15;
  state = (state ^ state >> 32) * 0xD6E8FEB86659FD93;
  return state ^ state >> 32;
}

struct Summary {
  uint64_t fingerprint;
  uint32_t amax_bits;
};

// Of the whole tile. The fingerprint is never zero, which stands for no codes.
template <Type type>
GS_DEVICE Summary summarize(const Pack<type> (&values)[kPack]) {
  __shared__ Summary of_warps[kThreads / kWarp];
  Summary own = {mixed(0, threadIdx.x + 1), 0};
#pragma unroll
  for (const Pack<type>& pack : values) {
    own.amax_bits = max(own.amax_bits, pack.amax_bits());
#pragma unroll
    for (int i = 0; i < pack.kWords; i += 2)
      own.fingerprint = mixed(own.fingerprint, uint64_t(pack.words[i + 1]) << 32 | pack.words[i]);
  }
  own.fingerprint = mixed(own.fingerprint, 0);
  const uint64_t high = warp::reduce_sum(own.fingerprint >> 32), low = warp::reduce_sum(own.fingerprint);
  own = {high << 32 | low, warp::reduce_max(own.amax_bits)};
  if (warp::lane() == 0) of_warps[threadIdx.x / kWarp] = own;
  __syncthreads();
  Summary all = {};
#pragma unroll
  for (const Summary& each : of_warps) all = {all.fingerprint + each.fingerprint, max(all.amax_bits, each.amax_bits)};
  return {greater<uint64_t>(all.fingerprint, 1), all.amax_bits};
}

// Byte `at` of four words.
GS_DEVICE uint32_t column_of(uint32_t a, uint32_t b, uint32_t c, uint32_t d, int at) {
  const uint32_t pairs = at < 2 ? 0x5140 : 0x7362;
  return __byte_perm(__byte_perm(a, b, pairs), __byte_perm(c, d, pairs), at % 2 ? 0x7632 : 0x5410);
}

template <class C>
GS_DEVICE void refresh(const BlockWeightsParams& p, uint32_t tile) {
  using Codes = Pack<Type::E4M3>;
  __shared__ Codes staged[kScaleBlock][kPacksAcross];
  const uint32_t across = ceil_div(p.width, kScaleBlock), down = ceil_div(p.rows, kScaleBlock);
  const int64_t group = tile / across / down;
  const int first_row = tile / across % down * kScaleBlock, first_col = tile % across * kScaleBlock;
  const int band = threadIdx.x / kPacksAcross, pack = threadIdx.x % kPacksAcross;
  const int row = first_row + band * kPack, col = first_col + pack * kPack;
  // Every thread has read this before the barrier in `summarize`, and so before it is written.
  const uint64_t held = p.held ? p.held[tile] : 0;

  Pack<C::type> values[kPack] = {};
  const int own_rows = col < p.width ? p.rows - row : 0;
  const uint8_t* from = p.w.data + group * p.w.group_bytes + row * p.w.row_bytes + int64_t(col) * kBytes<C::type>;
#pragma unroll
  for (int i = 0; i < kPack; ++i, from += p.w.row_bytes)
    if (i < own_rows) values[i] = *reinterpret_cast<const Pack<C::type>*>(from);
  const Summary summary = summarize(values);
  if (p.found && threadIdx.x == 0) p.found[tile] = summary.fingerprint;
  if (held == summary.fingerprint) return;

  const Divider divide(block_rows::dynamic_scale(__uint_as_float(summary.amax_bits)));
  if (threadIdx.x == 0) {
    p.scales[tile] = divide.divisor;
    if (p.held) p.held[tile] = summary.fingerprint;
  }
  const int64_t row_bytes = ceil_div(p.width, 16) * 16, column_bytes = ceil_div(p.rows, 16) * 16;
  Codes codes[kPack];
  uint8_t* to = p.codes + (group * p.rows + row) * row_bytes + col;
#pragma unroll
  for (int i = 0; i < kPack; ++i, to += row_bytes) {
    codes[i] = Codes::of([&](int j) { return divide.bounded(values[i][j]); });
    if (p.codes && i < own_rows) *reinterpret_cast<Codes*>(to) = codes[i];
  }
  if (!p.transposed) return;

#pragma unroll
  for (int j = 0; j < kPack; ++j) {
    const auto four_rows = [&](const Codes* first) {
      return column_of(first[0].words[j / 4], first[1].words[j / 4], first[2].words[j / 4], first[3].words[j / 4],
                       j % 4);
    };
    staged[pack * kPack + j][band ^ pack] = {four_rows(codes), four_rows(codes + 4)};
  }
  __syncthreads();
  // The thread now stores the rows `pack` of the columns `band`.
  const int to_row = first_col + band * kPack, to_col = first_row + pack * kPack;
  if (to_row >= p.width || to_col >= p.rows) return;
  to = p.transposed + (group * p.width + to_row) * column_bytes + to_col;
#pragma unroll
  for (int j = 0; j < kPack; ++j, to += column_bytes)
    *reinterpret_cast<Codes*>(to) = staged[band * kPack + j][band ^ pack];
}

template <IsConfig C>
GS_DEVICE void run(const BlockWeightsParams& p) {
  wait_for_previous_kernel();
  const uint32_t first = blockIdx.x * p.tiles_per_block, own = first + warp::lane();
  const bool exists = warp::lane() < p.tiles_per_block && own < p.tiles;
#pragma unroll 1
  for (warp::Mask left = warp::ballot(exists && !(p.expected && p.held[own] == p.expected[own])); left;) {
    refresh<C>(p, first + warp::first_lane(left));
    left &= left - 1;
    if (left) __syncthreads();
  }
}

}  // namespace gemmsmith::block_weights
