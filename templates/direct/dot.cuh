// Dot products of a few weight rows with a few tokens, straight from memory into the matrix instruction.
//
// Weights take the instruction's 16-row side. A dot product allows any order of K, so each lane feeds the instruction
// from its own 16 consecutive bytes and nothing is staged. Sums are float32, or int32 for integers.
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
  static constexpr bool kPacked = kIsPacked<C::w_type>;
  static constexpr int kWider = kBits<C::x_type> / kBits<C::w_type>;
  static constexpr int kPiece = 128 / kBits<C::w_type>;  // weights in 16 bytes
  static constexpr int kStep = 4 * kPiece * C::unroll;   // of K, for a warp in one pass
  static constexpr int kPitch = C::tile_n + 4;           // of the sums in shared memory

  const uint8_t* w[kRows];    // w[i] is weight row row(i)
  const uint8_t* x[kTokens];  // and x[i] is token row(i)
  using Sum = SumOf<C::x_type>;
  using Sums = Sum[kSlabs][kTokens][4];
  Sums sums = {};

  GS_DEVICE static int row(int i) { return Lanes::kRows * i + Lanes::row(); }

  template <class Visit>
  GS_DEVICE static void for_each_sum(Visit visit) {
#pragma unroll
    for (int i = 0; i < kSlabs * kTokens * 4; ++i) visit(i / 4 / kTokens, i / 4 % kTokens, i % 4);
  }

  // Takes part `part` of `parts` interleaved ones of rows `k` long. `before_x` runs once, between the first loads of
  // weights and of tokens. `scale_of(element, weight row, token)` loads a block scale, for which a pass is one block,
  // or the scale and offset of packed weights.
  template <class BeforeX, class ScaleOf>
  GS_DEVICE void run(int k, int part, int parts, BeforeX before_x, ScaleOf scale_of) {
    static_assert(!C::blockwise || kStep == kBlock);
    uint32_t begin = part * kStep;
    bool first = true;
#pragma unroll 1
    do {
      const uint32_t at = begin + Lanes::piece() * kPiece;
      const int left = k - int(at);
      const size_t w_at = size_t(at / kPiece) * 16, x_at = size_t(at) * kBytes<C::x_type>;
      uint4 weights[C::unroll][kRows], tokens[C::unroll][kTokens][kWider];
      [[maybe_unused]] uint32_t groups[C::unroll][kRows];
#pragma unroll
      for (int u = 0; u < C::unroll; ++u)
#pragma unroll
        for (int i = 0; i < kRows; ++i) weights[u][i] = load_streaming(w[i] + w_at + 64 * u, 4 * kPiece * u < left);
      if constexpr (kPacked) {
#pragma unroll
        for (int u = 0; u < C::unroll; ++u)
#pragma unroll
          for (int i = 0; i < kRows; ++i)
            groups[u][i] = 4 * kPiece * u < left ? scale_of(at + 4 * kPiece * u, row(i), 0) : 0;
      }
      if (first) before_x();
      first = false;
      const auto load_tokens = [&](int u) {
#pragma unroll
        for (int i = 0; i < kTokens * kWider; ++i)  // only a packed row can end within a piece
          tokens[u][i / kWider][i % kWider] = load_cached(x[i / kWider] + x_at + 64 * u * kWider + i % kWider * 16,
                                                          4 * kPiece * u + kPacked * (i % kWider) * 8 < left);
      };
      // Beside packed weights the tokens take most of the registers, so they come only when they are needed.
#pragma unroll
      for (int u = 0; u < (kPacked ? 1 : C::unroll); ++u) load_tokens(u);
      const auto multiply_into = [&](Sums& into) {
#pragma unroll
        for (int u = 0; u < C::unroll; ++u) {
          if (kPacked && u) load_tokens(u);
#pragma unroll
          for (int q = 0; q < Lanes::kParts; ++q)
#pragma unroll
            for (int i = 0; i < kSlabs * kTokens; ++i) {
              const int slab = i / kTokens, t = i % kTokens, first_row = slab * kRows / kSlabs;
              if constexpr (kPacked) {
                Lanes::multiply(into[slab][t], &weights[u][first_row], &groups[u][first_row], tokens[u][t], q);
              } else {
                Lanes::multiply(into[slab][t], &weights[u][first_row], tokens[u][t], q);
              }
            }
        }
      };
      if constexpr (C::blockwise) {
        Sums scales, products = {};
        for_each_sum([&](int i, int t, int j) {
          const int token = t * Lanes::kRows + Lanes::token_of(j);
          scales[i][t][j] = begin < k ? scale_of(begin, i * 16 + Lanes::row_of(j), token) : 0.f;
        });
        multiply_into(products);
        for_each_sum(
            [&](int i, int t, int j) { sums[i][t][j] = fmaf(products[i][t][j], scales[i][t][j], sums[i][t][j]); });
      } else {
        multiply_into(sums);
      }
    } while ((begin += parts * kStep) < k);
    if constexpr (C::x_type != Type::I8)
      for_each_sum([&](int i, int t, int j) { sums[i][t][j] = Lanes::restore(sums[i][t][j]); });
  }

  // Writes the sums as [token][weight row].
  GS_DEVICE void save(Sum (&to)[C::tile_m][kPitch]) const {
#pragma unroll
    for (int i = 0; i < kSlabs; ++i)
#pragma unroll
      for (int j = 0; j < kTokens * 4; ++j)
        to[j / 4 * Lanes::kRows + Lanes::token_of(j % 4)][i * 16 + Lanes::row_of(j % 4)] = sums[i][j / 4][j % 4];
  }
};

}  // namespace gemmsmith::direct
