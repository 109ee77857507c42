// The main loop for weights that are narrower than x.
#pragma once

#include "wgmma/stage_reader.cuh"
#include "wgmma/widener.cuh"

namespace gemmsmith::wgmma {

// Widens one slice of weights while the slice before is multiplied, and reads the next meanwhile.
template <int Width, class C, class Issued>
GS_DEVICE void run_widened(const WgmmaParams& p, StageReader<C>& stages, typename Traits<C>::Accumulators& acc,
                           int k_tiles, Issued issued) {
  using T = Traits<C>;
  Widener<C> widener(p, stages.shared, stages.first_atom);
  Fragments<C> fragments[2];
  uint32_t previous = 0;
#pragma unroll 1
  for (int k_tile = 0; k_tile < k_tiles; ++k_tile, stages.state.advance()) {
    stages.wait();
    widener.read(stages.state.index, 0);
    // ptxas gives each unrolled slice registers of its own, which two atoms cannot spare.
#pragma unroll(T::atoms > 1 ? 1 : 2)
    for (uint32_t span = 0; span < 2; ++span)
#pragma unroll
      for (int slice = 0; slice < 2; ++slice) {
        widener.widen(fragments[slice], slice);
        fence_operand<T::atoms * kSliceSteps * 4>(&fragments[slice][0][0][0]);
        // Where the loop stays rolled, reading the last span twice is cheaper than a branch.
        if (slice && (T::atoms > 1 || !span)) widener.read(stages.state.index, 1);
        wgmma_fence();
#pragma unroll
        for (int i = 0; i < kSliceSteps * T::atoms; ++i) {
          const int atom = i % T::atoms, step = slice * kSliceSteps + i / T::atoms;
          const uint64_t x = make_descriptor<true>(stages.stage() + (T::x_offset + span * T::x_span_stride) / 16, step);
          Mma<Width>::run(acc[atom], fragments[slice][atom][i / T::atoms], x, step ? 1 : span | k_tile);
        }
        commit_group();
        wait_group<1>();
        if (!slice && !span && k_tile) stages.release(previous);
      }
    previous = stages.state.index;
  }
  stages.template finish<Width>(acc, previous, issued);
}

}  // namespace gemmsmith::wgmma
