// Copies each tile's tokens into the stages from wherever they lie in x, which TMA cannot do. K must be whole pieces
// of 16 bytes.
#pragma once

#include "wgmma/shared.cuh"

namespace gemmsmith::wgmma {

template <class C>
GS_DEVICE void gather_tokens(const WgmmaParams& p, Shared<C>& shared, int thread) {
  // Every row keeps its address in registers of its own: a copy holds on to its registers for so long that sharing
  // them would make each copy wait for the last. A wide tile has room for that only with fewer lanes to a row.
  constexpr int kLanes = C::gather_lanes, kPieces = 8 / kLanes;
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
#pragma unroll
      for (int i = 0; i < kPasses; ++i) {
        if (i * kRowsAtOnce % 32 == 0 && i * kRowsAtOnce >= tile.rows) break;
#pragma unroll
        for (int j = 0; j < kPieces; ++j)  // a piece past the end of K is filled with zeros
          asm volatile(
              "{.reg .pred p; setp.ne.b32 p, %2, 0; cp.async.cg.shared.global.L2::256B [%0], [%1], 16, p;}" ::"r"(
                  shared.stage(slot.index) + (offset ^ j * kLanes * 16) + i * kRowsAtOnce * kRowBytes),
              "l"(from[i] + j * kLanes * 16), "r"(int((piece + j * kLanes) * 16 >= left))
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
