#pragma once

#include "common/params.h"

namespace gemmsmith {

// Scales and fingerprints are contiguous, with one for each 128 x 128 tile of each matrix.
struct BlockWeightsParams {
  Operand w;            // with aligned rows of a multiple of 8 elements
  uint8_t* codes;       // [groups, rows, width rounded up to 16]; may be null
  uint8_t* transposed;  // [groups, width, rows rounded up to 16]; may be null
  float* scales;
  int64_t* held;            // the fingerprints of the tiles that the codes were made from; may be null
  const int64_t* expected;  // those of `w`, if they are known; it needs `held`
  int64_t* found;           // receives those of `w`; may be null
  int32_t rows;
  int32_t width;
  int32_t tiles;
  int32_t tiles_per_block;  // at most 32
};

}  // namespace gemmsmith
