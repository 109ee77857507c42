// Scales that change along K travel with each stage, a word at a time, so that any strides will do.
#pragma once

#include "common/scheduler.h"
#include "tiled/params.h"
#include "tiled/stage.cuh"

namespace gemmsmith::tiled {

// Which scales each thread fetches: the same word of every few slots.
template <class C>
class ScaleIterator {
  static constexpr int kWords = greater(kSlotWords<C>, 1), kSlotsAtOnce = C::threads / kWords;

 public:
  static constexpr int kPasses = ceil_div(kSlots<C>, kSlotsAtOnce);

  GS_DEVICE ScaleIterator(const TiledParams& params, const Tile& tile)
      : shift_(C::blockwise ? kScaleBlockShift : word_shift<C::w_type>(params.blocks.group_shift)),
        last_(uint32_t(tile.k_size - 1) >> shift_) {
    const ScalesAlongK& b = params.blocks;
    const uint32_t w_row = C::blockwise ? (word() - C::tile_m) * (C::tile_n / C::warps_n) : word();
    const int col = tile.col + w_row % C::tile_cols;
    const bool up = C::gated && w_row >= C::tile_cols;
    stride_ = b.w.block_stride;
    if constexpr (!C::blockwise) {
      first_ = group_scales(b, tile.group, col, params.problem.n, up);
    } else if (word() >= C::tile_m) {
      first_ = reinterpret_cast<const uint32_t*>(w_scales(b, tile.group, col, params.problem.n, up));
    } else {
      const int row = tile.row + lesser<int>(word(), tile.rows - 1);
      first_ = reinterpret_cast<const uint32_t*>(x_scales(b, tile.group, C::gather ? params.tokens[row] : row));
      stride_ = b.x.block_stride;
    }
  }

  // Long groups leave the later slots unused.
  GS_DEVICE bool wanted(int pass) const {
    return threadIdx.x < kSlotsAtOnce * kWords && slot(pass) <= uint32_t(C::tile_k - 1) >> shift_;
  }

  // For the stage that begins at element `k`. Past the end, where x is zero, the last scale repeats.
  GS_DEVICE const uint32_t* from(int pass, uint32_t k) const {
    return first_ + lesser((k >> shift_) + slot(pass), last_) * stride_;
  }

  // Within a stage.
  GS_DEVICE static uint32_t place(int pass) {
    return scale_place<C>(slot(pass), C::blockwise ? word() : scale_word_of(word()));
  }

 private:
  static constexpr int kScaleBlockShift = 7;
  static_assert(1 << kScaleBlockShift == kScaleBlock);

  GS_DEVICE static uint32_t word() { return threadIdx.x % kWords; }
  GS_DEVICE static uint32_t slot(int pass) { return pass * kSlotsAtOnce + threadIdx.x / kWords; }

  const uint32_t shift_, last_;
  const uint32_t* first_;
  int64_t stride_;
};

}  // namespace gemmsmith::tiled
