// Which bytes of the operands each thread fetches.
//
// A line is a contiguous run of an operand within one block of K: part of a row if K is contiguous, else one K of all
// the tile's rows. A piece is 16 bytes of a line. The last block of K, which may be ragged, is multiplied first, so
// that the main loop checks no bounds.
#pragma once

#include "common/base.h"

namespace gemmsmith::tiled {

template <class C>
constexpr int kRowBytes = C::tile_k * kBytes<C::x_type>;

template <class C>
constexpr int kStageBytes = (C::tile_m + C::tile_n) * kRowBytes<C>;

template <class C, bool IsX>
struct Side {
  static constexpr bool is_x = IsX, k_major = IsX ? C::x_k_major : C::w_k_major;
  static constexpr int rows = IsX ? C::tile_m : C::tile_n;
  static constexpr int lines = k_major ? rows : C::tile_k, line_bytes = rows * kRowBytes<C> / lines;
  static constexpr int offset = IsX ? 0 : C::tile_m * kRowBytes<C>;  // in a stage
};

template <class C>
using X = Side<C, true>;
template <class C>
using W = Side<C, false>;

// Where a piece lies in shared memory. The same piece of 8 neighbouring lines falls in different banks.
template <int LineBytes>
GS_DEVICE uint32_t swizzled(uint32_t line, uint32_t piece) {
  static_assert(LineBytes == 64 || LineBytes % 128 == 0);
  return line * LineBytes + (piece ^ (LineBytes == 64 ? line / 2 % 4 : line % 8)) * 16;
}

// One tile's rows of an operand.
struct Source {
  const uint8_t* data;  // of the group, at the tile's first K
  int64_t line_bytes;
  int first, rows;
  const int32_t* tokens;  // of x, if it is gathered
  int64_t up_bytes;       // of w, if it is gated: the second half of the tile holds the up rows
};

// A thread fetches `Run` neighbouring lines at a time.
template <class C, class Side, int Run = 1>
class Walk {
 public:
  static constexpr int kPieces = Side::line_bytes / 16, kLinesAtOnce = C::threads / kPieces * Run;
  static constexpr int kPasses = Side::lines / kLinesAtOnce * Run;
  static_assert(C::threads % kPieces == 0 && Side::lines % kLinesAtOnce == 0);

  const uint8_t* from[kPasses];

  GS_DEVICE static uint32_t piece() { return threadIdx.x % kPieces; }
  GS_DEVICE static uint32_t line(int pass) {
    return pass / Run * kLinesAtOnce + threadIdx.x / kPieces * Run + pass % Run;
  }

  // Rows past the edge repeat the last ones, and their sums are dropped.
  GS_DEVICE explicit Walk(const Source& source) : step_(Side::k_major ? kRowBytes<C> : C::tile_k * source.line_bytes) {
    constexpr int kHalf = C::gated && !Side::is_x ? Side::rows / 2 : Side::rows;
#pragma unroll
    for (int i = 0; i < kPasses; ++i) {
      const uint32_t place = Side::k_major ? line(i) : 8 * piece();
      const bool up = kHalf < Side::rows && place >= kHalf;
      uint32_t row = source.first + lesser<uint32_t>(place - up * kHalf, source.rows - 1);
      if constexpr (C::gather && Side::is_x) row = source.tokens[row];
      from[i] = source.data + (up ? source.up_bytes : 0) +
                (Side::k_major ? row * source.line_bytes + 16 * piece() : line(i) * source.line_bytes + row / 8 * 16);
    }
  }

  GS_DEVICE void advance() {
#pragma unroll
    for (const uint8_t*& address : from) address += step_;
  }

  // A piece of the last block, and how many of its bytes lie within K. Call these before `advance`.
  GS_DEVICE const uint8_t* last(int pass, int k) const { return from[pass] + (ceil_div(k, C::tile_k) - 1) * step_; }

  GS_DEVICE static int last_bytes(int pass, int k) {
    const int left = uint32_t(k - 1) % C::tile_k + 1;
    if constexpr (Side::k_major) return clamp<int>(left * kBytes<C::x_type> - 16 * piece(), 0, 16);
    return int(line(pass)) < left ? 16 : 0;
  }

 private:
  const int64_t step_;
};

}  // namespace gemmsmith::tiled
