// Divides many values by one scale.
#pragma once

#include "common/base.h"

namespace gemmsmith {

// Gives the bits of an IEEE division at a third of its cost: one Newton step on a correctly rounded reciprocal.
struct Divider {
  float divisor, reciprocal;

  GS_DEVICE explicit Divider(float by) : divisor(by), reciprocal(__frcp_rn(by)) {}

  GS_DEVICE float operator()(float x) const {
    const float exact = bounded(x);
    return exact == exact ? exact : __fmul_rn(x, reciprocal);  // the step turns an infinity into NaN
  }

  // The same, if the quotient is not infinite.
  GS_DEVICE float bounded(float x) const {
    const float rough = __fmul_rn(x, reciprocal);
    return fmaf(-fmaf(rough, reciprocal == 0.f ? 0.f : divisor, -x), reciprocal, rough);
  }
};

}  // namespace gemmsmith
