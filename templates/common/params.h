// What the host tells a kernel. The generator reads every params.h and writes the layouts to the manifest, so keep
// to one plain field a line. Strides count elements unless their name says bytes.
#pragma once

#include <stdint.h>

#include "vocabulary.h"

namespace gemmsmith {

// Dense: one product. Stacked: the groups' rows follow one another in x. Padded: each group has room for m rows, and
// uses the first few. KGrouped: the groups divide K, and each has a whole result, as in a weight gradient.
enum class Groups : int32_t { Dense, Stacked, Padded, KGrouped };

// Scales, biases or indices. A stride of zero repeats one value; null data means none.
struct Vector {
  const void* data;
  int64_t stride;
  int64_t group_stride;
  Type type;
};

// An operand whose K dimension is contiguous.
struct Operand {
  const uint8_t* data;
  int64_t row_bytes;
  int64_t group_bytes;
};

// Row counts on the device. Null data means that all rows count.
struct Counts {
  const void* data;
  int64_t stride;
  Type type;
  bool cumulative;  // they are the groups' ends, and not their sizes
};

// A result of any type and strides.
struct Output {
  void* data;
  int64_t row_stride;
  int64_t col_stride;
  int64_t group_stride;
  Type type;
  bool accumulate;  // add to what a float32 result holds
  bool aligned;     // rows are contiguous and begin and end on 16 bytes
  bool zero_rest;   // the result is contiguous, and its rows in no group must be cleared
  bool weighted;    // x_scale is a weight of the whole row, and so multiplies the bias too; see kWeighsRows
};

// out[m, n] = (x[m, k] @ w[n, k].T) * x_scale[m] * w_scale[n] + bias[n], for each group.
struct Problem {
  int32_t m;
  int32_t n;
  int32_t k;
  int32_t groups;
  Counts counts;
  Vector x_scale;
  Vector w_scale;
  Vector bias;
  Output out;
};

// A scale for every 128 elements of K: of each row of x, or of every 128 rows of w. Packed weights have instead a
// word for each group of each row, with a 16-bit scale and offset, or one for four groups, with their scales' bytes.
struct BlockScales {
  const float* data;
  int64_t group_stride;
  int64_t row_stride;
  int64_t block_stride;
};

// The scales that vary along K, and so are applied in the main loop.
struct ScalesAlongK {
  BlockScales x;
  BlockScales w;
  int32_t row_step;     // column c of the result comes from row c * row_step of w,
  int32_t up_row;       // and with gating also from the row this far on
  int32_t group_shift;  // element k of a packed row has the word k >> group_shift
};

// The first bytes of each group's weights, of which each block asks L2 for a share while memory would else be idle.
struct Prefetch {
  const uint8_t* data;
  int64_t group_bytes;
  int32_t bytes;  // a multiple of 16, as is the share
  int32_t share;
};

// The constants of an activation. Its row in codegen/vocabulary.py says which of them it takes.
struct ActivationConstants {
  float alpha;
  float limit;
};

// Where the up projection's scales and biases lie, counted from the gate's.
struct Gating {
  int64_t w_scale_offset;
  int64_t bias_offset;
};

}  // namespace gemmsmith
