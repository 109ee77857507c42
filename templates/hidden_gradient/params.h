#pragma once

#include "common/params.h"

namespace gemmsmith {

// All matrices have the same 16-bit type, and a row for each sorted pair. A result with null data is left out.
struct HiddenGradientParams {
  Output preactivation;  // gate and up, in the order of the weights' rows
  Output d_hidden;       // not yet weighted; null data stands for zeros
  Vector weights;        // of the rows
  Counts valid;          // the results of the other rows are zero
  Output d_preactivation;
  Output weighted_hidden;
  float* d_weights;
  int32_t rows;
  int32_t inner;
  bool gated;
  bool interleaved;
  Activation activation;
  ActivationConstants clamp;
};

}  // namespace gemmsmith
