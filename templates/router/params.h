#pragma once

#include "route/params.h"

namespace gemmsmith {

struct RouterParams {
  Operand x;
  Operand w;
  Vector logit_bias;
  Prefetch prefetch;  // of w, shared out among the blocks of all clusters
  RouteParams route;  // its logits have a type, which they are rounded to, but no data
  int32_t k;
  int32_t parts;  // of K, in each block
  bool rehearse;
};

}  // namespace gemmsmith
