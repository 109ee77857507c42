#pragma once

#include "common/params.h"

namespace gemmsmith {

struct DirectParams {
  Operand x;
  Operand w;
  Problem problem;
  ScalesAlongK blocks;
};

}  // namespace gemmsmith
