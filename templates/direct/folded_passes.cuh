// The passes of direct/dot.cuh over packed weights for a lone token.
//
// That token would fill all the instruction's columns alike, at kXPieces loads a lane. Instead it is folded: column c
// holds only the lane's piece c % kXPieces, and each piece has accumulators of its own, in which just those columns
// mean anything. Widening is then the limit, so every address is worked out once, and only a last pass asks where x
// ends.
#pragma once

#include "direct/config.h"
#include "direct_atom.cuh"

namespace gemmsmith::direct {

// `ScaleOf` is as in Dot::run.
template <class Dot, IsDotConfig C, class ScaleOf>
class FoldedPasses {
  using Mma = typename Dot::Mma;
  static constexpr int kRows = Dot::kRows, kXPieces = Dot::kXPieces, kPerPiece = Dot::kPerPiece;
  static constexpr int kLoadPieces = 4;  // of a row of w, in one load of a warp
  static_assert(Dot::kAtoms == 1 && Dot::kTokens == 1);

 public:
  GS_DEVICE FoldedPasses(Dot& dot, int k, ScaleOf scale_of) : dot_(dot), k_(k), scale_of_(scale_of) {
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      w_[i] = Mma::pinned(dot.w[i]);
      later_groups_[i] = i ? Mma::pinned(uint32_t(scale_of(0, Dot::row(i), 0) - scale_of(0, Dot::row(0), 0))) : 0;
    }
    groups_ = Mma::pinned(scale_of(0, Dot::row(0), 0));
    x_ = Mma::pinned(dot.x[0] + x_piece() * 16);
  }

  template <class BeforeX>
  GS_DEVICE void run(int part, int parts, BeforeX before_x) {
    const uint32_t stride = Mma::pinned(parts * Dot::kStep / kPerPiece);
    uint32_t piece = part * Dot::kStep / kPerPiece + Mma::piece();                     // of the lane's rows of w
    const auto begin = [&] { return piece / kLoadPieces * kLoadPieces * kPerPiece; };  // of the warp's pass
    Weights weights = load_weights(piece);
    before_x();
#pragma unroll 1
    while (begin() + Dot::kStep <= k_) {
      pass<true>(weights, piece);
      weights = load_weights(piece += stride);
    }
    if (__builtin_expect(begin() < k_, 0)) pass<false>(weights, piece);
    unfold();
  }

 private:
  struct Weights {
    uint4 pieces[C::unroll][kRows];
    uint32_t groups[C::unroll][kRows];  // the word of scales of each piece
  };

  using Token = uint4[C::unroll][kXPieces];

  GS_DEVICE static int x_piece() { return Mma::row() % kXPieces; }

  // What lies past K is zero.
  GS_DEVICE Weights load_weights(uint32_t piece) const {
    Weights result;
#pragma unroll
    for (int u = 0; u < C::unroll; ++u) {
      const uint32_t at = (piece + u * kLoadPieces) * kPerPiece;
      const uint32_t* groups = groups_ + (scale_of_(at, 0, 0) - scale_of_(0, 0, 0));
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        result.pieces[u][i] = load_streaming(w_[i] + (size_t(piece) + u * kLoadPieces) * 16, at < k_);
        result.groups[u][i] = Mma::load_group(groups + later_groups_[i], at < k_);
      }
    }
    return result;
  }

  // Unless the pass is `Whole`, a row can end within a piece of w.
  template <bool Whole>
  GS_DEVICE void pass(const Weights& weights, uint32_t piece) {
    Token token;
#pragma unroll
    for (int u = 0; u < C::unroll; ++u) {
      const bool wanted = Whole || (piece + u * kLoadPieces) * kPerPiece + x_piece() * 8 < k_;
      token[u][0] = load_cached(x_ + (size_t(piece) + u * kLoadPieces) * kXPieces * 16, wanted);
#pragma unroll
      for (int i = 1; i < kXPieces; ++i) token[u][i] = token[u][0];
    }
    const bool symmetric = Mma::template is_symmetric<C::unroll * kRows>(&weights.groups[0][0]);
    __builtin_expect(symmetric, 1) ? multiply<true>(weights, token) : multiply<false>(weights, token);
  }

  template <bool Symmetric>
  GS_DEVICE void multiply(const Weights& weights, const Token& token) {
#pragma unroll
    for (int i = 0; i < C::unroll * Mma::kParts; ++i) {
      const int u = i / Mma::kParts, q = i % Mma::kParts;
      Mma::template multiply<Symmetric>(folds_[q / 2], weights.pieces[u], weights.groups[u], token[u], q);
    }
  }

  GS_DEVICE void unfold() {
#pragma unroll
    for (int j = 0; j < 4; j += 2) {
      float sum = folds_[0][j] + folds_[1][j + 1];
      if constexpr (kXPieces == 4) {
        if (Mma::piece() % 2) sum = folds_[2][j] + folds_[3][j + 1];
        sum += warp::shuffle_xor(sum, 1);
      }
      dot_.acc[0][0][j] = dot_.acc[0][0][j + 1] = sum;
    }
  }

  Dot& dot_;
  const uint32_t k_;
  const ScaleOf scale_of_;
  const uint8_t *w_[kRows], *x_;
  const uint32_t* groups_;        // of the lane's first row
  uint32_t later_groups_[kRows];  // how many words on those of each row lie
  float folds_[kXPieces][4] = {};
};

}  // namespace gemmsmith::direct
