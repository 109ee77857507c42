// Copies each tile's tokens into the stages from wherever they lie in x, which TMA cannot do. K must be whole pieces
// of 16 bytes.
#pragma once

#include "wgmma/shared.cuh"

namespace gemmsmith::wgmma {

template <class C>
GS_DEVICE void gather_tokens(const WgmmaParams& p, Shared<C>& shared, int thread) {
  // Every row keeps its address in registers of its own: a copy holds on to its registers for so long that sharing
  // them would make each copy wait for the last. Fewer lanes to a row would save registers, but run 5 to 15% slower.
  constexpr int kLanes = kRowBytes / 16;
  constexpr int kRowsAtOnce = kGatherWarps * kWarp / kLanes, kPasses = C::tile_m / kRowsAtOnce;
  static_assert(kRowsAtOnce % 8 == 0, "a thread's rows must share their swizzle");
  const int row = thread / kLanes, piece = thread % kLanes;
  const uint32_t offset = Shape<C>::x_offset + row * kRowBytes + (piece ^ row % 8) * 16;
  Slot<kTileSlots> tile_slot;
  Slot<C::stages> slot;
  for (Tile tile; (tile = shared.next_tile(tile_slot)).rows >= 0;) {
    const int32_t* tokens = p.gather.tokens + tile.row + row;
    const uint8_t* from[kPasses];
#pragma unroll
    for (int i = 0; i < kPasses; ++i) {
      const uint32_t token = row + i * kRowsAtOnce < tile.rows ? tokens[i * kRowsAtOnce] : 0;
      from[i] = p.gather.x.data + piece * 16 + uint64_t(token) * uint32_t(p.gather.x.row_bytes);
    }
#pragma unroll 1
    for (int left = tile.k_size * kBytes<C::x_type>; left > 0; left -= kRowBytes, slot.next()) {
      shared.stage_ring.wait_empty(slot);
      // What lies past K or the tile's rows is filled with zeros. All SMs reading one spare token would queue for it.
      const int rows = piece * 16 < left ? tile.rows - row : 0;
#pragma unroll
      for (int i = 0; i < kPasses; ++i) {
        if (i * kRowsAtOnce % 16 == 0 && i * kRowsAtOnce >= tile.rows) break;
        asm volatile(
            "{.reg .pred p; setp.ne.b32 p, %2, 0; cp.async.cg.shared.global.L2::256B [%0], [%1], 16, p;}" ::"r"(
                shared.stage(slot.index) + offset + i * kRowsAtOnce * kRowBytes),
            "l"(from[i]), "r"(int(i * kRowsAtOnce >= rows))
            : "memory");
      }
      shared.stage_ring.full[slot.index].arrive_after_copies();
#pragma unroll
      for (const uint8_t*& address : from) asm volatile("add.u64 %0, %0, %1;" : "+l"(address) : "n"(kRowBytes));
    }
  }
  asm volatile("cp.async.wait_all;" ::: "memory");
}

}  // namespace gemmsmith::wgmma
