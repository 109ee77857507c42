// Quantization of rows to FP8 or int8. A warp or a block holds its row in registers, so memory is read once; only what
// does not fit is read again.
#pragma once

#include "common/divider.cuh"
#include "common/scales.cuh"
#include "rows/team.cuh"

namespace gemmsmith::rows {

struct AsLoaded {
  template <class Loaded>
  GS_DEVICE Loaded operator()(const Loaded& loaded) const {
    return loaded;
  }
};

// Comparisons are written so that NaN stays.
template <class C>
GS_DEVICE float scale_of(const RowParams& p, uint32_t amax_bits, float limit) {
  const float amax = __uint_as_float(amax_bits) > limit ? limit : __uint_as_float(amax_bits);
  return __fdiv_rn(amax < p.min_amax ? p.min_amax : amax, kLargest<C::out_type>);
}

// Neighbouring lanes hold each block of 128, so the team never syncs.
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
      for (int other = 1; other < kScaleBlock / kPack; other *= 2)
        bits = max(bits, warp::shuffle(bits, warp::lane() ^ other));
      const Divider divide(scale_of<C>(p, bits, limit));
      store_pack<C::aligned>(p.out, row, col, p.width, Pack<C::out_type>::of([&](int j) { return divide(values[j]); }));
      if (col % kScaleBlock == 0 && col < p.width)
        p.scale[row * p.scale_stride + col / kScaleBlock * p.scale_block_stride] = divide.divisor;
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

  const float own_scale = scale_of<C>(p, team.reduce_max(bits), limit);
  const Divider divide(p.limit_is_scale ? limit : own_scale);
  const auto quantize_and_store = [&](int col, const auto& values) {
    store_pack<C::aligned>(p.out, row, col, p.width, Pack<C::out_type>::of([&](int i) { return divide(values[i]); }));
  };
#pragma unroll
  for (int i = 0; i < C::packs; ++i) quantize_and_store(first + i * step, held[i]);
#pragma unroll 1
  for (int col = first + C::packs * step; col < p.width; col += step) quantize_and_store(col, finish(load(col)));
  if (team.thread == 0) p.scale[row * p.scale_stride] = divide.divisor;
}

// The usual call, in a straight line. A short row's time is mostly that of fetching instructions.
template <class C>
GS_DEVICE void quantize_fast_path(const RowParams& p) {
  begin_kernel(p);
  Team team(p.warp_per_row);
  const uint32_t row = team.first_row, first = team.thread * kPack, step = team.threads * kPack;
  if (row >= uint32_t(p.rows)) return;
  Pack<C::in_type> held[C::packs];
#pragma unroll
  for (int i = 0; i < C::packs; ++i) held[i] = load_pack<C::in_type, true>(p.in, row, first + i * step, p.width);
  uint32_t bits = 0;
#pragma unroll
  for (const auto& values : held) bits = max(bits, values.amax_bits());
  const Divider divide(scale_of<C>(p, team.reduce_max(bits), __uint_as_float(0x7F800000)));
  if (team.thread == 0) p.scale[row * p.scale_stride] = divide.divisor;
#pragma unroll
  for (int i = 0; i < C::packs; ++i)
    store_pack<true>(p.out, row, first + i * step, p.width,
                     Pack<C::out_type>::of([&](int j) { return divide.bounded(held[i][j]); }));
  end_kernel(p);
}

template <IsConfig C>
GS_DEVICE void quantize(const RowParams& p) {
  static_assert(HasInType<C> && C::quantized);
  if constexpr (C::aligned && !C::blockwise && C::packs <= 4)
    if (__builtin_expect(p.plain, true)) return quantize_fast_path<C>(p);
  for_each_row<C>(p, [&](Team& team, int64_t row) {
    quantize_row<C>(p, team, row, [&](int col) { return load_pack<C::in_type, C::aligned>(p.in, row, col, p.width); });
  });
}

}  // namespace gemmsmith::rows
