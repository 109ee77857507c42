#pragma once

#include "common/params.h"

namespace gemmsmith {

// The router's choices. In its vectors a group is a token and an index is a slot.
struct Choices {
  Vector ids;
  Vector weights;  // null where this kernel does not apply them
  Counts valid;
  Vector expert_map;
  int64_t map_size;
  int64_t first_expert;
  int32_t experts;
  int32_t tokens;
  int32_t top_k;
};

struct DecodeParams {
  Choices choices;
  Operand x;
  Operand w;
  int64_t up_bytes;  // from a gate row to its up row
  int32_t n;
  int32_t k;
  int32_t parts;  // warps that share out the K of one slot
  bool gated;     // this and the next two are for the first projection
  Activation activation;
  ActivationConstants clamp;
  Vector w_scale;
  Vector bias;
  Gating gating;
  ScalesAlongK blocks;
  Output out;
  Prefetch prefetch;  // of the second projection
};

}  // namespace gemmsmith
