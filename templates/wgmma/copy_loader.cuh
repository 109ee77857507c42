// The copy warps bring to the stages, by cp.async, what TMA cannot: tokens from wherever they lie in x, and scales that
// vary along K.
#pragma once

#include <type_traits>

#include "wgmma/gather_loader.cuh"
#include "wgmma/row_scales.cuh"
#include "wgmma/stage_scales.cuh"

namespace gemmsmith::wgmma {

struct NoLoader {
  GS_DEVICE NoLoader(const WgmmaParams&, const Tile&, int) {}
};

template <class C, class T = Traits<C>>
using TokenLoader =
    std::conditional_t<C::gather, std::conditional_t<T::k_grouped, KGatherLoader<C>, GatherLoader<C>>, NoLoader>;

template <class C, class T = Traits<C>>
using ScaleLoader = std::conditional_t<
    T::packed, GroupScaleLoader<C>,
    std::conditional_t<T::blocked, RowScaleLoader<C>, std::conditional_t<C::blockwise, BlockScaleLoader<C>, NoLoader>>>;

template <class C>
GS_DEVICE void copy_into_stages(const WgmmaParams& p, SharedStorage<C>& shared, int thread) {
  PipelineState<kTileStages> tile_state;
  PipelineState<C::stages> state;
  for (Tile tile; (tile = shared.next_tile(tile_state)).rows >= 0;) {
    TokenLoader<C> tokens(p, tile, thread);
    ScaleLoader<C> scales(p, tile, thread);
#pragma unroll 1
    for (int left = tile.k_size; left > 0; left -= C::tile_k, state.advance()) {
      shared.operand_pipeline.wait_empty(state);
      if constexpr (C::gather) tokens.load(shared.stage(state.index), left);
      if constexpr (C::scales_in_stages) scales.load(shared.scales(state.index));
      shared.operand_pipeline.full[state.index].arrive_after_copies();
      if constexpr (C::gather) tokens.advance();
    }
  }
  wait_for_all_copies();
}

}  // namespace gemmsmith::wgmma
