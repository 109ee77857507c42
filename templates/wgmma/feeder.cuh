// Two warps copy into the stages what TMA cannot: tokens from wherever they lie in x, and scales that vary along K.
#pragma once

#include <type_traits>

#include "wgmma/stage_scales.cuh"

namespace gemmsmith::wgmma {

// One thread's share of a tile's tokens. K must be whole pieces of 16 bytes.
template <class C>
class TokenLoader {
  // Every row keeps its address in registers of its own: a copy holds on to its registers for so long that sharing
  // them would make each copy wait for the last. Fewer lanes to a row would save registers, but run 5 to 15% slower.
  static constexpr int kLanes = kRowBytes / 16;
  static constexpr int kRowsAtOnce = kFeederWarps * kWarp / kLanes, kPasses = C::tile_m / kRowsAtOnce;
  static_assert(kRowsAtOnce % 8 == 0, "a thread's rows must share their swizzle");

 public:
  GS_DEVICE TokenLoader(const WgmmaParams& p, const Tile& tile, int thread)
      : row_(thread / kLanes), piece_(thread % kLanes), rows_(tile.rows) {
    const int32_t* tokens = p.gather.tokens + tile.row + row_;
#pragma unroll
    for (int i = 0; i < kPasses; ++i) {
      const uint32_t token = row_ + i * kRowsAtOnce < rows_ ? tokens[i * kRowsAtOnce] : 0;
      from_[i] = p.gather.x.data + piece_ * 16 + uint64_t(token) * uint32_t(p.gather.x.row_bytes);
    }
  }

  // `left` elements of each row remain.
  GS_DEVICE void load(uint32_t stage, int plane, int left) {
    const uint32_t to =
        stage + Shape<C>::x_offset + plane * Shape<C>::plane_bytes + row_ * kRowBytes + (piece_ ^ row_ % 8) * 16;
    // What lies past K or the tile's rows is filled with zeros. All SMs reading one spare token would queue for it.
    const int rows = (plane * kRowBytes + piece_ * 16) / kBytes<C::x_type> < left ? rows_ - row_ : 0;
#pragma unroll
    for (int i = 0; i < kPasses; ++i) {
      if (i * kRowsAtOnce % 16 == 0 && i * kRowsAtOnce >= rows_) break;
      asm volatile("{.reg .pred p; setp.ne.b32 p, %2, 0; cp.async.cg.shared.global.L2::256B [%0], [%1], 16, p;}" ::"r"(
                       to + i * kRowsAtOnce * kRowBytes),
                   "l"(from_[i] + plane * kRowBytes), "r"(int(i * kRowsAtOnce >= rows))
                   : "memory");
    }
  }

  GS_DEVICE void advance() {
#pragma unroll
    for (const uint8_t*& address : from_)
      asm volatile("add.u64 %0, %0, %1;" : "+l"(address) : "n"(Shape<C>::x_planes * kRowBytes));
  }

 private:
  const int row_, piece_, rows_;
  const uint8_t* from_[kPasses];
};

struct NoLoader {
  GS_DEVICE NoLoader(const WgmmaParams&, const Tile&, int) {}
};

template <class C>
GS_DEVICE void feed(const WgmmaParams& p, Shared<C>& shared, int thread) {
  using S = Shape<C>;
  Slot<kTileSlots> tile_slot;
  Slot<C::stages> slot;
  for (Tile tile; (tile = shared.next_tile(tile_slot)).rows >= 0;) {
    std::conditional_t<C::gather, TokenLoader<C>, NoLoader> tokens(p, tile, thread);
    std::conditional_t<S::packed, GroupScaleLoader<C>, std::conditional_t<C::blockwise, BlockScaleLoader<C>, NoLoader>>
        scales(p, tile, thread);
#pragma unroll 1
    for (int left = tile.k_size; left > 0; left -= C::tile_k, slot.next()) {
      shared.stage_ring.wait_empty(slot);
      if constexpr (C::gather)
#pragma unroll
        for (int plane = 0; plane < S::x_planes; ++plane) tokens.load(shared.stage(slot.index), plane, left);
      if constexpr (C::stages_scales) scales.load(shared.scales(slot.index));
      shared.stage_ring.full[slot.index].arrive_after_copies();
      if constexpr (C::gather) tokens.advance();
    }
  }
  asm volatile("cp.async.wait_all;" ::: "memory");
}

}  // namespace gemmsmith::wgmma
