#pragma once

#include "common/params.h"

namespace gemmsmith {

struct TiledParams {
  Operand x;  // where K is not contiguous, row_bytes steps along K
  Operand w;
  Problem problem;
  int32_t units;        // the most tiles that any counts can make
  int32_t band_strips;  // see common/scheduler.h
  int32_t dies;         // that the hardware deals blocks to in turn, each with an L2 of its own

  // With gathering, row r of the product is row tokens[r] of x, times weights[r] if given.
  const int32_t* tokens;
  const float* weights;

  // With an activation.
  int64_t up_bytes;  // from a gate row to its up row
  Gating gating;
  Activation activation;
  ActivationConstants clamp;

  ScalesAlongK blocks;

  // Where a training step keeps what the activation takes, or null data. The up half lies `kept_up` elements on.
  Output kept;
  int64_t kept_up;
};

}  // namespace gemmsmith
