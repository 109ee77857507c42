// The activations, in float32: a struct for each row of ACTIVATIONS in codegen/vocabulary.py.
#pragma once

#include "common/base.h"

namespace gemmsmith {

// A gated layer computes gate(g) * up(u), and an ungated one gate(g). Comparisons must let NaN pass through.
// gate_slope and up_slope are the derivatives. At a kink they have the values that torch gives them.
template <Activation kind>
struct ActivationFn;

template <Activation kind>
concept IsActivation = requires(float value, const ActivationConstants& constants) {
  value = ActivationFn<kind>::gate(value, constants);
  value = ActivationFn<kind>::up(value, constants);
  value = ActivationFn<kind>::gate_slope(value, constants);
  value = ActivationFn<kind>::up_slope(value, constants);
};

// An activation may also name a kNeutralUp, which its up() turns into 1 whatever the constants are. A kernel that
// learns only at run time whether a layer is gated then needs no second copy of its code.
struct NeutralUp {
  bool exists;
  float value;

  template <class Fn>
  GS_DEVICE static NeutralUp of() {
    if constexpr (requires { Fn::kNeutralUp; }) {
      return {true, Fn::kNeutralUp};
    } else {
      return {};
    }
  }
};

// gate(g) or up(u), with its derivative.
struct Factor {
  float value, slope;
};

// The base of an activation that multiplies by `up` as it is.
struct UpUnchanged {
  static constexpr float kNeutralUp = 1.f;

  GS_DEVICE static float up(float u, const ActivationConstants&) { return u; }
  GS_DEVICE static float up_slope(float, const ActivationConstants&) { return 1.f; }
};

GS_DEVICE float times_sigmoid(float value, float argument) { return __fdividef(value, 1.f + __expf(-argument)); }
GS_DEVICE float at_most(float value, float limit) { return value > limit ? limit : value; }
GS_DEVICE float clamp_magnitude(float value, float limit) {
  return fabsf(value) > limit ? copysignf(limit, value) : value;
}

// Of times_sigmoid(value, argument) by `value`, where the argument has this slope.
GS_DEVICE float times_sigmoid_slope(float value, float argument, float argument_slope) {
  const float sigmoid = times_sigmoid(1.f, argument);
  return fmaf(sigmoid * (1.f - sigmoid) * value, argument_slope, sigmoid);
}

template <>
struct ActivationFn<Activation::Silu> : UpUnchanged {
  GS_DEVICE static float gate(float g, const ActivationConstants&) { return times_sigmoid(g, g); }
  GS_DEVICE static float gate_slope(float g, const ActivationConstants&) { return times_sigmoid_slope(g, g, 1.f); }
};

template <>
struct ActivationFn<Activation::Gelu> : UpUnchanged {
  GS_DEVICE static float gate(float g, const ActivationConstants&) { return 0.5f * g * (1.f + erff(g * 0.70710678f)); }
  GS_DEVICE static float gate_slope(float g, const ActivationConstants&) {
    return fmaf(0.39894228f * g, __expf(-0.5f * g * g), 0.5f * (1.f + erff(g * 0.70710678f)));
  }
};

template <>
struct ActivationFn<Activation::GeluTanh> : UpUnchanged {
  // (1 + tanh(z)) / 2 is sigmoid(2z).
  GS_DEVICE static float gate(float g, const ActivationConstants&) {
    return times_sigmoid(g, g * fmaf(g * g, 0.07135481f, 1.59576912f));
  }
  GS_DEVICE static float gate_slope(float g, const ActivationConstants&) {
    return times_sigmoid_slope(g, g * fmaf(g * g, 0.07135481f, 1.59576912f), fmaf(g * g, 3 * 0.07135481f, 1.59576912f));
  }
};

template <>
struct ActivationFn<Activation::Relu> : UpUnchanged {
  GS_DEVICE static float gate(float g, const ActivationConstants&) { return g < 0.f ? 0.f : g; }
  GS_DEVICE static float gate_slope(float g, const ActivationConstants&) { return g <= 0.f ? 0.f : 1.f; }
};

template <>
struct ActivationFn<Activation::Relu2> : UpUnchanged {
  GS_DEVICE static float gate(float g, const ActivationConstants&) { return g < 0.f ? 0.f : g * g; }
  GS_DEVICE static float gate_slope(float g, const ActivationConstants&) { return g < 0.f ? 0.f : 2.f * g; }
};

template <>
struct ActivationFn<Activation::SwigluClamped> {
  static constexpr float kNeutralUp = 0.f;

  GS_DEVICE static float gate(float g, const ActivationConstants& c) {
    g = at_most(g, c.limit);
    return times_sigmoid(g, c.alpha * g);
  }
  GS_DEVICE static float up(float u, const ActivationConstants& c) { return clamp_magnitude(u, c.limit) + 1.f; }
  GS_DEVICE static float gate_slope(float g, const ActivationConstants& c) {
    const float clamped = at_most(g, c.limit), slope = times_sigmoid_slope(clamped, c.alpha * clamped, c.alpha);
    return g > c.limit ? 0.f : slope;
  }
  GS_DEVICE static float up_slope(float u, const ActivationConstants& c) { return fabsf(u) > c.limit ? 0.f : 1.f; }
};

// It has no kNeutralUp, because a limit below 1 would clamp any.
template <>
struct ActivationFn<Activation::SiluClamped> {
  GS_DEVICE static float gate(float g, const ActivationConstants& c) {
    g = at_most(g, c.limit);
    return times_sigmoid(g, g);
  }
  GS_DEVICE static float up(float u, const ActivationConstants& c) { return clamp_magnitude(u, c.limit); }
  GS_DEVICE static float gate_slope(float g, const ActivationConstants& c) {
    const float clamped = at_most(g, c.limit), slope = times_sigmoid_slope(clamped, clamped, 1.f);
    return g > c.limit ? 0.f : slope;
  }
  GS_DEVICE static float up_slope(float u, const ActivationConstants& c) { return fabsf(u) > c.limit ? 0.f : 1.f; }
};

}  // namespace gemmsmith
