// Ways to add a stage's products to their float32 sums.
//
// One consumer's batch runs while the other adds. Any further work between two batches stalls the tensor cores, so it
// is moved to where the consumer's own batch runs: `read` takes a full stage, and `prepare` follows its first batch.
#pragma once

#include "wgmma/batch.cuh"

namespace gemmsmith::wgmma {

template <class C, int Width>
struct Adder {
  GS_DEVICE Adder(const WgmmaParams&, const Tile&, int) {}
  GS_DEVICE void read(const StageScales<C>&) {}
  GS_DEVICE void prepare(int) {}

  GS_DEVICE void add(float* sums, const float* part, int) const {
#pragma unroll
    for (int i = 0; i < Width / 2; ++i) sums[i] += part[i];
  }
};

// With block scales, which come with the stage or else straight from memory. Beside TMA a load can take longer
// than a stage, so it starts two stages ahead.
template <class C, int Width, bool Swapped = C::swap>
class Scaler {
  static constexpr int kRuns = Width / C::scale_run, kRows = 2 * Shape<C>::slabs;

 public:
  GS_DEVICE Scaler(const WgmmaParams& p, const Tile& tile, int first_slab)
      : blocks_(p.blocks), row_(first_slab * kSlab + fragment_row()) {
    if constexpr (!C::stages_scales) {
      // Any of a run's columns finds its scale. If all lanes named the same, ptxas would await the load at once, to
      // move it to a uniform register.
      const int first = tile.k_begin / kBlock, col = tile.col + fragment_col();
#pragma unroll
      for (int i = 0; i < kRows; ++i)
        x_from_[i] =
            x_scales(blocks_, tile.group, lesser(tile.row + row(i), p.problem.m - 1)) + first * blocks_.x.block_stride;
#pragma unroll
      for (int i = 0; i < kRuns; ++i)
        w_from_[i] =
            w_scales(blocks_, tile.group, col + i * C::scale_run, p.problem.n) + first * blocks_.w.block_stride;
      fetch(false), fetch(tile.k_size > kBlock);
    }
  }

  GS_DEVICE void read(const StageScales<C>& scales) {
    if constexpr (C::stages_scales) {
#pragma unroll
      for (int i = 0; i < kRows; ++i) x_[i] = scales.x[row(i)];
#pragma unroll
      for (int i = 0; i < kRuns; ++i) w_[i] = scales.w[i];
    }
  }

  // `left` counts the tile's stages from this one on.
  GS_DEVICE void prepare(int left) {
#pragma unroll
    for (int i = 0; i < kRows * kRuns; ++i) factors_[i] = x_[i / kRuns] * w_[i % kRuns];
    pin<kRows * kRuns>(factors_);
    if constexpr (!C::stages_scales) fetch(left > 2);
  }

  GS_DEVICE void add(float* sums, const float* part, int slab) const {
#pragma unroll
    for (int i = 0; i < Width / 2; ++i)
      sums[i] = fmaf(part[i], factors_[(2 * slab + i % 4 / 2) * kRuns + i / 4 * 8 / C::scale_run], sums[i]);
  }

 private:
  GS_DEVICE int row(int i) const { return row_ + i / 2 * kSlab + i % 2 * 8; }

  GS_DEVICE static float load(const float*& from, int64_t step) {
    float value;
    asm volatile("add.u64 %1, %1, %2; ld.global.L2::256B.f32 %0, [%1];" : "=f"(value), "+l"(from) : "l"(step * 4));
    return value;
  }

  // Loading the last block again is cheaper than a branch.
  GS_DEVICE void fetch(bool next) {
#pragma unroll
    for (int i = 0; i < kRows; ++i)
      x_[i] = later_x_[i], later_x_[i] = load(x_from_[i], next ? blocks_.x.block_stride : 0);
#pragma unroll
    for (int i = 0; i < kRuns; ++i)
      w_[i] = later_w_[i], later_w_[i] = load(w_from_[i], next ? blocks_.w.block_stride : 0);
  }

  const Blocks& blocks_;
  const int row_;
  const float *x_from_[kRows], *w_from_[kRuns];
  float x_[kRows], w_[kRuns], later_x_[kRows] = {}, later_w_[kRuns] = {}, factors_[kRows * kRuns];
};

// In a swapped tile each column has a scale. They are too many to hold, so the stage must stay until they are used.
template <class C, int Width>
class Scaler<C, Width, true> {
 public:
  GS_DEVICE Scaler(const WgmmaParams&, const Tile&, int first_slab) : first_slab_(first_slab) {}
  GS_DEVICE void read(const StageScales<C>& scales) { scales_ = &scales; }
  GS_DEVICE void prepare(int) {}

  GS_DEVICE void add(float* sums, const float* part, int slab) const {
    const float w = scales_->w[first_slab_ + slab];
#pragma unroll
    for (int i = 0; i < Width / 2; i += 4) {
      const float2 x = *reinterpret_cast<const float2*>(scales_->x + 2 * i + fragment_col());
#pragma unroll
      for (int j = 0; j < 4; ++j) sums[i + j] = fmaf(part[i + j], w * (j % 2 ? x.y : x.x), sums[i + j]);
    }
  }

 private:
  const int first_slab_;
  const StageScales<C>* scales_;
};

}  // namespace gemmsmith::wgmma
