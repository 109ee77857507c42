// Fills the stages: by TMA, or with cp.async for tokens that are gathered.
#pragma once

#include "common/launch.cuh"
#include "wgmma/shared.cuh"

namespace gemmsmith::wgmma {

// One warp runs it, and one of its lanes issues the copies.
template <class C>
class Loader {
  using S = Shape<C>;
  static constexpr bool kClipped = C::groups == Groups::KGrouped;  // the next group's rows must read as zeros

 public:
  GS_DEVICE Loader(const WgmmaParams& p, Shared<C>& shared, uint32_t rank)
      : p_(p), shared_(shared), rank_m_(rank % C::cluster_m), rank_n_(rank / C::cluster_m % C::cluster_n) {}

  // Starts on the weights while the kernel before still writes x. Returns how many K blocks it has loaded.
  GS_DEVICE int load_early(const Tile& tile) {
    const int blocks = lesser(ceil_div(tile.k_size, C::tile_k), C::stages);
    if (elected())
      for (int block = 0; block < blocks; ++block) load_w(tile, block, block);
    wait_for_previous_kernel();
    if (elected())
      for (int block = 0; block < blocks; ++block) load_x(tile, block, block);
    slot_.skip(blocks);
    return blocks;
  }

  GS_DEVICE void load(const Tile& tile, int first_block) {
    const int blocks = ceil_div(tile.k_size, C::tile_k);
#pragma unroll 1
    for (int block = first_block; block < blocks; ++block, slot_.next()) {
      shared_.stage_ring.wait_empty(slot_);
      if (elected()) {
        load_w(tile, block, slot_.index);
        load_x(tile, block, slot_.index);
      }
    }
  }

  // A block must outlive the arrivals that the rest of its cluster sends to it.
  GS_DEVICE void drain() {
    if constexpr (S::cluster > 1)
      for (int i = 0; i < C::stages; ++i, slot_.next()) shared_.stage_ring.wait_empty(slot_);
  }

 private:
  // A narrowed tile loads only the boxes that hold its rows.
  GS_DEVICE static int x_boxes(const Tile& tile) {
    if constexpr (C::gather) return 0;
    return C::row_step < C::tile_m ? ceil_div(tile.rows, C::x_box) : C::tile_m / C::x_box;
  }

  template <bool KMajor>
  GS_DEVICE static int3 coordinates(const Tile& tile, int block, int row, int group) {
    const int k = tile.k_begin + block * C::tile_k;
    if constexpr (kClipped) {
      const int valid = lesser(tile.k_size - block * C::tile_k, C::tile_k);
      return {row, kClip - valid, k + valid};
    }
    return KMajor ? int3{k, row, group} : int3{row, k, group};
  }

  // Blocks that need the same operand take its boxes in turn and multicast them.
  GS_DEVICE void load_w(const Tile& tile, int block, int stage) {
    Barrier& full = shared_.stage_ring.full[stage];
    full.arrive_expecting((C::tile_n + x_boxes(tile) * C::x_box) * kRowBytes);
    const uint16_t sharers = ((1 << C::cluster_m) - 1) << rank_n_ * C::cluster_m;
#pragma unroll
    for (int first = 0; first < C::tile_n / C::w_box; first += C::cluster_m) {
      const int box = first + rank_m_;
      if (box >= C::tile_n / C::w_box) break;
      // Gate and up rows alternate by slab, so that one thread holds both halves of an output.
      const int row = tile.col + (C::gated ? box / 2 : box) * C::w_box;
      const uint32_t to = shared_.stage(stage) + S::w_offset + box * C::w_box * kRowBytes;
      load_box<kClipped, (C::cluster_m > 1)>(
          C::gated && box % 2 ? p_.up : p_.w, coordinates<C::w_k_major>(tile, block, row, tile.group),
          {to, full.address(), sharers}, p_.stream_weights ? kEvictFirst : kEvictNormal);
    }
  }

  GS_DEVICE void load_x(const Tile& tile, int block, int stage) {
    constexpr int kFirstRow = ((1 << S::cluster) - 1) / ((1 << C::cluster_m) - 1);  // every cluster_m-th rank
    const int group = C::groups == Groups::Padded ? tile.group : 0;
#pragma unroll
    for (int first = 0; first < C::tile_m / C::x_box; first += C::cluster_n) {
      const int box = first + rank_n_;
      if (box >= x_boxes(tile)) break;
      const uint32_t to = shared_.stage(stage) + S::x_offset + box * C::x_box * kRowBytes;
      load_box<kClipped, (C::cluster_n > 1)>(
          p_.x, coordinates<C::x_k_major>(tile, block, tile.row + box * C::x_box, group),
          {to, shared_.stage_ring.full[stage].address(), uint16_t(kFirstRow << rank_m_)}, kEvictNormal);
    }
  }

  const WgmmaParams& p_;
  Shared<C>& shared_;
  const int rank_m_, rank_n_;
  Slot<C::stages> slot_;
};

// Copies each tile's tokens from wherever they lie in x. Eight threads take one row of a stage, so K must
// be whole pieces of 16 bytes.
template <class C>
GS_DEVICE void gather_tokens(const WgmmaParams& p, Shared<C>& shared, int thread) {
  constexpr int kRowsAtOnce = kGatherWarps * kWarp / 8, kPasses = C::tile_m / kRowsAtOnce;
  static_assert(kRowsAtOnce == 8, "a thread's rows must share their swizzle");
  const int row = thread / 8, piece = thread % 8;
  const uint32_t offset = Shape<C>::x_offset + row * kRowBytes + (piece ^ row) * 16;
  const uint32_t pitch = p.gather.x.row_bytes;
  Slot<kTileSlots> tile_slot;
  Slot<C::stages> slot;
  for (Tile tile; (tile = shared.next_tile(tile_slot)).rows >= 0;) {
    const int32_t* first_token = p.gather.tokens + tile.row + row;
    uint32_t tokens[kPasses];
#pragma unroll
    for (int i = 0; i < kPasses; ++i) tokens[i] = row + i * kRowsAtOnce < tile.rows ? first_token[i * kRowsAtOnce] : 0;
    const int end = (tile.k_begin + tile.k_size) * kBytes<C::x_type>;
#pragma unroll 1
    for (int at = tile.k_begin * kBytes<C::x_type>; at < end; at += kRowBytes, slot.next()) {
      const int past_end = at + piece * 16 >= end;  // such a piece is filled with zeros
      const uint8_t* from = p.gather.x.data + (past_end ? 0 : at + piece * 16);
      const uint32_t to = shared.stage(slot.index) + offset;
      shared.stage_ring.wait_empty(slot);
#pragma unroll
      for (int i = 0; i < kPasses; ++i) {
        if (i * kRowsAtOnce % C::row_step == 0 && i * kRowsAtOnce >= tile.rows) break;
        // The address is formed in here, or the compiler would keep all of them in registers.
        asm volatile(
            "{.reg .u64 at; .reg .pred p; mad.wide.u32 at, %2, %3, %1; setp.ne.b32 p, %4, 0;"
            " cp.async.cg.shared.global [%0], [at], 16, p;}" ::"r"(to + i * kRowsAtOnce * kRowBytes),
            "l"(from), "r"(tokens[i]), "r"(pitch), "r"(past_end)
            : "memory");
      }
      shared.stage_ring.full[slot.index].arrive_after_copies();
    }
  }
  asm volatile("cp.async.wait_all;" ::: "memory");
}

}  // namespace gemmsmith::wgmma
