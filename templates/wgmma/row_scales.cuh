// The scales of an FP8 weight gradient, in which every row of both operands has its own for each stage.
#pragma once

#include "wgmma/instruction.cuh"

namespace gemmsmith::wgmma {

// One copying thread's share of them. A block's scales are contiguous.
template <class C>
class RowScaleLoader {
  static constexpr int kThreads = kCopyWarps * kWarp;

 public:
  GS_DEVICE RowScaleLoader(const WgmmaParams& p, const Tile& tile, int thread)
      : blocks_(p.blocks),
        thread_(thread),
        x_rows_(tile.rows),
        w_rows_(lesser(p.problem.n - tile.col, C::tile_n)),
        x_(blocks_.x.data + tile.k_begin / kScaleBlock * blocks_.x.block_stride + tile.row + thread),
        w_(blocks_.w.data + tile.k_begin / kScaleBlock * blocks_.w.block_stride + tile.col + thread) {}

  GS_DEVICE void load(StageScales<C>& to) {
    copy(to.x, x_, x_rows_, blocks_.x);
    copy(to.w, w_, w_rows_, blocks_.w);
  }

 private:
  template <int Count>
  GS_DEVICE void copy(float (&to)[Count], const float*& from, int rows, const BlockScales& scales) const {
#pragma unroll
    for (int i = 0; i < Count; i += kThreads)
      if (thread_ + i < rows) copy_word(to + thread_ + i, from + i);
    from += scales.block_stride;
  }

  const ScalesAlongK& blocks_;
  const int thread_, x_rows_, w_rows_;
  const float *x_, *w_;
};

// The promoter for them; see promote.cuh. Those of the columns are too many to hold, so the stage must stay until they
// are used. The first few are read while the product is under way.
template <class C, int Width>
class RowScalePromoter {
  static constexpr int kEarlyFragments = 4;

 public:
  GS_DEVICE RowScalePromoter(const WgmmaParams&, const Tile&, int first_atom)
      : row_(first_atom * kAtomRows + fragment_row()) {}

  GS_DEVICE void read(const StageScales<C>& scales) { scales_ = &scales; }

  GS_DEVICE void prepare(int) {
#pragma unroll
    for (int i = 0; i < 2 * Traits<C>::atoms; ++i) x_[i] = scales_->x[row_ + i / 2 * kAtomRows + i % 2 * 8];
#pragma unroll
    for (int i = 0; i < kEarlyFragments; ++i) early_[i] = w_scales_of(i);
  }

  // The two scales are not multiplied first, as a tiny gradient's would underflow.
  GS_DEVICE void add(float* acc, const float* product, int atom, int) const {
#pragma unroll
    for (int fragment = 0; fragment < Width / 8; ++fragment) {
      const float2 w = fragment < kEarlyFragments ? early_[fragment] : w_scales_of(fragment);
#pragma unroll
      for (int i = 4 * fragment; i < 4 * fragment + 4; ++i)
        acc[i] = fmaf(product[i] * x_[2 * atom + i % 4 / 2], i % 2 ? w.y : w.x, acc[i]);
    }
  }

 private:
  GS_DEVICE float2 w_scales_of(int fragment) const {
    return *reinterpret_cast<const float2*>(scales_->w + 8 * fragment + fragment_col());
  }

  const int row_;
  const StageScales<C>* scales_;
  float x_[2 * Traits<C>::atoms];
  float2 early_[kEarlyFragments];
};

}  // namespace gemmsmith::wgmma
