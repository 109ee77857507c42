// How a grid shares out the rows, and how it overlaps the kernels before and after it.
#pragma once

#include "common/launch.cuh"
#include "common/warp.cuh"
#include "rows/config.h"
#include "rows/floats.cuh"

namespace gemmsmith::rows {

// The threads that share a row: a warp or a block.
struct Team {
  int thread, threads;
  int64_t first_row, row_step;

  GS_DEVICE explicit Team(bool is_warp) {
    const int teams = is_warp ? blockDim.x / kWarp : 1;
    thread = is_warp ? warp::lane() : threadIdx.x;
    threads = is_warp ? kWarp : blockDim.x;
    first_row = int64_t(blockIdx.x) * teams + (is_warp ? threadIdx.x / kWarp : 0);
    row_step = int64_t(gridDim.x) * teams;
  }

  GS_DEVICE uint32_t reduce_max(uint32_t value) {
    __shared__ uint32_t of_warps[2][kWarp];  // two, so that one barrier a row is enough
    value = warp::reduce_max(value);
    if (threads == kWarp) return value;
    buffer_ ^= 1;
    if (warp::lane() == 0) of_warps[buffer_][thread / kWarp] = value;
    __syncthreads();
    return warp::reduce_max(warp::lane() < threads / kWarp ? of_warps[buffer_][warp::lane()] : 0);
  }

 private:
  int buffer_ = 0;
};

GS_DEVICE void begin_kernel(const RowParams& p) {
  if (p.overlap == Overlap::Usual) wait_for_previous_kernel();
  start_next_kernel();
  if (p.overlap == Overlap::Bridging) wait_for_previous_kernel();
}

// The next kernel waits for this one alone, which therefore must not end before the one that it runs beside.
GS_DEVICE void end_kernel(const RowParams& p) {
  if (p.overlap == Overlap::Beside && blockIdx.x == 0) wait_for_previous_kernel();
}

// Calls `work(team, row)` for the valid rows, and clears the others if asked to.
template <class C, class Work>
GS_DEVICE void for_each_row(const RowParams& p, Work work) {
  begin_kernel(p);
  Team team(p.warp_per_row);
  const int64_t valid_rows = p.rows_per_count ? p.rows : read_count(p.valid, 0, p.rows);
#pragma unroll 1
  for (int64_t row = team.first_row; row < (p.zero_rest ? p.rows : valid_rows); row += team.row_step) {
    const bool valid = p.rows_per_count ? row % p.rows_per_count < read_count(p.valid, row / p.rows_per_count, p.rows)
                                        : row < valid_rows;
    if (valid) {
      work(team, row);
    } else if (p.zero_rest) {
#pragma unroll 1
      for (int col = team.thread * kPack; col < p.width; col += team.threads * kPack) {
        if constexpr (C::quantized) {
          store_pack<C::aligned>(p.out, row, col, p.width, Pack<C::out_type>{});
        } else {
          store_floats<C::aligned>(p.out, p.out_type, row, col, p.width, {});
        }
      }
      if (team.thread == 0 && p.scale) p.scale[row * p.scale_stride] = 0.f;
    }
  }
  end_kernel(p);
}

}  // namespace gemmsmith::rows
