// The scales of an FP8 weight gradient, in which every row of both operands has its own for each stage.
#pragma once

#include "wgmma/promote.cuh"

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
// each accumulator, and beside the tensor cores a load from shared memory takes long. So it loads the next stage's
// scales as it adds, and while the product is under way it multiplies as many pairs of them as it has registers for.
template <class C, int Width>
class RowScalePromoter : public PromoterHooks<C> {
  static constexpr int kFragments = Width / 8;
  static constexpr int kSpare = C::consumer_registers - Width - 2 * kFragments - 24;  // 24 for addresses and counters
  static constexpr int kMultiplied = clamp(kSpare / 2, 0, kFragments);                // fragments
  static_assert(Traits<C>::atoms == 1 && C::passes == 1);

 public:
  GS_DEVICE RowScalePromoter(const WgmmaParams&, const Tile&, int first_atom)
      : row_(first_atom * kAtomRows + fragment_row()) {}

  GS_DEVICE void read(const StageScales<C>& scales) { scales_ = &scales; }

  GS_DEVICE void begin_tile() {
    load_x();
#pragma unroll
    for (int fragment = 0; fragment < kFragments; ++fragment) load_w(fragment);
  }

  GS_DEVICE void prepare(int) {
#pragma unroll
    for (int i = 0; i < 4 * kMultiplied; ++i) fence_operand(both_[i] = both(i));
  }

  // After a tile's last stage it loads from that stage again, which may be being refilled, and never uses the values.
  GS_DEVICE void add(float* acc, const float* product, int, int) {
#pragma unroll
    for (int fragment = 0; fragment < kFragments; ++fragment) {
#pragma unroll
      for (int i = 4 * fragment; i < 4 * fragment + 4; ++i)
        acc[i] = fmaf(product[i], fragment < kMultiplied ? both_[i] : both(i), acc[i]);
      load_w(fragment);
    }
    load_x();
  }

 private:
  GS_DEVICE void load_x() { x_[0] = scales_->x[row_], x_[1] = scales_->x[row_ + 8]; }

  GS_DEVICE void load_w(int fragment) {
    asm volatile("ld.shared.v2.f32 {%0, %1}, [%2];"
                 : "=f"(w_[fragment][0]), "=f"(w_[fragment][1])
                 : "r"(shared_address(scales_->w + 8 * fragment + fragment_col())));
  }

  GS_DEVICE float both(int i) const { return x_[i % 4 / 2] * w_[i / 4][i % 2]; }

  const int row_;
  const StageScales<C>* scales_;
  float x_[2], w_[kFragments][2], both_[Width / 2];
};

}  // namespace gemmsmith::wgmma
