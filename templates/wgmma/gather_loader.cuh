// Brings tokens to the stages from wherever they lie, by cp.async.
//
// Every row keeps its address in registers of its own: a copy holds on to its registers for so long that sharing them
// would make each copy wait for the last. Fewer lanes to a row would save registers, but run 5 to 15% slower.
#pragma once

#include "wgmma/storage.cuh"

namespace gemmsmith::wgmma {

constexpr int kLanesPerRow = kSpanBytes / 16, kRowsAtOnce = kCopyWarps * kWarp / kLanesPerRow;
static_assert(kRowsAtOnce % 8 == 0, "a thread's rows must share their swizzle");

// With `zeros` it writes those, and reads nothing.
GS_DEVICE void copy_piece(uint32_t to, const uint8_t* from, bool zeros) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %2, 0; cp.async.cg.shared.global.L2::256B [%0], [%1], 16, p;}" ::"r"(to),
               "l"(from), "r"(int(zeros))
               : "memory");
}

// One thread's share of a tile's tokens. K must be whole pieces.
template <class C>
class GatherLoader {
  static constexpr int kPasses = C::tile_m / kRowsAtOnce;

 public:
  GS_DEVICE GatherLoader(const WgmmaParams& p, const Tile& tile, int thread)
      : row_(thread / kLanesPerRow), piece_(thread % kLanesPerRow), rows_(tile.rows) {
    const int32_t* tokens = p.gather.tokens + tile.row + row_;
#pragma unroll
    for (int i = 0; i < kPasses; ++i) {
      const uint32_t token = row_ + i * kRowsAtOnce < rows_ ? tokens[i * kRowsAtOnce] : 0;
      from_[i] = p.gather.x.data + piece_ * 16 + uint64_t(token) * uint32_t(p.gather.x.row_bytes);
    }
  }

  // `left` elements of each row remain.
  GS_DEVICE void load(uint32_t stage, int left) {
#pragma unroll
    for (int span = 0; span < Traits<C>::x_spans; ++span) load_span(stage, span, left);
  }

  GS_DEVICE void advance() {
#pragma unroll
    for (const uint8_t*& address : from_)
      asm volatile("add.u64 %0, %0, %1;" : "+l"(address) : "n"(Traits<C>::x_spans * kSpanBytes));
  }

 private:
  GS_DEVICE void load_span(uint32_t stage, int span, int left) {
    const uint32_t to =
        stage + Traits<C>::x_offset + span * Traits<C>::x_span_stride + row_ * kSpanBytes + (piece_ ^ row_ % 8) * 16;
    // What lies past K or the tile's rows is filled with zeros. All SMs reading one spare token would queue for it.
    const int rows = (span * kSpanBytes + piece_ * 16) / kBytes<C::x_type> < left ? rows_ - row_ : 0;
#pragma unroll
    for (int i = 0; i < kPasses; ++i) {
      if (i * kRowsAtOnce % 16 == 0 && i * kRowsAtOnce >= rows_) break;
      copy_piece(to + i * kRowsAtOnce * kSpanBytes, from_[i] + span * kSpanBytes, i * kRowsAtOnce >= rows);
    }
  }

  const int row_, piece_, rows_;
  const uint8_t* from_[kPasses];
};

// The same where the tokens lie along K, as in a weight gradient, so that each stage has new ones. Their length must be
// whole pieces.
template <class C>
class KGatherLoader {
  static constexpr int kPasses = C::tile_k / kRowsAtOnce, kRowsPerWarp = kWarp / kLanesPerRow;
  static constexpr int kAhead = 4;  // stages whose tokens are fetched together, since a load queues behind the copies
  static_assert(kPasses * kRowsPerWarp == kWarp, "each lane fetches one of its warp's tokens");

 public:
  GS_DEVICE KGatherLoader(const WgmmaParams& p, const Tile& tile, int thread)
      : row_bytes_(p.gather.x.row_bytes),
        row_(thread / kLanesPerRow),
        fetched_row_(warp::lane() / kRowsPerWarp * kRowsAtOnce + thread / kWarp * kRowsPerWarp +
                     warp::lane() % kRowsPerWarp),
        tokens_(p.gather.tokens + tile.k_begin + fetched_row_) {
    const int piece = thread % kLanesPerRow, first = (C::swap ? tile.col : tile.row) + piece * 16 / kBytes<C::x_type>;
    from_ = p.gather.x.data + int64_t(first) * kBytes<C::x_type>;
    elements_ = (C::swap ? p.problem.n : p.problem.m) - first;
    place_ = row_ * kSpanBytes + (piece ^ row_ % 8) * 16;
    fetch(tile.k_size);
  }

  // `left` tokens of the group remain. The next group's must read as zeros.
  GS_DEVICE void load(uint32_t stage, int left) {
    if (stage_++ % kAhead == 0) {
#pragma unroll
      for (int i = 0; i < kAhead; ++i) current_[i] = later_[i];
      fetch(left - kAhead * C::tile_k);
    }
    const uint8_t* from[kPasses];
#pragma unroll
    for (int i = 0; i < kPasses; ++i) {
      from[i] =
          from_ + uint64_t(uint32_t(warp::shuffle(current_[0], i * kRowsPerWarp + row_ % kRowsPerWarp))) * row_bytes_;
      asm volatile("" : "+l"(from[i]));
    }
#pragma unroll
    for (int i = 0; i < kPasses; ++i)
#pragma unroll
      for (int atom = 0; atom < Traits<C>::a_rows / kAtomRows; ++atom)
        copy_piece(stage + place_ + (atom * C::tile_k + i * kRowsAtOnce) * kSpanBytes, from[i] + atom * kSpanBytes,
                   i * kRowsAtOnce >= (atom * kAtomRows < elements_ ? left - row_ : 0));
  }

  GS_DEVICE void advance() {
#pragma unroll
    for (int i = 1; i < kAhead; ++i) current_[i - 1] = current_[i];
  }

 private:
  GS_DEVICE void fetch(int left) {
#pragma unroll
    for (int i = 0; i < kAhead; ++i) later_[i] = fetched_row_ + i * C::tile_k < left ? tokens_[i * C::tile_k] : 0;
    tokens_ += kAhead * C::tile_k;
  }

  const uint32_t row_bytes_;
  const int row_, fetched_row_;
  const int32_t* tokens_;
  const uint8_t* from_;
  int current_[kAhead], later_[kAhead];  // a token of each stage
  int elements_;                         // of a token, that remain from this thread's first piece on
  uint32_t place_, stage_ = 0;
};

}  // namespace gemmsmith::wgmma
