// What follows from an instance's constants: how it divides its tile among warp groups, and the sizes of its buffers.
#pragma once

#include "wgmma/config.h"

namespace gemmsmith::wgmma {

constexpr int kAtomRows = 64;
constexpr int kSpanBytes = 128;
constexpr int kSubtile = kAtomRows;  // rows, and columns

template <class C>
struct Traits {
  static constexpr bool pingpong = C::schedule == Schedule::Pingpong, split_k = C::schedule == Schedule::SplitK;
  static constexpr bool packed = kIsPacked<C::w_type>, widens = kBits<C::w_type> < kBits<C::x_type>;
  static constexpr bool copies = C::gather || C::scales_in_stages;  // whether cp.async fills part of each stage
  static constexpr bool loads_scales = C::blockwise && !C::scales_in_stages;  // the consumers do, from global memory
  static constexpr bool differentiates = C::epilogue == Epilogue::HiddenGradient;

  // Where groups divide K, the gathered operand is A. FP8 operands then lie in blocks of one K tile, one after another.
  static constexpr bool k_grouped = C::groups == Groups::KGrouped, blocked = k_grouped && C::x_k_major;
  static constexpr bool shares_scales = blocked && C::passes > 1;  // as a rule, among the columns of a pass
  static constexpr bool gathers_w = C::gather && k_grouped && C::swap, gathers_x = C::gather && !gathers_w;
  static constexpr bool gathers_rows = C::gather && !k_grouped;
  static constexpr int cluster = C::cluster_m * C::cluster_n;

  static constexpr int a_rows = C::swap ? C::tile_n : C::tile_m, b_rows = C::swap ? C::tile_m : C::tile_n;
  static constexpr int tile_consumers = pingpong ? 1 : C::consumers;   // that work on one tile
  static constexpr int atoms = a_rows / kAtomRows / tile_consumers;    // for each of them
  static constexpr int subtiles = (b_rows + kSubtile - 1) / kSubtile;  // in an atom's results
  static constexpr int subtile_bytes = C::store_rows * kSubtile * 2;   // in 16 bits

  // Beside narrower weights a K tile is more than one span of x. All rows' first spans then lie before their second.
  static constexpr int x_spans = C::tile_k * kBytes<C::x_type> / kSpanBytes, x_span_stride = C::tile_m * kSpanBytes;
  static constexpr int w_row_bytes = C::tile_k * kBits<C::w_type> / 8;
  static constexpr int stage_bytes = x_spans * x_span_stride + C::tile_n * w_row_bytes;
  static constexpr int x_offset = C::swap ? C::tile_n * w_row_bytes : 0, w_offset = C::swap ? 0 : x_span_stride;

  // Split-K passes partial sums on as padded rows of float32. Shares are rounded up, so an inbox has spare rows.
  static constexpr int partial_pitch = (C::tile_n + (C::swap ? 4 : 8)) * 4;
  static constexpr int epilogue_bytes =
      split_k ? (C::tile_m + 8) * partial_pitch : C::consumers * C::store_buffers * subtile_bytes;

  using Accumulator = AccumulatorOf<C::x_type>;
  using Accumulators = Accumulator[atoms][b_rows / 2];  // of one thread
};

}  // namespace gemmsmith::wgmma
