// Quantization of rows to FP8 or int8. A warp or a block holds its row in registers, so memory is read once; only what
// does not fit is read again.
#pragma once

#include "common/blocks.cuh"
#include "common/launch.cuh"
#include "common/warp.cuh"
#include "rows/floats.cuh"

namespace gemmsmith::rows {

// Gives the bits of an IEEE division at a third of its cost: one Newton step on a correctly rounded reciprocal.
struct Divider {
  float divisor, reciprocal;

  GS_DEVICE explicit Divider(float by) : divisor(by), reciprocal(__frcp_rn(by)) {}

  GS_DEVICE float operator()(float x) const {
    const float exact = bounded(x);
    return exact == exact ? exact : __fmul_rn(x, reciprocal);  // the step turns an infinity into NaN
  }

  // The same, if the quotient is not infinite.
  GS_DEVICE float bounded(float x) const {
    const float rough = __fmul_rn(x, reciprocal);
    return fmaf(-fmaf(rough, reciprocal == 0.f ? 0.f : divisor, -x), reciprocal, rough);
  }
};

// The threads that share a row.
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

  GS_DEVICE uint32_t largest(uint32_t value) {
    __shared__ uint32_t of_warps[2][kWarp];  // two, so that one barrier a row is enough
    value = warp::largest(value);
    if (threads == kWarp) return value;
    turn_ ^= 1;
    if (warp::lane() == 0) of_warps[turn_][thread / kWarp] = value;
    __syncthreads();
    return warp::largest(warp::lane() < threads / kWarp ? of_warps[turn_][warp::lane()] : 0);
  }

 private:
  int turn_ = 0;
};

struct AsLoaded {
  template <class Loaded>
  GS_DEVICE Loaded operator()(const Loaded& loaded) const {
    return loaded;
  }
};

// Comparisons are written so that NaN stays.
template <class C>
GS_DEVICE float scale_of(uint32_t amax_bits, float limit) {
  const float amax = __uint_as_float(amax_bits) > limit ? limit : __uint_as_float(amax_bits);
  return __fdiv_rn(amax < 1.f / 512 ? 1.f / 512 : amax, kLargest<C::out_type>);
}

// Neighbouring lanes hold each block of 128, so the team never meets.
template <class C, class Load, class Finish>
GS_DEVICE void quantize_blocks(const RowParams& p, Team& team, int64_t row, Load load, Finish finish) {
  const int step = team.threads * kPack;
  const float limit = load_value(p.amax_limit_tensor, 0, p.amax_limit);
#pragma unroll 1
  for (int start = 0; start < p.width; start += C::packs * step) {
    decltype(load(0)) loaded[C::packs];
#pragma unroll
    for (int i = 0; i < C::packs; ++i) loaded[i] = load(start + team.thread * kPack + i * step);
#pragma unroll
    for (int i = 0; i < C::packs; ++i) {
      const int col = start + team.thread * kPack + i * step;
      const auto values = finish(loaded[i]);
      uint32_t bits = col < p.width ? values.amax_bits() : 0;
#pragma unroll
      for (int other = 1; other < kBlock / kPack; other *= 2)
        bits = max(bits, warp::from_lane(bits, warp::lane() ^ other));
      const Divider divide(scale_of<C>(bits, limit));
      store_pack<C::aligned>(p.out, row, col, p.width, Pack<C::out_type>::of([&](int j) { return divide(values[j]); }));
      if (col % kBlock == 0 && col < p.width)
        p.scale[row * p.scale_stride + col / kBlock * p.scale_block_stride] = divide.divisor;
    }
  }
}

