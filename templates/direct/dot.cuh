// Dot products of a few weight rows with a few tokens, straight from memory into the matrix instruction.
//
// Weights take the instruction's 16-row side. A dot product allows any order of K, so each lane feeds the instruction
// from its own 16 consecutive bytes and nothing is staged. A warp takes K in passes of kStep elements.
#pragma once

#include "common/numeric.cuh"
#include "common/scales.cuh"
#include "direct/config.h"
#include "direct/folded_passes.cuh"
#include "direct_atom.cuh"

namespace gemmsmith::direct {

// One warp's part of a tile of C::tile_m tokens by C::tile_n weight rows.
template <IsDotConfig C>
struct Dot {
  using Mma = Atom<C::x_type, C::w_type>;
  static constexpr int kRows = C::tile_n / Mma::kRows, kTokens = C::tile_m / Mma::kRows;  // that a lane reads
  static constexpr int kAtoms = C::tile_n / 16;                                           // along the rows of w
  static constexpr bool kPacked = kIsPacked<C::w_type>;
  static constexpr int kXPieces = kBits<C::x_type> / kBits<C::w_type>;  // pieces of x for each piece of w
  static constexpr int kPerPiece = 128 / kBits<C::w_type>;              // weights in 16 bytes
  static constexpr int kStep = 4 * kPerPiece * C::unroll;               // of K, for a warp in one pass
  static constexpr int kPitch = C::tile_n + 4;                          // of the partial sums in shared memory

  const uint8_t* w[kRows];    // w[i] is weight row row(i)
  const uint8_t* x[kTokens];  // and x[i] is token row(i)
  using Accumulator = AccumulatorOf<C::x_type>;
  using Accumulators = Accumulator[kAtoms][kTokens][4];
  Accumulators acc = {};

  GS_DEVICE static int row(int i) { return Mma::kRows * i + Mma::row(); }

  template <class Visit>
  GS_DEVICE static void for_each_accumulator(Visit visit) {
#pragma unroll
    for (int i = 0; i < kAtoms * kTokens * 4; ++i) visit(i / 4 / kTokens, i / 4 % kTokens, i % 4);
  }

  // Takes part `part` of `parts` interleaved ones of rows `k` long. `before_x` runs once, between the first loads of
  // weights and of tokens. `scale_of(element, weight row, token)` loads a block scale, for which a pass is one block,
  // or finds the word of scales of packed weights.
  template <class BeforeX, class ScaleOf>
  GS_DEVICE void run(int k, int part, int parts, BeforeX before_x, ScaleOf scale_of) {
    if constexpr (kPacked && C::one_token && Mma::kCanFold) {
      FoldedPasses<Dot, C, ScaleOf>(*this, k, scale_of).run(part, parts, before_x);
    } else {
      run_passes(k, part, parts, before_x, scale_of);
    }
    if constexpr (C::x_type != Type::I8)
      for_each_accumulator([&](int i, int t, int j) { acc[i][t][j] = Mma::restore(acc[i][t][j]); });
  }

  // Writes the accumulators as [token][weight row].
  GS_DEVICE void save(Accumulator (&to)[C::tile_m][kPitch]) const {
#pragma unroll
    for (int i = 0; i < kAtoms; ++i)
#pragma unroll
      for (int j = 0; j < kTokens * 4; ++j)
        to[j / 4 * Mma::kRows + Mma::token_of(j % 4)][i * 16 + Mma::row_of(j % 4)] = acc[i][j / 4][j % 4];
  }

 private:
  struct Weights {
    uint4 pieces[C::unroll][kRows];
    uint32_t groups[C::unroll][kRows];  // the word of scales of each packed piece
  };

  struct Tokens {
    uint4 pieces[C::unroll][kTokens][kXPieces];
  };

