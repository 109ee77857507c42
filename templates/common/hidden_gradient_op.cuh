// The backward step at one element of an expert's hidden row. It knows nothing of where its values lie, so it serves a
// pass over rows as well as it would the epilogue of the product that gives `d_hidden`.
#pragma once

#include "activation_dispatch.cuh"

namespace gemmsmith {

struct HiddenGradient {
  float d_gate, d_up;
  float weighted_hidden;  // the operand of the second projection's weight gradient
  float d_weight;         // summed along the row, it is the routing weight's gradient
};

// `d_hidden` is the upstream gradient times the second projection, without the row's routing `weight`.
GS_DEVICE HiddenGradient differentiate_hidden(Activation kind, const ActivationConstants& constants, bool gated,
                                              float gate, float up, float d_hidden, float weight) {
  const Factor of_gate = gate_factor(kind, constants, gate);
  const Factor of_up = gated ? up_factor(kind, constants, up) : Factor{1.f, 0.f};
  const float hidden = of_gate.value * of_up.value, weighted = weight * d_hidden;
  return {weighted * of_gate.slope * of_up.value, weighted * of_gate.value * of_up.slope, weight * hidden,
          d_hidden * hidden};
}

}  // namespace gemmsmith