// `finish(load(col))` gives the row's pack at that column. They are apart so that no branch lies between two loads.
template <class C, class Load, class Finish = AsLoaded>
GS_DEVICE void quantize_row(const RowParams& p, Team& team, int64_t row, Load load, Finish finish = {}) {
  if constexpr (C::blockwise) return quantize_blocks<C>(p, team, row, load, finish);
  const int first = team.thread * kPack, step = team.threads * kPack;
  decltype(load(0)) loaded[C::packs];
  decltype(finish(load(0))) held[C::packs];
#pragma unroll
  for (int i = 0; i < C::packs; ++i) loaded[i] = load(first + i * step);
  const float limit = load_value(p.amax_limit_tensor, 0, p.amax_limit);
  uint32_t bits = 0;
#pragma unroll 2
  for (int col = first + C::packs * step; col < p.width; col += step) bits = max(bits, finish(load(col)).amax_bits());
#pragma unroll
  for (int i = 0; i < C::packs; ++i) held[i] = finish(loaded[i]);
#pragma unroll
  for (const auto& values : held) bits = max(bits, values.amax_bits());

  const float own_scale = scale_of<C>(team.largest(bits), limit);
  const Divider divide(p.limit_is_scale ? limit : own_scale);
  const auto put = [&](int col, const auto& values) {
    store_pack<C::aligned>(p.out, row, col, p.width, Pack<C::out_type>::of([&](int i) { return divide(values[i]); }));
  };
#pragma unroll
  for (int i = 0; i < C::packs; ++i) put(first + i * step, held[i]);
#pragma unroll 1
  for (int col = first + C::packs * step; col < p.width; col += step) put(col, finish(load(col)));
  if (team.thread == 0) p.scale[row * p.scale_stride] = divide.divisor;
}

GS_DEVICE void begin_turn(const RowParams& p) {
  if (p.overlap == Overlap::Usual) wait_for_previous_kernel();
  start_next_kernel();
  if (p.overlap == Overlap::Bridging) wait_for_previous_kernel();
}

// The next kernel waits for this one alone, which therefore must not end before the one that it runs beside.
GS_DEVICE void end_turn(const RowParams& p) {
  if (p.overlap == Overlap::Beside && blockIdx.x == 0) wait_for_previous_kernel();
}

// Calls `work(team, row)` for the valid rows, and clears the others if asked to.
template <class C, class Work>
GS_DEVICE void for_each_row(const RowParams& p, Work work) {
  begin_turn(p);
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
  end_turn(p);
}

// The usual call, in a straight line. A short row's time is mostly that of fetching instructions.
template <class C>
GS_DEVICE void quantize_plainly(const RowParams& p) {
  begin_turn(p);
  Team team(p.warp_per_row);
  const uint32_t row = team.first_row, first = team.thread * kPack, step = team.threads * kPack;
  if (row >= uint32_t(p.rows)) return;
  Pack<C::in_type> held[C::packs];
#pragma unroll
  for (int i = 0; i < C::packs; ++i) held[i] = load_pack<C::in_type, true>(p.in, row, first + i * step, p.width);
  uint32_t bits = 0;
#pragma unroll
  for (const auto& values : held) bits = max(bits, values.amax_bits());
  const Divider divide(scale_of<C>(team.largest(bits), __uint_as_float(0x7F800000)));
  if (team.thread == 0) p.scale[row * p.scale_stride] = divide.divisor;
#pragma unroll
  for (int i = 0; i < C::packs; ++i)
    store_pack<true>(p.out, row, first + i * step, p.width,
                     Pack<C::out_type>::of([&](int j) { return divide.bounded(held[i][j]); }));
  end_turn(p);
}

template <class C>
GS_DEVICE void quantize(const RowParams& p) {
  if constexpr (C::aligned && !C::blockwise && C::packs <= 4)
    if (__builtin_expect(p.plain, true)) return quantize_plainly<C>(p);
  for_each_row<C>(p, [&](Team& team, int64_t row) {
    quantize_row<C>(p, team, row, [&](int col) { return load_pack<C::in_type, C::aligned>(p.in, row, col, p.width); });
  });
}

}  // namespace gemmsmith::rows
