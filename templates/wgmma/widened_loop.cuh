// The main loops for weights that are narrower than x. Each widens one slice of weights while the slice before is
// multiplied, and reads the next meanwhile.
#pragma once

#include "wgmma/stage_reader.cuh"
#include "wgmma/widener.cuh"

namespace gemmsmith::wgmma {

template <class C>
GS_DEVICE void widen_slice(const Widener<C>& widener, Fragments<C>& to, int slice) {
  widener.widen(to, slice);
  fence_operand<Traits<C>::atoms * kSliceSteps * 4>(&to[0][0][0]);
}

// Starts one commit group. `stage` is as StageReader::stage gives it.
template <int Width, class C>
GS_DEVICE void multiply_slice(typename Traits<C>::Accumulators& acc, const Fragments<C>& w, uint32_t stage, int k_tile,
                              uint32_t span, int slice) {
  using T = Traits<C>;
  wgmma_fence();
#pragma unroll
  for (int i = 0; i < kSliceSteps * T::atoms; ++i) {
    const int atom = i % T::atoms, step = slice * kSliceSteps + i / T::atoms;
    const uint64_t x = make_descriptor<true>(stage + (T::x_offset + span * T::x_span_stride) / 16, step);
    Mma<Width>::run(acc[atom], w[atom][i / T::atoms], x, step ? 1 : span | k_tile);
  }
  commit_group();
}

// Keeps one commit group always in flight.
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
        widen_slice(widener, fragments[slice], slice);
        // Where the loop stays rolled, reading the last span twice is cheaper than a branch.
        if (slice && (T::atoms > 1 || !span)) widener.read(stages.state.index, 1);
        multiply_slice<Width, C>(acc, fragments[slice], stages.stage(), k_tile, span, slice);
        wait_group<1>();
        if (!slice && !span && k_tile) stages.release(previous);
      }
    previous = stages.state.index;
  }
  stages.template finish<Width>(acc, previous, issued);
}

// Waits for each commit group before it starts the next, and leaves it to the other consumer to fill the gap. With
// nothing in flight where the loop turns, ptxas gives the loops of all widths the same registers.
template <int Width, class C>
GS_DEVICE void run_draining(const WgmmaParams& p, StageReader<C>& stages, typename Traits<C>::Accumulators& acc,
                            int k_tiles) {
  using T = Traits<C>;
  Widener<C> widener(p, stages.shared, stages.first_atom);
  Fragments<C> fragments[2];
  stages.wait();
  widener.read(stages.state.index, 0);
  widen_slice(widener, fragments[0], 0);
#pragma unroll 1
  for (int k_tile = 0; k_tile < k_tiles; ++k_tile) {
    const uint32_t index = stages.state.index, stage = stages.stage();
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int span = i / 2, slice = i % 2;
      if (slice && !span) widener.read(index, 1);
      if (slice && span) {
        // After the last stage, widening its first slice again is cheaper than a branch.
        stages.state.advance();
        if (k_tile + 1 < k_tiles) stages.wait();
        widener.read(k_tile + 1 < k_tiles ? stages.state.index : index, 0);
      }
      multiply_slice<Width, C>(acc, fragments[slice], stage, k_tile, span, slice);
      widen_slice(widener, fragments[1 - slice], 1 - slice);
      wait_group<0>();
    }
    stages.release(index);
  }
#pragma unroll
  for (int atom = 0; atom < T::atoms; ++atom) fence_operand<Width / 2>(acc[atom]);
}

}  // namespace gemmsmith::wgmma
