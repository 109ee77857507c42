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

// The promoter for them; see promote.cuh. Between two commit groups there is time for little more than one operation on
// each accumulator, and for no load. So while the product is under way it reads all its scales, and multiplies as many
// pairs of them as it has registers for.
template <class C, int Width>
class RowScalePromoter {
  static constexpr int kFragments = Width / 8;
  static constexpr int kSpare = C::consumer_registers - Width - 2 * kFragments - 24;  // 24 for addresses and counters
  static constexpr int kMultiplied = clamp(kSpare / 2, 0, kFragments);                // fragments
  static_assert(Traits<C>::atoms == 1 && C::passes == 1);

 public:
  GS_DEVICE RowScalePromoter(const WgmmaParams&, const Tile&, int first_atom)
      : row_(first_atom * kAtomRows + fragment_row()) {}

  GS_DEVICE void read(const StageScales<C>& scales) { scales_ = &scales; }

  GS_DEVICE void prepare(int) {
    x_[0] = scales_->x[row_], x_[1] = scales_->x[row_ + 8];
#pragma unroll
    for (int i = 0; i < kFragments; ++i) {
      const float2 w = *reinterpret_cast<const float2*>(scales_->w + 8 * i + fragment_col());
      w_[i][0] = w.x, w_[i][1] = w.y;
    }
#pragma unroll
    for (int i = 0; i < 4 * kMultiplied; ++i) fence_operand(both_[i] = both(i));
  }

  GS_DEVICE void add(float* acc, const float* product, int, int) const {
#pragma unroll
    for (int i = 0; i < Width / 2; ++i) acc[i] = fmaf(product[i], i < 4 * kMultiplied ? both_[i] : both(i), acc[i]);
  }

 private:
  GS_DEVICE float both(int i) const { return x_[i % 4 / 2] * w_[i / 4][i % 2]; }

  const int row_;
  const StageScales<C>* scales_;
  float x_[2], w_[kFragments][2], both_[Width / 2];
};

}  // namespace gemmsmith::wgmma
