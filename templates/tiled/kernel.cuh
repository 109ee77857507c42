// The GEMM for every GPU but Hopper. All warps of a block load, multiply and store one tile after another.
//
// The vendor's folder supplies two policies: atom.cuh multiplies, and pipeline.cuh fills the stages.
#pragma once

#include "tiled/config.h"
#include "tiled/epilogue.cuh"

namespace gemmsmith::tiled {

constexpr uint32_t kClearingBlocks = 128;  // that share the zeroing of rows in no group

// Gives each die a range of consecutive units, so that its L2 sees few rows of each operand.
GS_DEVICE uint32_t unit_of(const TiledParams& params, uint32_t block) {
  if (params.dies == 1) return block;
  const uint32_t dies = params.dies, die = block % dies;
  return die * (params.units / dies) + lesser(die, params.units % dies) + block / dies;
}

template <class C, class Side>
GS_DEVICE Source source_of(const TiledParams& params, const Tile& tile) {
  const Operand& operand = Side::is_x ? params.x : params.w;
  return {
      .data = operand.data + tile.group * operand.group_bytes + tile.k_begin * operand.row_bytes,
      .line_bytes = operand.row_bytes,
      .first = Side::is_x ? tile.row : tile.col,
      .rows = Side::is_x ? tile.rows : params.problem.n - tile.col,
      .tokens = params.tokens,
      .up_bytes = params.up_bytes,
  };
}

template <IsConfig C>
GS_DEVICE void run(const TiledParams& params) {
  using SharedStorage = typename Epilogue<C>::SharedStorage;
  static_assert(greater<int>(C::stages * kStageBytes<C>, sizeof(SharedStorage)) == C::shared_bytes);
  extern __shared__ __align__(128) uint8_t memory[];
  const Problem& p = params.problem;

  // The last blocks are the likeliest to have no tile.
  if (const uint32_t block = gridDim.x - 1 - blockIdx.x; p.out.zero_rest && block < kClearingBlocks) {
    constexpr int kWarps = C::threads / kWarp;
    clear_rest<C::groups>(p, block * kWarps + warp::index(), lesser<uint32_t>(gridDim.x, kClearingBlocks) * kWarps);
  }

#pragma unroll 1
  for (uint32_t block = blockIdx.x; block < params.units; block += gridDim.x) {
    // A scheduler that lived on would hold its counts in registers that the main loop needs.
    const Tile tile = Scheduler<C>().find(p, params.band_strips, 1, unit_of(params, block), 0);
    if (tile.rows <= 0) continue;
    MainLoop<C> loop(warp::index(), params.blocks.group_shift);
    Epilogue<C> epilogue;
    if (tile.k_size) {
      Pipeline<C> pipeline(memory, source_of<C, X<C>>(params, tile), source_of<C, W<C>>(params, tile),
                           ScaleIterator<C>(params, tile), tile.k_size);
      epilogue.load_scales_and_bias(params, tile);
      loop.run(pipeline, ceil_div(tile.k_size, C::tile_k));
    } else {
      epilogue.load_scales_and_bias(params, tile);
    }
    epilogue.run(params, tile, loop, *reinterpret_cast<SharedStorage*>(memory));
  }
}

}  // namespace gemmsmith::tiled
