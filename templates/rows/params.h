#pragma once

#include "common/params.h"

namespace gemmsmith {

// Usual: it waits for the kernel before, and then lets the next one start. Bridging: it lets the next start first.
// Beside: it also reads nothing of the kernel before, and so does not wait to begin.
enum class Overlap : int32_t { Usual, Bridging, Beside };

struct Rows {
  void* data;
  int64_t row_stride;
  int64_t col_stride;
};

struct RowParams {
  Rows in;
  Rows out;
  float* scale;
  int64_t scale_stride;
  int64_t scale_block_stride;
  int64_t rows;
  int32_t width;
  bool warp_per_row;  // else a block takes a row
  bool plain;         // no counts and no limit, and each row has a team whose registers hold it
  Overlap overlap;
  float amax_limit;
  Vector amax_limit_tensor;  // overrides amax_limit
  Counts valid;
  int64_t rows_per_count;  // zero if one count serves all rows
  bool zero_rest;          // clear the rows that are not valid; not with block scales
  bool limit_is_scale;     // a static scale, whatever the row holds
  Type in_type;            // where the instance is not compiled for one
  Type out_type;           // unless it is quantized
  float min_amax;          // the floor under a row's maximum, which keeps its scale a normal number

  // The rest serves rows/sources.cuh.
  Vector index;   // the row of `in` that each row is gathered from
  Vector factor;  // that each gathered row is multiplied by
  int64_t in_rows;
  Rows up;  // null data if the activation is not gated
  Activation activation;
  ActivationConstants clamp;

  // And these rows/lean.cuh. Where it scatters, `index` and `in_rows` are those of `out`.
  int64_t in_policy;  // of eviction from L2
  int64_t out_policy;
};

}  // namespace gemmsmith
