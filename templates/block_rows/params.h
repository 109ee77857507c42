#pragma once

#include "block_table/params.h"

namespace gemmsmith {

// What is quantized. Copy: rows, perhaps gathered and weighted. Activate: the hidden rows, from the pre-activation.
// HiddenGradient: the gradient of the pre-activation, and the weighted hidden rows.
enum class BlockSource : int32_t { Copy, Activate, HiddenGradient };

// A matrix in e4m3, in one or both of the layouts that its two products need. Null codes leave a layout out.
struct TwoLayouts {
  uint8_t* row_codes;     // [rows, width]
  float* row_scales;      // [blocks of columns, rows]
  uint8_t* column_codes;  // [blocks of rows, width, 128]
  float* column_scales;   // [blocks of rows, width]
  int64_t row_bytes;      // a multiple of 16
  int32_t width;
  bool shares_scales;  // columns of like size take the scale of their tile
};

// The inputs have 16 bits, and aligned rows of a multiple of 8 elements that lie less than 2^32 bytes apart. A
// pre-activation has its gate half first.
struct BlockRowsParams {
  const RowBlock* table;  // null for one group of all rows
  Operand in;
  Operand d_hidden;
  const int32_t* tokens;  // the row of `in` for each row; may be null
  const float* weights;   // of the rows; may be null
  TwoLayouts out;
  TwoLayouts weighted_hidden;
  float* d_weights;  // [blocks of columns, rows], to be summed
  int32_t rows;
  int32_t width;  // of `in`, or of one half of it
  Activation activation;
  ActivationConstants clamp;
};

}  // namespace gemmsmith
