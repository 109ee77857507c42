// The copy warps bring to the stages, by cp.async, what TMA cannot: tokens from wherever they lie in x, and scales that
// vary along K.
#pragma once

#include <type_traits>

#include "wgmma/stage_scales.cuh"

namespace gemmsmith::wgmma {

// One thread's share of a tile's tokens. K must be whole pieces.
template <class C>
class GatherLoader {
  // Every row keeps its address in registers of its own: a copy holds on to its registers for so long that sharing
  // them would make each copy wait for the last. Fewer lanes to a row would save registers, but run 5 to 15% slower.
  static constexpr int kLanes = kSpanBytes / 16;
  static constexpr int kRowsAtOnce = kCopyWarps * kWarp / kLanes, kPasses = C::tile_m / kRowsAtOnce;
  static_assert(kRowsAtOnce % 8 == 0, "a thread's rows must share their swizzle");

 public:
  GS_DEVICE GatherLoader(const WgmmaParams& p, const Tile& tile, int thread)
      : row_(thread / kLanes), piece_(thread % kLanes), rows_(tile.rows) {
    const int32_t* tokens = p.gather.tokens + tile.row + row_;
#pragma unroll
    for (int i = 0; i < kPasses; ++i) {
      const uint32_t token = row_ + i * kRowsAtOnce < rows_ ? tokens[i * kRowsAtOnce] : 0;
      from_[i] = p.gather.x.data + piece_ * 16 + uint64_t(token) * uint32_t(p.gather.x.row_bytes);
    }
  }

  // `left` elements of each row remain.
  GS_DEVICE void load(uint32_t stage, int span, int left) {
    const uint32_t to =
        stage + Traits<C>::x_offset + span * Traits<C>::x_span_stride + row_ * kSpanBytes + (piece_ ^ row_ % 8) * 16;
    // What lies past K or the tile's rows is filled with zeros. All SMs reading one spare token would queue for it.
    const int rows = (span * kSpanBytes + piece_ * 16) / kBytes<C::x_type> < left ? rows_ - row_ : 0;
#pragma unroll
    for (int i = 0; i < kPasses; ++i) {
      if (i * kRowsAtOnce % 16 == 0 && i * kRowsAtOnce >= rows_) break;
      asm volatile("{.reg .pred p; setp.ne.b32 p, %2, 0; cp.async.cg.shared.global.L2::256B [%0], [%1], 16, p;}" ::"r"(
                       to + i * kRowsAtOnce * kSpanBytes),
                   "l"(from_[i] + span * kSpanBytes), "r"(int(i * kRowsAtOnce >= rows))
                   : "memory");
    }
  }

  GS_DEVICE void advance() {
#pragma unroll
    for (const uint8_t*& address : from_)
      asm volatile("add.u64 %0, %0, %1;" : "+l"(address) : "n"(Traits<C>::x_spans * kSpanBytes));
  }

 private:
  const int row_, piece_, rows_;
  const uint8_t* from_[kPasses];
};

struct NoLoader {
  GS_DEVICE NoLoader(const WgmmaParams&, const Tile&, int) {}
};

template <class C>
GS_DEVICE void copy_into_stages(const WgmmaParams& p, SharedStorage<C>& shared, int thread) {
  using T = Traits<C>;
  PipelineState<kTileStages> tile_state;
  PipelineState<C::stages> state;
  for (Tile tile; (tile = shared.next_tile(tile_state)).rows >= 0;) {
    std::conditional_t<C::gather, GatherLoader<C>, NoLoader> tokens(p, tile, thread);
    std::conditional_t<T::packed, GroupScaleLoader<C>, std::conditional_t<C::blockwise, BlockScaleLoader<C>, NoLoader>>
        scales(p, tile, thread);
#pragma unroll 1
    for (int left = tile.k_size; left > 0; left -= C::tile_k, state.advance()) {
      shared.operand_pipeline.wait_empty(state);
      if constexpr (C::gather)
#pragma unroll
        for (int span = 0; span < T::x_spans; ++span) tokens.load(shared.stage(state.index), span, left);
      if constexpr (C::scales_in_stages) scales.load(shared.scales(state.index));
      shared.operand_pipeline.full[state.index].arrive_after_copies();
      if constexpr (C::gather) tokens.advance();
    }
  }
  wait_for_all_copies();
}

}  // namespace gemmsmith::wgmma
