// Ways to add one slab's product of a stage to its float32 sums. Each is made before the instructions are issued,
// prepares while they run, and adds after them.
#pragma once

#include "wgmma/batch.cuh"

namespace gemmsmith::wgmma {

template <int Width>
struct Adder {
  static constexpr bool kReadsStage = false;  // while it adds

  template <class C>
  GS_DEVICE Adder(Shared<C>&, int, int) {}

  GS_DEVICE void prepare() {}

  GS_DEVICE void add(float* sums, const float* part) const {
#pragma unroll
    for (int i = 0; i < Width / 2; ++i) sums[i] += part[i];
  }
};

// With block scales.
template <class C, int Width, bool Swapped = C::swap>
class Scaler {
  static constexpr int kRuns = Width / C::scale_run;

 public:
  static constexpr bool kReadsStage = false;

  GS_DEVICE Scaler(Shared<C>& shared, int stage, int slab) {
    const StageScales<C>& scales = shared.scales(stage);
#pragma unroll
    for (int i = 0; i < 2; ++i) x_[i] = scales.x[slab * kSlab + fragment_row() + 8 * i];
#pragma unroll
    for (int i = 0; i < kRuns; ++i) w_[i] = scales.w[i];
  }

  GS_DEVICE void prepare() {
#pragma unroll
    for (int i = 0; i < 2 * kRuns; ++i) factors_[i] = x_[i % 2] * w_[i / 2];
    pin<2 * kRuns>(factors_);
  }

  GS_DEVICE void add(float* sums, const float* part) const {
#pragma unroll
    for (int i = 0; i < Width / 2; ++i)
      sums[i] = fmaf(part[i], factors_[i / 4 * 8 / C::scale_run * 2 + i % 4 / 2], sums[i]);
  }

 private:
  float x_[2], w_[kRuns], factors_[2 * kRuns];
};

// In a swapped tile each column has a scale, which are too many to hold.
template <class C, int Width>
class Scaler<C, Width, true> {
 public:
  static constexpr bool kReadsStage = true;

  GS_DEVICE Scaler(Shared<C>& shared, int stage, int slab)
      : x_(shared.scales(stage).x), w_(shared.scales(stage).w[slab]) {}

  GS_DEVICE void prepare() {}

  GS_DEVICE void add(float* sums, const float* part) const {
#pragma unroll
    for (int i = 0; i < Width / 2; i += 4) {
      const float2 x = *reinterpret_cast<const float2*>(x_ + 2 * i + fragment_col());
#pragma unroll
      for (int j = 0; j < 4; ++j) sums[i + j] = fmaf(part[i + j], w_ * (j % 2 ? x.y : x.x), sums[i + j]);
    }
  }

 private:
  const float* x_;
  const float w_;
};

}  // namespace gemmsmith::wgmma
