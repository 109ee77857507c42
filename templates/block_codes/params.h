#pragma once

#include "block_table/params.h"

namespace gemmsmith {

// The scale of a block's column is at group * group_stride + first_row / 128 * block_stride + column * row_stride.
struct BlockCodesParams {
  const RowBlock* table;
  Output in;              // [rows, width] bytes
  BlockScales scales;     // null data stands for ones
  uint8_t* column_codes;  // [blocks, width, 128]
  float* column_scales;   // [blocks, width]
  int32_t width;
};

}  // namespace gemmsmith
