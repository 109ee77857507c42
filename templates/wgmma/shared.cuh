// How an instance divides its tile among warp groups and lays out shared memory.
#pragma once

#include "common/blocks.cuh"
#include "common/scheduler.h"
#include "wgmma/tma.cuh"

namespace gemmsmith {

// Cooperative: all consumers share each tile. Pingpong: two take tiles in turn, one storing while the other
// multiplies. SplitK: a cluster shares out the K of one tile.
enum class Schedule { Cooperative, Pingpong, SplitK };

}  // namespace gemmsmith

namespace gemmsmith::wgmma {

constexpr int kWarpGroup = 128;
constexpr int kRowBytes = 128;  // of an operand in shared memory: one span of the 128-byte swizzle
constexpr int kSlab = 64;       // rows of one instruction; results leave in chunks of kSlab x kSlab
constexpr int kChunkBytes = kSlab * kSlab * 2;
constexpr int kTileSlots = 8;
constexpr int kFeederWarps = 2;

GS_DEVICE int warp_in_group() { return threadIdx.x / kWarp % 4; }
GS_DEVICE int fragment_row() { return warp_in_group() * 16 + warp::lane() / 4; }
GS_DEVICE int fragment_col() { return warp::lane() % 4 * 2; }

GS_DEVICE void store_shared(uint32_t address, float value) {
  asm volatile("st.shared.f32 [%0], %1;" ::"r"(address), "f"(value) : "memory");
}

GS_DEVICE void store_shared(uint32_t address, int32_t value) { store_shared(address, __int_as_float(value)); }

GS_DEVICE float4 load_shared(uint32_t address) {
  float4 v;
  asm volatile("ld.shared.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(v.x), "=f"(v.y), "=f"(v.z), "=f"(v.w)
               : "r"(address)
               : "memory");
  return v;
}

// The instruction multiplies 64 rows of its operand A by any multiple of 8 rows of B. A is x, or w if swapped.
template <class C>
struct Shape {
  static constexpr bool pingpong = C::schedule == Schedule::Pingpong, split_k = C::schedule == Schedule::SplitK;
  static constexpr int a_rows = C::swap ? C::tile_n : C::tile_m, b_rows = C::swap ? C::tile_m : C::tile_n;
  static constexpr int tile_groups = pingpong ? 1 : C::consumers;  // warp groups that work on one tile
  static constexpr int slabs = a_rows / kSlab / tile_groups;       // for each of them
  static constexpr int chunks = (b_rows + kSlab - 1) / kSlab;      // in a slab
  static constexpr bool packed = kIsPacked<C::w_type>, fed = C::gather || C::stages_scales;
  static constexpr bool widens = kBits<C::w_type> < kBits<C::x_type>;
  static constexpr int cluster = C::cluster_m * C::cluster_n;
  // Beside narrower weights a stage has more K than one row of the swizzle holds of x, so x comes in planes.
  static constexpr int x_planes = C::tile_k * kBytes<C::x_type> / kRowBytes, plane_bytes = C::tile_m * kRowBytes;
  static constexpr int w_row_bytes = C::tile_k * kBits<C::w_type> / 8;
  static constexpr int stage_bytes = x_planes * plane_bytes + C::tile_n * w_row_bytes;
  static constexpr int x_offset = C::swap ? C::tile_n * w_row_bytes : 0, w_offset = C::swap ? 0 : plane_bytes;

  // Split-K passes partial sums on as padded rows of float32. Shares are rounded up, so an inbox has spare rows.
  static constexpr int partial_pitch = (C::tile_n + (C::swap ? 4 : 8)) * 4;
  static constexpr int staging_bytes =
      split_k ? (C::tile_m + 8) * partial_pitch : C::consumers * C::store_buffers * kChunkBytes;

  using Sum = SumOf<C::x_type>;
  using Sums = Sum[slabs][b_rows / 2];
};

template <class C>
struct alignas(16) Factors {
  float x_scale[C::tile_m], w_scale[C::tile_n], bias[C::tile_n];
};

// The block scales of one stage. Each of w's serves `scale_run` rows, which never straddle two blocks.
template <class C, bool IsPacked = Shape<C>::packed>
struct alignas(16) StageScales {
  float x[C::tile_m], w[C::tile_n / C::scale_run];
};

// Or the scale and offset of each packed row, for each plane and run. Only a run that begins the stage or a group has
// its words written.
template <class C>
struct StageScales<C, true> {
  uint2 w[Shape<C>::x_planes][C::tile_n];
};

template <class C>
struct Shared {
  // Stages, then each consumer's store buffers or the split-K inbox, all on 1024 bytes as the swizzle needs. Then the
  // stages' scales, if any.
  static constexpr int kScales = C::stages * Shape<C>::stage_bytes + Shape<C>::staging_bytes;
  uint8_t buffers[kScales + C::stages_scales * C::stages * sizeof(StageScales<C>)];
  Factors<C> factors[C::factor_slots];
  Tile tiles[kTileSlots];
  Ring<C::stages> stage_ring;
  Ring<C::factor_slots> factor_ring;
  Ring<kTileSlots> tile_ring;
  Barrier turn[2];  // ping-pong: whose main loop may run; split-K: the first counts the inbox's bytes

  GS_DEVICE uint32_t stage(int index) const { return shared_address(buffers) + index * Shape<C>::stage_bytes; }
  GS_DEVICE uint32_t staging(int consumer) const {
    return stage(C::stages) + consumer * C::store_buffers * kChunkBytes;
  }

  GS_DEVICE StageScales<C>& scales(int index) { return reinterpret_cast<StageScales<C>*>(buffers + kScales)[index]; }

  // Every warp but the scheduling one learns its work here.
  GS_DEVICE Tile next_tile(Slot<kTileSlots>& slot) {
    tile_ring.wait_full(slot);
    Tile tile = tiles[slot.index];
    tile.rows = warp::uniform(tile.rows);
    tile.k_size = warp::uniform(tile.k_size);
    tile_ring.empty[slot.index].arrive_as_warp();
    slot.next();
    return tile;
  }
};

}  // namespace gemmsmith::wgmma