  template <class BeforeX, class ScaleOf>
  GS_DEVICE void run_passes(int k, int part, int parts, BeforeX before_x, ScaleOf scale_of) {
    static_assert(!C::blockwise || kStep == kScaleBlock);
    const uint32_t first = part * kStep + Mma::piece() * kPerPiece, stride = parts * kStep;
    // A pass's loads must leave together, which ptxas allows only if none comes from the pass before. Packed weights
    // keep the arithmetic units so busy that it matters more to keep `before_x` out of the loop.
    Weights weights;
    if constexpr (kPacked) weights = load_weights(first, k, scale_of), before_x();
    bool started = kPacked;
#pragma unroll 1
    for (uint32_t begin = part * kStep, at = first;; started = true) {
      if constexpr (!kPacked) weights = load_weights(at, k, scale_of);
      if (!started) before_x();
      const Tokens tokens = load_tokens(at, k);
      [[maybe_unused]] Weights next;
      // Widening takes as long as a trip to memory, so the two overlap.
      if constexpr (kPacked) next = load_weights(at + stride, k, scale_of);
      if constexpr (C::blockwise) {
        Accumulators scales, products = {};
        for_each_accumulator([&](int i, int t, int j) {
          const int token = t * Mma::kRows + Mma::token_of(j);
          scales[i][t][j] = begin < k ? scale_of(begin, i * 16 + Mma::row_of(j), token) : 0.f;
        });
        multiply(products, weights, tokens);
        for_each_accumulator(
            [&](int i, int t, int j) { acc[i][t][j] = fmaf(products[i][t][j], scales[i][t][j], acc[i][t][j]); });
      } else {
        multiply(acc, weights, tokens);
      }
      at += stride;
      if ((begin += stride) >= k) break;
      if constexpr (kPacked) weights = next;
    }
  }

  // A lane's share of the pass in which its first element is `at`. What lies past `k` is zero.
  template <class ScaleOf>
  GS_DEVICE Weights load_weights(uint32_t at, int k, ScaleOf scale_of) const {
    const size_t offset = size_t(at / kPerPiece) * 16;
    Weights result = {};
#pragma unroll
    for (int u = 0; u < C::unroll; ++u)
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        const bool wanted = 4 * kPerPiece * u < k - int(at);
        result.pieces[u][i] = load_streaming(w[i] + offset + 64 * u, wanted);
        if constexpr (kPacked)
          result.groups[u][i] = Mma::load_group(scale_of(at + 4 * kPerPiece * u, row(i), 0), wanted);
      }
    return result;
  }

  GS_DEVICE Tokens load_tokens(uint32_t at, int k) const {
    const size_t offset = size_t(at) * kBytes<C::x_type>;
    Tokens result;
#pragma unroll
    for (int u = 0; u < C::unroll; ++u)
#pragma unroll
      for (int i = 0; i < kTokens * kXPieces; ++i) {
        const int piece = i % kXPieces;
        // A packed row can end within a piece.
        const bool wanted = 4 * kPerPiece * u + kPacked * piece * 8 < k - int(at);
        result.pieces[u][i / kXPieces][i % kXPieces] =
            load_cached(x[i / kXPieces] + offset + 64 * u * kXPieces + piece * 16, wanted);
      }
    return result;
  }

  GS_DEVICE static void multiply(Accumulators& into, const Weights& weights, const Tokens& tokens) {
#pragma unroll
    for (int u = 0; u < C::unroll; ++u)
#pragma unroll
      for (int q = 0; q < Mma::kParts; ++q)
#pragma unroll
        for (int i = 0; i < kAtoms * kTokens; ++i) {
          const int atom = i / kTokens, t = i % kTokens, first = atom * kRows / kAtoms;
          if constexpr (kPacked) {
            Mma::multiply(into[atom][t], &weights.pieces[u][first], &weights.groups[u][first], tokens.pieces[u][t], q);
          } else {
            Mma::multiply(into[atom][t], &weights.pieces[u][first], tokens.pieces[u][t], q);
          }
        }
  }
};

}  // namespace gemmsmith::direct
