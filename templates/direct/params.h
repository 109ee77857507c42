#pragma once

#include "common/params.h"

namespace gemmsmith {

struct DirectParams {
  Operand x;
  Operand w;
  Problem problem;
  ScalesAlongK blocks;
  Prefetch prefetch;  // of dense weights, while the kernel before ends
};

}  // namespace gemmsmith
