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
  // or finds the scale and offset of packed weights.
  template <class BeforeX, class ScaleOf>
  GS_DEVICE void run(int k, int part, int parts, BeforeX before_x, ScaleOf scale_of) {
    static_assert(!C::blockwise || kStep == kBlock);
    const uint32_t first = part * kStep + Lanes::piece() * kPiece, stride = parts * kStep;
    [[maybe_unused]] Sums folds[kWider] = {};
    // A pass's loads must leave together, which ptxas allows only if none comes from the pass before. Packed weights
    // keep the multipliers so busy that it matters more to keep `before_x` out of the loop.
    Weights weights;
    if constexpr (kPacked) weights = load_weights(first, k, scale_of), before_x();
    bool started = kPacked;
#pragma unroll 1
    for (uint32_t begin = part * kStep, at = first;; started = true) {
      if constexpr (!kPacked) weights = load_weights(at, k, scale_of);
      if (!started) before_x();
      const Tokens tokens = load_tokens(at, k);
      [[maybe_unused]] Weights next;
      if constexpr (kOverlaps) next = load_weights(at + stride, k, scale_of);
      if constexpr (C::blockwise) {
        Sums scales, products = {};
        for_each_sum([&](int i, int t, int j) {
          const int token = t * Lanes::kRows + Lanes::token_of(j);
          scales[i][t][j] = begin < k ? scale_of(begin, i * 16 + Lanes::row_of(j), token) : 0.f;
        });
        multiply(products, weights, tokens);
        for_each_sum(
            [&](int i, int t, int j) { sums[i][t][j] = fmaf(products[i][t][j], scales[i][t][j], sums[i][t][j]); });
      } else if constexpr (kFolds) {
        multiply_folded(folds, weights, tokens);
      } else {
        multiply(sums, weights, tokens);
      }
      at += stride;
      if ((begin += stride) >= k) break;
      if constexpr (kOverlaps) {
        weights = next;
      } else if constexpr (kPacked) {
        weights = load_weights(at, k, scale_of);
      }
    }
    if constexpr (kFolds) unfold(folds);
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

 private:
  // A lone token would fill all the instruction's columns alike, at kWider loads a lane. Instead column c holds only
  // the lane's vector c % kWider, and each vector has sums of its own, in which just those columns mean anything.
  static constexpr bool kFolds = kPacked && C::one_token;
  // Widening takes as long as a trip to memory, so the two overlap where the registers allow.
  static constexpr bool kOverlaps = kPacked && !kFolds;

  struct Weights {
    uint4 pieces[C::unroll][kRows];
    uint32_t groups[C::unroll][kRows];
  };

  struct Tokens {
    uint4 pieces[C::unroll][kTokens][kWider];
  };

  // A lane's share of the pass in which its first element is `at`. What lies past `k` is zero.
  template <class ScaleOf>
  GS_DEVICE Weights load_weights(uint32_t at, int k, ScaleOf scale_of) const {
    const size_t offset = size_t(at / kPiece) * 16;
    Weights result = {};
#pragma unroll
    for (int u = 0; u < C::unroll; ++u)
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        const bool wanted = 4 * kPiece * u < k - int(at);
        result.pieces[u][i] = load_streaming(w[i] + offset + 64 * u, wanted);
        if constexpr (kPacked)
          result.groups[u][i] = Lanes::load_group(scale_of(at + 4 * kPiece * u, row(i), 0), wanted);
      }
    return result;
  }

  GS_DEVICE Tokens load_tokens(uint32_t at, int k) const {
    const size_t offset = size_t(at) * kBytes<C::x_type>;
    Tokens result;
#pragma unroll
    for (int u = 0; u < C::unroll; ++u)
#pragma unroll
      for (int i = 0; i < (kFolds ? 1 : kTokens * kWider); ++i) {
        const int vector = (kFolds ? Lanes::row() : i) % kWider;
        const bool wanted = 4 * kPiece * u + kPacked * vector * 8 < k - int(at);  // a packed row can end within a piece
        result.pieces[u][i / kWider][i % kWider] =
            load_cached(x[i / kWider] + offset + 64 * u * kWider + vector * 16, wanted);
      }
    return result;
  }

  GS_DEVICE static void multiply_folded(Sums (&into)[kWider], const Weights& weights, Tokens tokens) {
#pragma unroll
    for (int i = 0; i < C::unroll * Lanes::kParts; ++i) {
      const int u = i / Lanes::kParts, q = i % Lanes::kParts;
      tokens.pieces[u][0][q / 2] = tokens.pieces[u][0][0];
      Lanes::multiply(into[q / 2][0][0], weights.pieces[u], weights.groups[u], tokens.pieces[u][0], q);
    }
  }

  GS_DEVICE void unfold(const Sums (&folds)[kWider]) {
#pragma unroll
    for (int j = 0; j < 4; j += 2) {
      float sum = folds[0][0][0][j] + folds[1][0][0][j + 1];
      if constexpr (kWider == 4) {
        if (Lanes::piece() % 2) sum = folds[2][0][0][j] + folds[3][0][0][j + 1];
        sum += warp::from_partner(sum, 1);
      }
      sums[0][0][j] = sums[0][0][j + 1] = sum;
    }
  }

  GS_DEVICE static void multiply(Sums& into, const Weights& weights, const Tokens& tokens) {
#pragma unroll
    for (int u = 0; u < C::unroll; ++u)
#pragma unroll
      for (int q = 0; q < Lanes::kParts; ++q)
#pragma unroll
        for (int i = 0; i < kSlabs * kTokens; ++i) {
          const int slab = i / kTokens, t = i % kTokens, first = slab * kRows / kSlabs;
          if constexpr (kPacked) {
            Lanes::multiply(into[slab][t], &weights.pieces[u][first], &weights.groups[u][first], tokens.pieces[u][t],
                            q);
          } else {
            Lanes::multiply(into[slab][t], &weights.pieces[u][first], tokens.pieces[u][t], q);
          }
        }
  }
};

}  // namespace gemmsmith::direct
