// The activations of an expert, in float32.
#pragma once

#include "common/base.h"

namespace gemmsmith {

GS_DEVICE float times_sigmoid(float value, float argument) { return __fdividef(value, 1.f + __expf(-argument)); }

// Comparisons are written so that NaN passes through.
GS_DEVICE float activate(Activation kind, const Clamp& clamp, float x) {
  switch (kind) {
    case Activation::Silu:
      return times_sigmoid(x, x);
    case Activation::Gelu:
      return 0.5f * x * (1.f + erff(x * 0.70710678f));
    case Activation::GeluTanh:  // (1 + tanh(z)) / 2 is sigmoid(2z)
      return times_sigmoid(x, x * fmaf(x * x, 0.07135481f, 1.59576912f));
    case Activation::Relu:
      return x < 0.f ? 0.f : x;
    case Activation::Relu2:
      return x < 0.f ? 0.f : x * x;
    case Activation::SwigluClamped:
      x = x > clamp.limit ? clamp.limit : x;
      return times_sigmoid(x, clamp.alpha * x);
    default:
      return x;
  }
}

GS_DEVICE float activate(Activation kind, const Clamp& clamp, float gate, float up) {
  if (kind == Activation::SwigluClamped) up = (fabsf(up) > clamp.limit ? copysignf(clamp.limit, up) : up) + 1.f;
  return activate(kind, clamp, gate) * up;
}

// Calls `with(kind)` in a branch for each kind, where the compiler knows it.
template <class With>
GS_DEVICE auto with_known(Activation kind, With with) {
  switch (kind) {
    case Activation::Silu:
      return with(Activation::Silu);
    case Activation::Gelu:
      return with(Activation::Gelu);
    case Activation::GeluTanh:
      return with(Activation::GeluTanh);
    case Activation::Relu:
      return with(Activation::Relu);
    case Activation::Relu2:
      return with(Activation::Relu2);
    default:
      return with(Activation::SwigluClamped);
  }
}

}  // namespace gemmsmith
