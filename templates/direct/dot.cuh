// Dot products of a few weight rows with a few tokens, straight from memory into the matrix instruction.
//
// Weights take the instruction's 16-row side. A dot product allows any order of K, so each lane feeds the instruction
// from its own 16 consecutive bytes and nothing is staged. All sums are float32.
#pragma once

#include "common/blocks.cuh"
#include "common/numeric.cuh"
#include "narrow.cuh"

namespace gemmsmith::direct {

// One warp's part of a tile of C::tile_m tokens by C::tile_n weight rows.
template <class C>
struct Dot {
  using Lanes = Narrow<C::x_type, C::w_type>;
  static constexpr int kRows = C::tile_n / Lanes::kRows, kTokens = C::tile_m / Lanes::kRows;  // that a lane reads
  static constexpr int kSlabs = C::tile_n / 16;
  static constexpr int kStepBytes = 64 * C::unroll;  // of a weight row, for a warp in one pass
  static constexpr int kPitch = C::tile_n + 4;       // of the sums in shared memory

  const uint8_t* w[kRows];    // w[i] is weight row row(i)
  const uint8_t* x[kTokens];  // and x[i] is token row(i)
  using Sums = float[kSlabs][kTokens][4];
  Sums sums = {};

  GS_DEVICE static int row(int i) { return Lanes::kRows * i + Lanes::row(); }

  template <class Visit>
  GS_DEVICE static void for_each_sum(Visit visit) {
#pragma unroll
    for (int i = 0; i < kSlabs * kTokens * 4; ++i) visit(i / 4 / kTokens, i / 4 % kTokens, i % 4);
  }

  // Takes part `part` of `parts` interleaved ones of weight rows `bytes` long. `before_x` runs once, between the
  // first loads of weights and of tokens. With block scales a pass is one block, and `scale_of(block, weight row,
  // token)` loads its scale.
  template <class BeforeX, class ScaleOf>
  GS_DEVICE void run(int bytes, int part, int parts, BeforeX before_x, ScaleOf scale_of) {
    static_assert(!C::blockwise || kStepBytes == kBlock);
    constexpr int kWider = kBytes<C::x_type> / kBytes<C::w_type>;
    uint32_t begin = part * kStepBytes;
    bool first = true;
#pragma unroll 1
    do {
      const size_t at = begin + Lanes::piece() * 16;
      const int left = bytes - int(at);
      uint4 weights[C::unroll][kRows], tokens[C::unroll][kTokens][kWider];
#pragma unroll
      for (int u = 0; u < C::unroll; ++u)
#pragma unroll
        for (int i = 0; i < kRows; ++i) weights[u][i] = load_streaming(w[i] + at + 64 * u, 64 * u < left);
      if (first) before_x();
      first = false;
#pragma unroll
      for (int u = 0; u < C::unroll; ++u)
#pragma unroll
        for (int i = 0; i < kTokens * kWider; ++i)
          tokens[u][i / kWider][i % kWider] =
              load_cached(x[i / kWider] + at * kWider + 64 * u * kWider + i % kWider * 16, 64 * u < left);
      const auto multiply_into = [&](Sums& into) {
#pragma unroll
        for (int u = 0; u < C::unroll; ++u)
#pragma unroll
          for (int q = 0; q < Lanes::kParts; ++q)
#pragma unroll
            for (int i = 0; i < kSlabs; ++i)
#pragma unroll
              for (int t = 0; t < kTokens; ++t)
                Lanes::multiply(into[i][t], &weights[u][i * kRows / kSlabs], tokens[u][t], q);
      };
      if constexpr (C::blockwise) {
        Sums scales, products = {};
        for_each_sum([&](int i, int t, int j) {
          const int token = t * Lanes::kRows + Lanes::token_of(j);
          scales[i][t][j] = begin < bytes ? scale_of(begin / kBlock, i * 16 + Lanes::row_of(j), token) : 0.f;
        });
        multiply_into(products);
        for_each_sum(
            [&](int i, int t, int j) { sums[i][t][j] = fmaf(products[i][t][j], scales[i][t][j], sums[i][t][j]); });
      } else {
        multiply_into(sums);
      }
    } while ((begin += parts * kStepBytes) < bytes);
    for_each_sum([&](int i, int t, int j) { sums[i][t][j] = Lanes::restore(sums[i][t][j]); });
  }

  // Writes the sums as [token][weight row].
  GS_DEVICE void save(float (&to)[C::tile_m][kPitch]) const {
#pragma unroll
    for (int i = 0; i < kSlabs; ++i)
#pragma unroll
      for (int j = 0; j < kTokens * 4; ++j)
        to[j / 4 * Lanes::kRows + Lanes::token_of(j % 4)][i * 16 + Lanes::row_of(j % 4)] = sums[i][j / 4][j % 4];
  }
};

}  // namespace gemmsmith::direct
