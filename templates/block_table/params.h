#pragma once

#include "common/params.h"

namespace gemmsmith {

// Up to 128 rows of one group, which an FP8 weight gradient sums under one scale.
struct alignas(16) RowBlock {
  int32_t index;  // among the blocks of all groups, in their order
  int32_t first_row;
  int32_t rows;  // zero in the entries that are left over
  int32_t group;
};

struct BlockTableParams {
  Counts counts;
  RowBlock* table;
  int32_t* padded_sizes;  // 128 times the number of each group's blocks
  int32_t entries;
  int32_t groups;
  int32_t rows;    // in all, or of each group if `padded`
  int32_t slices;  // into which the table's order cuts every group
  bool padded;     // each group has room for `rows` rows; else they follow one another
  bool on_grid;    // blocks end at the multiples of 128, and not every 128 rows from their group's first
};

}  // namespace gemmsmith
