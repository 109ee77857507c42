// Promotion: adding a stage's FP8 product to the float32 accumulators.
//
// One consumer's commit group runs while the other adds. Any further work between two groups stalls the tensor cores,
// so it is done while the consumer's own group runs.
#pragma once

#include "wgmma/instruction.cuh"

namespace gemmsmith::wgmma {

// Where the main loop lets a promoter work, beside its `add`. Each hides those that it needs.
template <class C>
struct PromoterHooks {
  GS_DEVICE void read(const StageScales<C>&) {}  // when a stage is full
  GS_DEVICE void begin_tile() {}                 // before the first instruction
  GS_DEVICE void prepare(int /* left */) {}      // in a stage's first pass; `left` counts the stages from this one on
  GS_DEVICE void begin_pass(int /* pass */) {}   // after the first instructions of each pass
};

template <class C, int Width>
struct PlainPromoter : PromoterHooks<C> {
  GS_DEVICE PlainPromoter(const WgmmaParams&, const Tile&, int) {}

  GS_DEVICE void add(float* acc, const float* product, int, int) const {
#pragma unroll
    for (int i = 0; i < Width / 2; ++i) acc[i] += product[i];
  }
};

// With block scales, which come with the stage or else straight from memory. Beside TMA a load can take longer
// than a stage, so it starts two stages ahead.
template <class C, int Width, bool Swapped = C::swap>
class ScalingPromoter : public PromoterHooks<C> {
  static constexpr int kWScales = C::tile_n / C::rows_per_scale, kRows = 2 * Traits<C>::atoms;

 public:
  GS_DEVICE ScalingPromoter(const WgmmaParams& p, const Tile& tile, int first_atom)
      : blocks_(p.blocks), row_(first_atom * kAtomRows + fragment_row()) {
    if constexpr (!C::scales_in_stages) {
      // Any of the columns that share a scale finds it. If all lanes named the same, ptxas would await the load at
      // once, to move it to a uniform register.
      const int first = tile.k_begin / kScaleBlock, col = tile.col + fragment_col();
#pragma unroll
      for (int i = 0; i < kRows; ++i)
        x_from_[i] =
            x_scales(blocks_, tile.group, lesser(tile.row + row(i), p.problem.m - 1)) + first * blocks_.x.block_stride;
#pragma unroll
      for (int i = 0; i < kWScales; ++i)
        w_from_[i] =
            w_scales(blocks_, tile.group, col + i * C::rows_per_scale, p.problem.n) + first * blocks_.w.block_stride;
      fetch(false), fetch(tile.k_size > kScaleBlock);
    }
  }

  GS_DEVICE void read(const StageScales<C>& scales) {
    if constexpr (C::scales_in_stages) {
#pragma unroll
      for (int i = 0; i < kRows; ++i) x_[i] = scales.x[row(i)];
#pragma unroll
      for (int i = 0; i < kWScales; ++i) w_[i] = scales.w[i];
    }
  }

  GS_DEVICE void prepare(int left) {
#pragma unroll
    for (int i = 0; i < kRows * kWScales; ++i) scale_products_[i] = x_[i / kWScales] * w_[i % kWScales];
    fence_operand<kRows * kWScales>(scale_products_);
    if constexpr (!C::scales_in_stages) fetch(left > 2);
  }

  GS_DEVICE void add(float* acc, const float* product, int atom, int pass) const {
#pragma unroll
    for (int i = 0; i < Width / 2; ++i) {
      const int col = pass * Width + i / 4 * 8;
      acc[i] = fmaf(product[i], scale_products_[(2 * atom + i % 4 / 2) * kWScales + col / C::rows_per_scale], acc[i]);
    }
  }

 private:
  GS_DEVICE int row(int i) const { return row_ + i / 2 * kAtomRows + i % 2 * 8; }

  GS_DEVICE static float load(const float*& from, int64_t step) {
    float value;
    asm volatile("add.u64 %1, %1, %2; ld.global.L2::256B.f32 %0, [%1];" : "=f"(value), "+l"(from) : "l"(step * 4));
    return value;
  }

  // Loading the last scale again is cheaper than a branch.
  GS_DEVICE void fetch(bool next) {
#pragma unroll
    for (int i = 0; i < kRows; ++i)
      x_[i] = later_x_[i], later_x_[i] = load(x_from_[i], next ? blocks_.x.block_stride : 0);
#pragma unroll
    for (int i = 0; i < kWScales; ++i)
      w_[i] = later_w_[i], later_w_[i] = load(w_from_[i], next ? blocks_.w.block_stride : 0);
  }

  const ScalesAlongK& blocks_;
  const int row_;
  const float *x_from_[kRows], *w_from_[kWScales];
  float x_[kRows], w_[kWScales], later_x_[kRows] = {}, later_w_[kWScales] = {}, scale_products_[kRows * kWScales];
};

// In a swapped tile each column has a scale. They are too many to hold, so the stage must stay until they are used.
template <class C, int Width>
class ScalingPromoter<C, Width, true> : public PromoterHooks<C> {
 public:
  GS_DEVICE ScalingPromoter(const WgmmaParams&, const Tile&, int first_atom) : first_atom_(first_atom) {}
  GS_DEVICE void read(const StageScales<C>& scales) { scales_ = &scales; }

  GS_DEVICE void add(float* acc, const float* product, int atom, int) const {
    const float w = scales_->w[first_atom_ + atom];
#pragma unroll
    for (int i = 0; i < Width / 2; i += 4) {
      const float2 x = *reinterpret_cast<const float2*>(scales_->x + 2 * i + fragment_col());
#pragma unroll
      for (int j = 0; j < 4; ++j) acc[i + j] = fmaf(product[i + j], w * (j % 2 ? x.y : x.x), acc[i + j]);
    }
  }

 private:
  const int first_atom_;
  const StageScales<C>* scales_;
};

}  // namespace gemmsmith::wgmma
