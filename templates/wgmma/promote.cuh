// Ways to add a stage's products to their float32 sums.
//
// While one consumer adds, the other multiplies. That takes no longer than the adding and all else that lies between
// two batches, so whatever can is done while the consumer's own batch runs.
#pragma once

#include "wgmma/batch.cuh"

namespace gemmsmith::wgmma {

template <class C, int Width>
struct Adder {
  GS_DEVICE void read(Shared<C>&, int, int) {}
  GS_DEVICE void prepare() {}

  GS_DEVICE void add(float* sums, const float* part, int) const {
#pragma unroll
    for (int i = 0; i < Width / 2; ++i) sums[i] += part[i];
  }
};

// With block scales. Once it has prepared, it can read those of the next stage.
template <class C, int Width, bool Swapped = C::swap>
class Scaler {
  static constexpr int kRuns = Width / C::scale_run, kRows = 2 * Shape<C>::slabs;

 public:
  GS_DEVICE void read(Shared<C>& shared, int stage, int first_slab) {
    const StageScales<C>& scales = shared.scales(stage);
#pragma unroll
    for (int i = 0; i < kRows; ++i) x_[i] = scales.x[(first_slab + i / 2) * kSlab + fragment_row() + i % 2 * 8];
#pragma unroll
    for (int i = 0; i < kRuns; ++i) w_[i] = scales.w[i];
  }

  GS_DEVICE void prepare() {
#pragma unroll
    for (int i = 0; i < kRows * kRuns; ++i) factors_[i] = x_[i / kRuns] * w_[i % kRuns];
    pin<kRows * kRuns>(factors_);
  }

  GS_DEVICE void add(float* sums, const float* part, int slab) const {
#pragma unroll
    for (int i = 0; i < Width / 2; ++i)
      sums[i] = fmaf(part[i], factors_[(2 * slab + i % 4 / 2) * kRuns + i / 4 * 8 / C::scale_run], sums[i]);
  }

 private:
  float x_[kRows], w_[kRuns], factors_[kRows * kRuns];
};

// In a swapped tile each column has a scale. They are too many to hold, so the stage must stay until they are used.
template <class C, int Width>
class Scaler<C, Width, true> {
 public:
  GS_DEVICE void read(Shared<C>& shared, int stage, int first_slab) {
    x_ = shared.scales(stage).x, w_ = shared.scales(stage).w + first_slab;
  }

  GS_DEVICE void prepare() {}

  GS_DEVICE void add(float* sums, const float* part, int slab) const {
    const float w = w_[slab];
#pragma unroll
    for (int i = 0; i < Width / 2; i += 4) {
      const float2 x = *reinterpret_cast<const float2*>(x_ + 2 * i + fragment_col());
#pragma unroll
      for (int j = 0; j < 4; ++j) sums[i + j] = fmaf(part[i + j], w * (j % 2 ? x.y : x.x), sums[i + j]);
    }
  }

 private:
  const float *x_, *w_;
};

}  // namespace gemmsmith::wgmma
