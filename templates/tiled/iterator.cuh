// Which bytes of the operands each thread fetches.
//
// The last K tile, which may be ragged, is multiplied first, so that the main loop checks no bounds.
#pragma once

#include "tiled/stage.cuh"

namespace gemmsmith::tiled {

// One tile's rows of an operand.
struct Source {
  const uint8_t* data;  // of the group, at the tile's first K
  int64_t line_bytes;
  int first, rows;
  const int32_t* tokens;  // of x, if it is gathered
  int64_t up_bytes;       // of w, if it is gated: the second half of the tile holds the up rows
};

// A thread fetches `Adjacent` neighbouring lines at a time, and one piece of a line in each pass.
template <class C, class Side, int Adjacent = 1>
class TileIterator {
 public:
  static constexpr int kPieces = Side::line_bytes / 16, kLinesAtOnce = C::threads / kPieces * Adjacent;
  static constexpr int kPasses = Side::lines / kLinesAtOnce * Adjacent;
  static_assert(C::threads % kPieces == 0 && Side::lines % kLinesAtOnce == 0);

  const uint8_t* from[kPasses];

  GS_DEVICE static uint32_t piece() { return threadIdx.x % kPieces; }
  GS_DEVICE static uint32_t line(int pass) {
    return pass / Adjacent * kLinesAtOnce + threadIdx.x / kPieces * Adjacent + pass % Adjacent;
  }

  // Rows past the edge repeat the last ones, and their results are dropped.
  GS_DEVICE explicit TileIterator(const Source& source)
      : step_(Side::k_major ? Side::line_bytes : C::tile_k * source.line_bytes) {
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

  // A piece of the last K tile, and how many of its bytes lie within K. Call these before `advance`.
  GS_DEVICE const uint8_t* last(int pass, int k) const { return from[pass] + (ceil_div(k, C::tile_k) - 1) * step_; }

  GS_DEVICE static int last_bytes(int pass, int k) {
    const int left = uint32_t(k - 1) % C::tile_k + 1;
    // Packed rows are padded to whole pieces, and shuffled within them.
    if constexpr (kIsPacked<Side::type>) return 128 * piece() < left * kBits<Side::type> ? 16 : 0;
    if constexpr (Side::k_major) return clamp<int>(left * kBytes<Side::type> - 16 * piece(), 0, 16);
    return int(line(pass)) < left ? 16 : 0;
  }

 private:
  const int64_t step_;
};

}  // namespace gemmsmith::tiled
