// The promoter of an FP8 weight gradient whose columns, as a rule, have one scale for each 128 of them.
#pragma once

#include "wgmma/promote.cuh"

namespace gemmsmith::wgmma {

// Where a stage's scales are equal, it adds with one operation on each accumulator, as beside block-scaled weights.
// Elsewhere it reads them as it adds, which is slow, and for which the stage must stay. Both ways give the same bits.
template <class C, int Width>
class SharedScalePromoter : public PromoterHooks<C> {
  static_assert(Traits<C>::atoms == 1 && Width == kScaleBlock && Width == 4 * kWarp);

 public:
  GS_DEVICE SharedScalePromoter(const WgmmaParams&, const Tile&, int first_atom)
      : row_(first_atom * kAtomRows + fragment_row()) {}

  // Each pass's scales are loaded during the pass before, so that no instruction waits for them.
  GS_DEVICE void read(const StageScales<C>& scales) {
    next_ = &scales;
    x_[0] = scales.x[row_], x_[1] = scales.x[row_ + 8];
    load_w(scales, 0);
  }

  GS_DEVICE void prepare(int) { scales_ = next_; }

  GS_DEVICE void begin_pass(int pass) {
    int alike;
    __match_all_sync(warp::kAll, __float_as_uint(w_.x), &alike);
    shared_[pass] = __all_sync(warp::kAll, alike & (w_.y == w_.x) & (w_.z == w_.x) & (w_.w == w_.x));
    fence_operand(both_[pass][0] = x_[0] * w_.x), fence_operand(both_[pass][1] = x_[1] * w_.x);
    if (pass + 1 < C::passes) load_w(*scales_, pass + 1);
  }

  GS_DEVICE void add(float* acc, const float* product, int, int pass) const {
    if (__builtin_expect(shared_[pass], true)) {
#pragma unroll
      for (int i = 0; i < Width / 2; ++i) acc[i] = fmaf(product[i], both_[pass][i % 4 / 2], acc[i]);
      return;
    }
    const float x[2] = {scales_->x[row_], scales_->x[row_ + 8]};
#pragma unroll
    for (int first = 0; first < Width / 2; first += 4) {
      const float2 w = *reinterpret_cast<const float2*>(scales_->w + pass * Width + 2 * first + fragment_col());
#pragma unroll
      for (int i = first; i < first + 4; ++i) acc[i] = fmaf(product[i], x[i % 4 / 2] * (i % 2 ? w.y : w.x), acc[i]);
    }
  }

 private:
  GS_DEVICE void load_w(const StageScales<C>& scales, int pass) {
    w_ = reinterpret_cast<const float4*>(scales.w + pass * Width)[warp::lane()];
  }

  const int row_;
  const StageScales<C>* scales_;
  const StageScales<C>* next_;
  float4 w_;  // this lane's share of a pass
  float x_[2], both_[C::passes][2];
  bool shared_[C::passes];
};

}  // namespace gemmsmith::wgmma
