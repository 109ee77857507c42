// How one K tile lies in shared memory: x, then w, then any scales.
//
// A line is what is contiguous of an operand within the K tile: part of a row if K is contiguous, else one K of all the
// tile's rows.
#pragma once

#include "common/scales.cuh"

namespace gemmsmith::tiled {

template <class C>
constexpr int kRowBytes = C::tile_k * kBytes<C::x_type>;

// One operand's part of a stage. A template parameter named Side is one of the two below.
template <class C, bool IsX>
struct OperandTile {
  static constexpr Type type = IsX ? C::x_type : C::w_type;
  static constexpr bool is_x = IsX, k_major = IsX ? C::x_k_major : C::w_k_major;
  static constexpr int rows = IsX ? C::tile_m : C::tile_n, bytes = rows * C::tile_k * kBits<type> / 8;
  static constexpr int lines = k_major ? rows : C::tile_k, line_bytes = bytes / lines;
  static constexpr int offset = IsX ? 0 : C::tile_m * kRowBytes<C>;  // in a stage
};

template <class C>
using X = OperandTile<C, true>;
template <class C>
using W = OperandTile<C, false>;

// Where a piece lies among an operand's. The same piece of 8 neighbouring lines falls in different banks.
template <int LineBytes>
GS_DEVICE uint32_t swizzled(uint32_t line, uint32_t piece) {
  static_assert(LineBytes == 32 || LineBytes == 64 || LineBytes % 128 == 0);
  constexpr int kPieces = lesser(LineBytes / 16, 8);
  return line * LineBytes + (piece ^ line / (8 / kPieces) % kPieces) * 16;
}

// A slot holds the scales of one block or word's worth of groups. With block scales that is a word for each row of x,
// and then one for each warp's rows of w. Packed weights have a word for each row, and rows 8 apart are neighbours.
template <class C>
constexpr int kSlots = ceil_div(C::tile_k, C::blockwise ? kScaleBlock : kPerScaleWord<C::w_type>);

template <class C>
constexpr int kSlotWords = C::blockwise ? C::tile_m + C::warps_n : kIsPacked<C::w_type> * C::tile_n;

GS_DEVICE uint32_t scale_word_of(uint32_t packed_row) {
  return packed_row / 16 * 16 + packed_row % 8 * 2 + packed_row / 8 % 2;
}

template <class C>
GS_DEVICE constexpr uint32_t scale_place(uint32_t slot, uint32_t word) {
  return X<C>::bytes + W<C>::bytes + 4 * (slot * kSlotWords<C> + word);
}

template <class C>
constexpr int kStageBytes = ceil_div(scale_place<C>(kSlots<C>, 0), 128) * 128;

}  // namespace gemmsmith::tiled
