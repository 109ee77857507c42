#pragma once

#include "common/params.h"

namespace gemmsmith {

// Each row of out is a weighted sum of rows of y. In a Vector, group_stride steps over rows.
struct CombineParams {
  Vector y;
  Vector positions;  // which rows of y: top_k for each row of out, or the sizes[row] from starts[row]
  Vector weights;    // shaped like positions
  const int32_t* starts;
  const int32_t* sizes;
  Output out;
  Counts valid;
  int32_t y_rows;
  int32_t rows;
  int32_t width;
  int32_t top_k;
  int32_t pieces;  // segments of a row; a warp takes one
};

}  // namespace gemmsmith
