#pragma once

#include "common/params.h"

namespace gemmsmith {

// A window of each group's weights. Its first row and column are multiples of 128.
struct DequantizeParams {
  Operand w;  // aligned to 16 bytes
  Vector row_scale;
  ScalesAlongK blocks;  // with null data if there are none
  Output out;           // of 16 bits, in aligned rows that have room for whole pieces of codes
  int32_t groups;
  int32_t n;
  int32_t k;
  int32_t first_row;
  int32_t first_col;
  int32_t rows;
  int32_t pieces;  // of codes, in a row of the window
};

}  // namespace gemmsmith
