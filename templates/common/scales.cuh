// Finds the scales of block-scaled FP8 and of packed weights. Rows past an operand's end take those of its last row.
#pragma once

#include "common/base.h"

namespace gemmsmith {

constexpr int kScaleBlock = 128;   // elements of K, and rows of w, that share a scale
constexpr int kMinGroupSize = 32;  // the fewest elements of packed weights that share a word of them

// The fewest that do in this format. A microscaled one has four scales in each word.
template <Type w_type>
constexpr int kPerScaleWord = kIsMicroscaled<w_type> ? 4 * kGroupSize<w_type> : kMinGroupSize;

// ScalesAlongK::group_shift, as a constant where the format fixes it.
template <Type w_type>
GS_DEVICE int word_shift(int group_shift) {
  static_assert(!kIsMicroscaled<w_type> || kPerScaleWord<w_type> == 64 || kPerScaleWord<w_type> == 128);
  return !kIsMicroscaled<w_type> ? group_shift : kPerScaleWord<w_type> == 64 ? 6 : 7;
}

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

// The words of scales of packed weights.
GS_DEVICE const uint32_t* group_scales(const ScalesAlongK& b, int group, int col, int n, bool up = false) {
  return reinterpret_cast<const uint32_t*>(b.w.data) + group * b.w.group_stride + w_row(b, col, n, up) * b.w.row_stride;
}

// For element `k` of such a row: its block scale, or where its word of scales lies.
template <Type w_type>
GS_DEVICE auto w_scale_at(const ScalesAlongK& b, uint32_t k, int group, int col, int n, bool up = false) {
  if constexpr (kIsPacked<w_type>) {
    return group_scales(b, group, col, n, up) +
           uint64_t(k >> word_shift<w_type>(b.group_shift)) * uint32_t(b.w.block_stride);
  } else {
    return w_scales(b, group, col, n, up)[k / kScaleBlock * b.w.block_stride];
  }
}

}  // namespace gemmsmith
