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

// One thread's share of the scales of a tile's packed rows: every few words of four rows that are neighbours in memory.
template <class C>
class GroupScaleLoader {
  static constexpr int kRows = 4, kLanes = C::tile_n / kRows, kWordsAtOnce = kCopyWarps * kWarp / kLanes;
  static constexpr int kPasses = ceil_div(C::tile_k / kPerScaleWord<C::w_type>, kWordsAtOnce);
  static_assert(kWordsAtOnce * kLanes == kCopyWarps * kWarp);

 public:
  GS_DEVICE GroupScaleLoader(const WgmmaParams& p, const Tile& tile, uint32_t thread)
      : p_(p), place_(thread % kLanes * kRows), first_word_(thread / kLanes), k_(tile.k_begin) {
    // The inverse of StageScales::place.
    const ScalesAlongK& b = p.blocks;
    const bool halves = C::gated && b.row_step == 1;
    const int step = C::gated ? b.row_step : 1;
    const int row = tile.col * step + (halves ? place_ / 16 * 8 + place_ % 8 : place_);
    from_ = reinterpret_cast<const uint32_t*>(b.w.data) + tile.group * b.w.group_stride + row +
            (halves && place_ / 8 % 2 ? b.up_row : 0);
    rows_ = lesser(p.problem.n * step - row, kRows);
    at_once_ = rows_ == kRows && (reinterpret_cast<size_t>(from_) / 4 | b.w.block_stride) % kRows == 0;
  }

  // Rows past the end keep their stale scales, which reach only results that are never stored.
  GS_DEVICE void load(StageScales<C>& to) {
    const uint32_t last_word = uint32_t(C::tile_k - 1) >> shift();
    if (at_once_) {
#pragma unroll
      for (int i = 0; i < kPasses; ++i)
        if (const uint32_t word = first_word_ + i * kWordsAtOnce; word <= last_word)
          copy_four_words(to.w[word] + place_, source(word));
    } else if (rows_ > 0) {
#pragma unroll 1
      for (uint32_t word = first_word_; word <= last_word; word += kWordsAtOnce)
#pragma unroll
        for (int i = 0; i < kRows; ++i)
          if (i < rows_) copy_word(to.w[word] + place_ + i, source(word) + i);
    }
    k_ += C::tile_k;
  }

 private:
  GS_DEVICE int shift() const { return word_shift<C::w_type>(p_.blocks.group_shift); }

  // Of a word of this stage. Past the end of K, where x is zero, the last word repeats.
  GS_DEVICE const uint32_t* source(uint32_t word) const {
    const uint32_t along = lesser((k_ >> shift()) + word, uint32_t(p_.problem.k - 1) >> shift());
    return from_ + uint64_t(along) * uint32_t(p_.blocks.w.block_stride);
  }

  const WgmmaParams& p_;
  const uint32_t place_, first_word_;
  uint32_t k_;
  const uint32_t* from_;
  int rows_;      // that exist
  bool at_once_;  // all do, and are aligned
};

}  // namespace gemmsmith::wgmma
