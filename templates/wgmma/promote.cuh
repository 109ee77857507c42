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
  GS_DEVICE void prepare(bool) {}

  GS_DEVICE void add(float* sums, const float* part, int) const {
#pragma unroll
    for (int i = 0; i < Width / 2; ++i) sums[i] += part[i];
  }
};

// With block scales, which come with the stage or else straight from memory, a stage ahead.
template <class C, int Width, bool Swapped = C::swap>
class Scaler {
  static constexpr int kRuns = Width / C::scale_run, kRows = 2 * Shape<C>::slabs;

 public:
  GS_DEVICE Scaler(const WgmmaParams& p, const Tile& tile, int first_slab)
      : blocks_(p.blocks), row_(first_slab * kSlab + fragment_row()) {
    if constexpr (!C::stages_scales) {
      const int first = tile.k_begin / kBlock;
#pragma unroll
      for (int i = 0; i < kRows; ++i)
        x_from_[i] =
            x_scales(blocks_, tile.group, lesser(tile.row + row(i), p.problem.m - 1)) + first * blocks_.x.block_stride;
#pragma unroll
      for (int i = 0; i < kRuns; ++i)
        w_from_[i] =
            w_scales(blocks_, tile.group, tile.col + i * C::scale_run, p.problem.n) + first * blocks_.w.block_stride;
      fetch();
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

  GS_DEVICE void prepare(bool more) {
#pragma unroll
    for (int i = 0; i < kRows * kRuns; ++i) factors_[i] = x_[i / kRuns] * w_[i % kRuns];
    pin<kRows * kRuns>(factors_);
    if (!C::stages_scales && more) fetch();
  }

  GS_DEVICE void add(float* sums, const float* part, int slab) const {
#pragma unroll
    for (int i = 0; i < Width / 2; ++i)
      sums[i] = fmaf(part[i], factors_[(2 * slab + i % 4 / 2) * kRuns + i / 4 * 8 / C::scale_run], sums[i]);
  }

 private:
  GS_DEVICE int row(int i) const { return row_ + i / 2 * kSlab + i % 2 * 8; }

  GS_DEVICE static float take(const float*& from, const BlockScales& scales) {
    float value;
    asm volatile("ld.global.L2::256B.f32 %0, [%1];" : "=f"(value) : "l"(from));
    from += scales.block_stride;
    return value;
  }

  GS_DEVICE void fetch() {
#pragma unroll
    for (int i = 0; i < kRows; ++i) x_[i] = take(x_from_[i], blocks_.x);
#pragma unroll
    for (int i = 0; i < kRuns; ++i) w_[i] = take(w_from_[i], blocks_.w);
  }

  const Blocks& blocks_;
  const int row_;
  const float *x_from_[kRows], *w_from_[kRuns];
  float x_[kRows], w_[kRuns], factors_[kRows * kRuns];
};

// In a swapped tile each column has a scale. They are too many to hold, so the stage must stay until they are used.
template <class C, int Width>
class Scaler<C, Width, true> {
 public:
  GS_DEVICE Scaler(const WgmmaParams&, const Tile&, int first_slab) : first_slab_(first_slab) {}
  GS_DEVICE void read(const StageScales<C>& scales) { scales_ = &scales; }
  GS_DEVICE void prepare(bool) {}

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
