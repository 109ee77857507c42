#pragma once

#include "route/params.h"

namespace gemmsmith {

struct RouterParams {
  Operand x;  // its rows lie less than 2^32 bytes apart, as do those of w
  Operand w;
  int32_t row_bytes;   // that are multiplied
  int32_t part_shift;  // each block divides its share of K into 1 << part_shift parts
  int32_t tiles;       // of experts
  Vector logit_bias;
  RouteParams route;  // its logits have a type, which they are rounded to, but no data
};

}  // namespace gemmsmith
