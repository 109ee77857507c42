// The copy warps bring each stage's scales along with it. TMA would need them in one order and aligned.
#pragma once

#include "common/scales.cuh"
#include "wgmma/storage.cuh"

namespace gemmsmith::wgmma {

// One thread's share of a tile's block scales: a few rows of x, and perhaps one scale of w.
template <class C>
class BlockScaleLoader {
  static constexpr int kThreads = kCopyWarps * kWarp, kRows = (C::tile_m + kThreads - 1) / kThreads;

 public:
  GS_DEVICE BlockScaleLoader(const WgmmaParams& p, const Tile& tile, int thread) : blocks_(p.blocks), thread_(thread) {
    const int first = tile.k_begin / kScaleBlock;
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const int row = thread + i * kThreads;
      x_[i] = nullptr;
      if (row < tile.rows)
        x_[i] = x_scales(blocks_, tile.group, C::gather ? p.gather.tokens[tile.row + row] : tile.row + row) +
                first * blocks_.x.block_stride;
    }
    const int col = tile.col + (C::gated ? thread / 2 : thread) * C::rows_per_scale;
    w_ = w_scales(blocks_, tile.group, col, p.problem.n, C::gated && thread % 2) + first * blocks_.w.block_stride;
  }

  // The caller arrives on the stage's barrier after its copies.
  GS_DEVICE void load(StageScales<C>& to) {
#pragma unroll
    for (int i = 0; i < kRows; ++i)
      if (x_[i]) copy(to.x + thread_ + i * kThreads, x_[i], blocks_.x);
    if (thread_ < C::tile_n / C::rows_per_scale) copy(to.w + thread_, w_, blocks_.w);
  }

 private:
  GS_DEVICE static void copy(float* to, const float*& from, const BlockScales& scales) {
    copy_word(to, from);
    from += scales.block_stride;
  }

  const ScalesAlongK& blocks_;
  const int thread_;
  const float *x_[kRows], *w_;
};

// One thread's share of the scales of a tile's packed rows: its row of each atom.
template <class C>
class GroupScaleLoader {
  static constexpr int kAtoms = C::tile_n / kAtomRows;
  static_assert(kCopyWarps * kWarp == kAtomRows);

 public:
  GS_DEVICE GroupScaleLoader(const WgmmaParams& p, const Tile& tile, int thread)
      : blocks_(p.blocks), thread_(thread), last_(p.problem.k - 1), k_(tile.k_begin) {
#pragma unroll
    for (int i = 0; i < kAtoms; ++i)
      rows_[i] = group_scales(blocks_, tile.group, tile.col + (C::gated ? i / 2 : i) * kAtomRows + thread, p.problem.n,
                              C::gated && i % 2);
  }

  GS_DEVICE void load(StageScales<C>& to) {
#pragma unroll 1
    for (uint32_t k = 0; k < C::tile_k; k += 1u << shift()) {
      const uint32_t word = k / kPerScaleWord<C::w_type>, group = lesser(k_ + k, last_) >> shift();
#pragma unroll
      for (int i = 0; i < kAtoms; ++i)
        copy_word(place(to, word, i * kAtomRows + thread_),
                  rows_[i] + uint64_t(group) * uint32_t(blocks_.w.block_stride));
    }
    k_ += C::tile_k;
  }

 private:
  GS_DEVICE int shift() const { return word_shift<C::w_type>(blocks_.group_shift); }

  GS_DEVICE static uint32_t* place(StageScales<C>& in, uint32_t word, uint32_t row) {
    if constexpr (kIsMicroscaled<C::w_type>) {
      return &in.w[word][row];
    } else {
      return &in.w[word / 2][row].x + word % 2;
    }
  }

  const ScalesAlongK& blocks_;
  const uint32_t thread_, last_;
  uint32_t k_;
  const uint32_t* rows_[kAtoms];
};

}  // namespace gemmsmith::wgmma
