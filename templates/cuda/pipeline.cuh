// The loader of tiled/: cp.async fills the stages in turn, and all but one of them are in flight.
#pragma once

#include "instructions.cuh"
#include "tiled/iterator.cuh"
#include "tiled/scales.cuh"

namespace gemmsmith::tiled {

template <class C>
class Pipeline {
 public:
  static constexpr bool kStoresOnRelease = false;  // whether release() writes the next stage from registers

  GS_DEVICE Pipeline(uint8_t* memory, const Source& x, const Source& w, const ScaleIterator<C>& scales, int k)
      : memory_(memory),
        x_(x),
        w_(w),
        scales_(scales),
        x_rows_(x.rows - x_.line(0)),
        left_(ceil_div(k, C::tile_k) - 1) {
    copy_last(x_, k);
    copy_last(w_, k);
    copy_scales(true, left_ * C::tile_k);
    commit_copies();
#pragma unroll 1
    for (int i = 1; i < C::stages - 1; ++i) prefetch();
  }

  GS_DEVICE const uint8_t* stage() const { return memory_ + reading_; }

  // Starts to fill the stage that was read before this one.
  GS_DEVICE void prefetch() {
    writing_ = after(writing_);
    copy(x_);
    copy(w_);
    copy_scales(left_ > 0, next_k_);
    commit_copies();
    --left_;
    next_k_ += C::tile_k;
  }

  // This warp has read all of the stage.
  GS_DEVICE void release() { reading_ = after(reading_); }

  // Waits until the stage is full.
  GS_DEVICE void acquire() {
    wait_for_copies<C::stages - 2>();
    __syncthreads();
  }

 private:
  GS_DEVICE static int after(int stage) {
    return stage == (C::stages - 1) * kStageBytes<C> ? 0 : stage + kStageBytes<C>;
  }

  template <class Side>
  GS_DEVICE uint8_t* place(const TileIterator<C, Side>& iterator, int pass) const {
    static_assert(TileIterator<C, Side>::kLinesAtOnce % 8 == 0 || 8 % TileIterator<C, Side>::kLinesAtOnce == 0);
    const int lines = pass * iterator.kLinesAtOnce;  // whole eights of them leave the swizzle as it is
    return memory_ + writing_ + Side::offset + lines / 8 * 8 * Side::line_bytes +
           swizzled<Side::line_bytes>(iterator.line(0) + lines % 8, iterator.piece());
  }

  template <class Side>
  GS_DEVICE void copy_last(const TileIterator<C, Side>& iterator, int k) {
#pragma unroll
    for (int i = 0; i < iterator.kPasses; ++i)
      copy_part(place(iterator, i), iterator.last(i, k), iterator.last_bytes(i, k));
  }

  template <class Side>
  GS_DEVICE void copy(TileIterator<C, Side>& iterator) {
    // Rows of x past the edge are not fetched: with few rows, all blocks would queue at L2 for the same bytes.
    constexpr bool kSkips = Side::is_x && Side::k_major;
    const int rows = left_ > 0 ? x_rows_ : 0;
#pragma unroll
    for (int i = 0; i < iterator.kPasses; ++i)
      copy_if(kSkips ? i * iterator.kLinesAtOnce < rows : left_ > 0, place(iterator, i), iterator.from[i]);
    iterator.advance();
  }

  GS_DEVICE void copy_scales(bool wanted, uint32_t k) {
    if constexpr (kSlotWords<C> > 0) {
#pragma unroll
      for (int i = 0; i < scales_.kPasses; ++i)
        copy_word_if(wanted && scales_.wanted(i), memory_ + writing_ + scales_.place(i), scales_.from(i, k));
    }
  }

  uint8_t* const memory_;
  TileIterator<C, X<C>> x_;
  TileIterator<C, W<C>> w_;
  const ScaleIterator<C> scales_;
  const int x_rows_;  // from this thread's first
  int left_;          // K tiles that are still to be fetched
  uint32_t next_k_ = 0;
  int reading_ = 0, writing_ = 0;
};

}  // namespace gemmsmith::tiled
