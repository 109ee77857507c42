// Finds the scales of block-scaled FP8 and of packed weights. Rows past an operand's end take those of its last row.
#pragma once

#include "common/base.h"

namespace gemmsmith {

constexpr int kScaleBlock = 128;   // elements of K, and rows of w, that share a scale
constexpr int kMinGroupSize = 32;  // the fewest elements of packed weights that do

GS_DEVICE const float* x_scales(const ScalesAlongK& b, int group, int64_t row) {
  return b.x.data + group * b.x.group_stride + row * b.x.row_stride;
}

// The row of w behind result column `col` of `n`: its gate row, or its `up` row.
GS_DEVICE uint32_t w_row(const ScalesAlongK& b, int col, int n, bool up) {
  return lesser(col, n - 1) * b.row_step + (up ? b.up_row : 0);
}

GS_DEVICE const float* w_scales(const ScalesAlongK& b, int group, int col, int n, bool up = false) {
  return b.w.data + group * b.w.group_stride + w_row(b, col, n, up) / kScaleBlock * b.w.row_stride;
}

// The scale and offset pairs of packed weights.
GS_DEVICE const uint32_t* group_scales(const ScalesAlongK& b, int group, int col, int n, bool up = false) {
  return reinterpret_cast<const uint32_t*>(b.w.data) + group * b.w.group_stride + w_row(b, col, n, up) * b.w.row_stride;
}

// For element `k` of such a row: its block scale, or where its packed pair lies.
template <Type w_type>
GS_DEVICE auto w_scale_at(const ScalesAlongK& b, uint32_t k, int group, int col, int n, bool up = false) {
  if constexpr (kIsPacked<w_type>) {
    return group_scales(b, group, col, n, up) + uint64_t(k >> b.group_shift) * uint32_t(b.w.block_stride);
  } else {
    return w_scales(b, group, col, n, up)[k / kScaleBlock * b.w.block_stride];
  }
}

}  // namespace gemmsmith
