#pragma once

#include "common/params.h"

namespace gemmsmith {

// In its vectors of scales a group is a row and an index is a block.
struct CodesParams {
  Operand x;  // aligned to 16 bytes, as is `out`
  Vector x_scale;
  const int32_t* tokens;  // the row of x for each row of the result
  const float* weights;   // that each row's scales are multiplied by, or null
  Counts valid;
  Output out;
  Output out_scale;
  int32_t rows;
  int32_t width;
  int32_t scales;  // of one row
};

}  // namespace gemmsmith
