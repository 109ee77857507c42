// How an instance lays out shared memory.
#pragma once

#include "common/scales.cuh"
#include "wgmma/pipeline.cuh"
#include "wgmma/roles.cuh"

namespace gemmsmith::wgmma {

constexpr int kTileStages = 8;  // tiles that the scheduler can be ahead by

// Of one tile, for its epilogue.
template <class C>
struct alignas(16) ScaleBias {
  float x_scale[C::tile_m], w_scale[C::tile_n], bias[C::tile_n];
};

// The block scales of one stage. Each of w's serves `rows_per_scale` rows, which never straddle two blocks.
template <class C, bool IsPacked = Traits<C>::packed>
struct alignas(16) StageScales {
  float x[C::tile_m], w[C::tile_n / C::rows_per_scale];
};

// Or the words of scales of each packed row. Long groups fill only the first few.
template <class C>
struct alignas(16) StageScales<C, true> {
  uint32_t w[C::tile_k / kPerScaleWord<C::w_type>][C::tile_n];

  // Neighbours in memory stay neighbours, so that four can be copied at once. With gating, every 8 columns of the
  // result have 16 words: those of gate and up in turn if their rows alternate, and else the gate's 8 and then the
  // up's.
  static constexpr int kEightRowsOn = C::gated ? 16 : 8;
  GS_DEVICE static uint32_t place(uint32_t atom, uint32_t row, uint32_t row_step) {
    if constexpr (!C::gated) return atom * kAtomRows + row;
    return atom / 2 * 2 * kAtomRows + row / 8 * 16 + row % 8 * row_step + atom % 2 * (row_step == 1 ? 8 : 1);
  }
};

// Through which the first block of a cluster tells the others what it has drawn.
struct alignas(16) Mailbox {
  Barrier full, empty;
  uint32_t unit;
};

template <class C>
struct SharedStorage {
  // Stages, then each consumer's store buffers or the split-K inbox, all on 1024 bytes as the swizzle needs. Then the
  // stages' scales, the mailbox and the sink, if any.
  static constexpr int kScalesOffset = C::stages * Traits<C>::stage_bytes + Traits<C>::epilogue_bytes;
  static constexpr int kMailboxOffset = kScalesOffset + C::scales_in_stages * C::stages * sizeof(StageScales<C>);
  static constexpr int kSinkOffset = kMailboxOffset + C::dynamic * sizeof(Mailbox);
  uint8_t buffers[kSinkOffset + Traits<C>::loads_scales * 16];
  ScaleBias<C> scale_bias[C::scale_bias_stages];
  Tile tiles[kTileStages];
  Pipeline<C::stages> operand_pipeline;
  Pipeline<C::scale_bias_stages> scale_bias_pipeline;
  Pipeline<kTileStages> tile_pipeline;
  Barrier order[2];  // ping-pong: whose main loop may run

  // Split-K has no order to keep, so it uses one of those barriers to count the bytes that reach its inbox.
  GS_DEVICE Barrier& inbox_full() { return order[0]; }

  // Nor do cooperative consumers, which hand their tiles to the gradient warps through the two.
  GS_DEVICE Barrier& tile_stored() { return order[0]; }
  GS_DEVICE Barrier& tile_taken() { return order[1]; }

  GS_DEVICE uint32_t stage(int index) const { return shared_address(buffers) + index * Traits<C>::stage_bytes; }
  GS_DEVICE uint32_t epilogue_buffers(int consumer) const {
    return stage(C::stages) + consumer * C::store_buffers * Traits<C>::subtile_bytes;
  }

  GS_DEVICE StageScales<C>& scales(int index) {
    return reinterpret_cast<StageScales<C>*>(buffers + kScalesOffset)[index];
  }

  GS_DEVICE Mailbox& mailbox() { return *reinterpret_cast<Mailbox*>(buffers + kMailboxOffset); }

  // For copies that are made only to fill L1. Nothing reads it.
  GS_DEVICE void* sink() { return buffers + kSinkOffset; }

  // Every warp but the scheduling one learns its work here.
  GS_DEVICE Tile next_tile(PipelineState<kTileStages>& state) {
    tile_pipeline.wait_full(state);
    Tile tile = tiles[state.index];
    tile.rows = warp::uniform(tile.rows);
    tile.k_size = warp::uniform(tile.k_size);
    tile_pipeline.empty[state.index].arrive_as_warp();
    state.advance();
    return tile;
  }
};

}  // namespace gemmsmith::wgmma
