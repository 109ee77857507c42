// A stable counting sort of token-expert pairs. No block waits for another: each finds out by itself how many pairs
// of every expert come before its share, from a table that a first kernel wrote or, for few pairs, by counting them.
// A block has a thread for every bin.
#pragma once

#include "common/groups.h"
#include "common/launch.cuh"
#include "common/numeric.cuh"
#include "sort/bins.cuh"
#include "sort/config.h"

namespace gemmsmith::sort {

// The first kernel: writes each share's counts to the table.
template <IsConfig C>
GS_DEVICE void count(const SortParams& p) {
  __shared__ uint32_t counts[C::threads];
  wait_for_previous_kernel();
  start_next_kernel();
  const Share share(p);
  if (share.begin == share.end) return;
  counts[threadIdx.x] = 0;
  __syncthreads();
  count_pairs(p, share.begin, share.end, [&](uint32_t, int bin) { atomicAdd(&counts[bin], 1); });
  __syncthreads();
  if (threadIdx.x < p.bins) table_row(p, blockIdx.x)[threadIdx.x] = counts[threadIdx.x];
}

// Adds up the table's rows: those of earlier shares, and the others.
GS_DEVICE void sum_table(const SortParams& p, const Share& share, uint32_t* earlier, uint32_t* later) {
  constexpr int kInFlight = 8;
  const int bin = threadIdx.x % p.bins, team = threadIdx.x / p.bins, teams = blockDim.x / p.bins;
  const int shares = ceil_div(share.pairs, share.size);
  if (team >= teams) return;
  uint32_t before = 0, all = 0;
#pragma unroll 1
  for (int first = team; first < shares; first += kInFlight * teams) {
    uint32_t counts[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i)
      counts[i] = first + i * teams < shares ? table_row(p, first + i * teams)[bin] : 0;
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      all += counts[i];
      before += first + i * teams < blockIdx.x ? counts[i] : 0;
    }
  }
  atomicAdd(&earlier[bin], before);
  atomicAdd(&later[bin], all - before);
}

// An exclusive prefix sum over the block, and the sum of all.
struct Scan {
  uint32_t before, total;
};

GS_DEVICE Scan scan_block(uint32_t value) {
  __shared__ uint32_t of_warps[kWarp];
  const uint32_t through = inclusive_scan(value, [](uint32_t a, uint32_t b) { return a + b; });
  if (warp::lane() == kWarp - 1) of_warps[threadIdx.x / kWarp] = through;
  __syncthreads();
  const uint32_t sum = warp::lane() < blockDim.x / kWarp ? of_warps[warp::lane()] : 0;
  return {through - value + warp::reduce_sum(warp::lane() < threadIdx.x / kWarp ? sum : 0), warp::reduce_sum(sum)};
}

// The lanes with the same value. A vote on each bit is faster than match.any when most values differ.
GS_DEVICE warp::Mask match_any(uint32_t value, uint32_t limit) {
  warp::Mask lanes = warp::kAll;
  for (uint32_t bit = 1; bit < limit; bit *= 2) {
    const warp::Mask set = warp::ballot(value & bit);
    lanes &= value & bit ? set : ~set;
  }
  return lanes;
}

// How many pairs each warp has for each bin in one round: a byte each, so that one instruction adds four warps.
template <int Threads>
struct Tally {
  uint32_t words[Threads / kWarp / 4][Threads];

  GS_DEVICE void clear(int bin) {
    for (int i = 0; i < ceil_div(blockDim.x, 4 * kWarp); ++i) words[i][bin] = 0;
  }

  GS_DEVICE void set(int bin, int warp, int count) {
    reinterpret_cast<uint8_t*>(&words[warp / 4][bin])[warp % 4] = count;
  }

  GS_DEVICE uint32_t sum(int bin, int warps) const {
    uint32_t total = 0;
#pragma unroll
    for (int i = 0; i < Threads / kWarp / 4; ++i)
      if (4 * i < warps) total = __dp4a(words[i][bin], 0x01010101u >> 8 * greater(4 * i + 4 - warps, 0), total);
    return total;
  }
};

struct Pair {
  IndexBits id;
  uint32_t weight;
};

GS_DEVICE Pair load_pair(const SortParams& p, uint32_t pair, uint32_t end) {
  return {load_id(p, pair, end),
          p.row_weights && pair < end ? load_bits(p.weights, offset_of(p.weights, pair, p.top_k)) : 0};
}

GS_DEVICE void store_position(const SortParams& p, uint32_t pair, int row) {
  if (p.positions)
    p.positions[pair / p.top_k * p.position_token_stride + pair % p.top_k * p.position_slot_stride] = row;
}

GS_DEVICE void store_row(const SortParams& p, uint32_t row, int token, int expert, float weight) {
  if (p.row_tokens) p.row_tokens[row] = token;
  if (p.row_experts) p.row_experts[row] = expert;
  if (p.row_weights) p.row_weights[row] = weight;
}

GS_DEVICE void clear_rest(const SortParams& p, uint32_t pairs, uint32_t total) {
  const uint32_t all = p.token_count * p.top_k, first = blockIdx.x * blockDim.x + threadIdx.x;
#pragma unroll 1
  for (uint32_t at = total + first; at < all; at += gridDim.x * blockDim.x) {
    store_row(p, at, 0, 0, 0.f);
    if (at >= pairs) store_position(p, at, 0);
  }
}

// The second kernel: gives each pair of the block's share its row.
template <IsConfig C>
GS_DEVICE void place(const SortParams& p) {
  __shared__ uint32_t next_row[C::threads], later[C::threads];
  __shared__ Tally<C::threads> tally;
  const int own = threadIdx.x, warp_index = threadIdx.x / kWarp;
  next_row[own] = later[own] = 0;
  tally.clear(own);
  wait_for_previous_kernel();
  start_next_kernel();
  const Share share(p);
  if (blockIdx.x && share.begin == share.end && !p.zero_rest) return;
  Pair prefetched = load_pair(p, share.begin + own, share.end);
  __syncthreads();

  if (p.table) {
    sum_table(p, share, next_row, later);
  } else {
    count_pairs(p, 0, share.pairs,
                [&](uint32_t pair, int bin) { atomicAdd(pair < share.begin ? &next_row[bin] : &later[bin], 1); });
  }
  __syncthreads();
  const uint32_t size = next_row[own] + later[own];
  const Scan rows = scan_block(size);
  next_row[own] += rows.before;

  const int base = first_of_window(p) - 1;  // from a bin to its expert
  const bool last_window = blockIdx.y == gridDim.y - 1;
  if (blockIdx.x == 0 && own != kLower && own < p.bins && base + own < p.experts) {
    p.sizes[base + own] = size;
    if (p.starts) p.starts[base + own] = rows.before;
  }
  if (blockIdx.x == 0 && own == 0 && last_window && p.total) *p.total = rows.total;

#pragma unroll 1
  for (uint32_t first = share.begin; first < share.end; first += blockDim.x) {
    const uint32_t pair = first + own;
    const int bin = bin_of(p, p.mapped ? look_up(p, prefetched.id) : prefetched.id);
    const float weight = to_float(p.weights, prefetched.weight, 0.f);
    prefetched = load_pair(p, pair + blockDim.x, share.end);
    const warp::Mask alike = match_any(greater(bin, kLower), p.bins);
    const int rank = warp::popcount(alike & ((warp::Mask(1) << warp::lane()) - 1));
    if (bin > kLower && rank == 0) tally.set(bin, warp_index, warp::popcount(alike));
    __syncthreads();
    if (bin > kLower) {
      const uint32_t row = next_row[bin] + tally.sum(bin, warp_index) + rank;
      store_row(p, row, pair / p.top_k, base + bin, weight);
      store_position(p, pair, row);
    } else if (bin == kDropped && last_window && pair < share.end) {
      store_position(p, pair, -1);
    }
    if (first + blockDim.x >= share.end) break;
    __syncthreads();
    next_row[own] += tally.sum(own, blockDim.x / kWarp);
    tally.clear(own);
    __syncthreads();
  }
  if (p.zero_rest && last_window) clear_rest(p, share.pairs, rows.total);
}

}  // namespace gemmsmith::sort
