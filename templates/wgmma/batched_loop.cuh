// The main loop for reduced int4 weights. A consumer widens a batch, which is a stage of one atom or a span of more,
// and then multiplies it while the other consumer widens. So each warp can choose the short way for a whole batch, and
// still run the same wgmma instructions as the rest of its warp group.
#pragma once

#include "wgmma/stage_reader.cuh"
#include "wgmma/widener.cuh"

namespace gemmsmith::wgmma {

template <bool Symmetric, class AnyWidener, class Slice, int Slices>
GS_DEVICE void widen_batch(const AnyWidener& widener, Slice (&to)[Slices]) {
#pragma unroll
  for (int slice = 0; slice < Slices; ++slice) widener.template widen<Symmetric>(to[slice], slice);
}

template <int Width, bool OneWord, class C>
GS_DEVICE void run_batched(const WgmmaParams& p, StageReader<C>& stages, typename Traits<C>::Accumulators& acc,
                           int k_tiles) {
  using T = Traits<C>;
  constexpr int kSpans = T::atoms > 1 ? 1 : 2, kSlices = 2 * kSpans;  // in a batch
  Widener<C, kSpans, OneWord> widener(p, stages.shared, stages.first_atom);
  stages.wait();
  widener.read(stages.state.index, 0);
  bool symmetric = widener.is_symmetric();
#pragma unroll 1
  for (int k_tile = 0; k_tile < k_tiles; ++k_tile) {
    const uint32_t index = stages.state.index, stage = stages.stage();
#pragma unroll
    for (int span = 0; span < 2; span += kSpans) {
      Fragments<C> fragments[kSlices];
      symmetric ? widen_batch<true>(widener, fragments) : widen_batch<false>(widener, fragments);
      fence_operand<kSlices * T::atoms * kSliceSteps * 4>(&fragments[0][0][0][0]);
      wgmma_fence();
#pragma unroll
      for (int i = 0; i < kSlices * kSliceSteps * T::atoms; ++i) {
        const int atom = i % T::atoms, step = i / T::atoms;
        const uint32_t x = stage + (T::x_offset + (span + step / kSteps) * T::x_span_stride) / 16;
        Mma<Width>::run(acc[atom], fragments[step / kSliceSteps][atom][step % kSliceSteps],
                        make_descriptor<true>(x, step % kSteps), step || span ? 1 : k_tile);
      }
      commit_group();

      const bool ends_stage = span + kSpans == 2;
      if (ends_stage) {
        // After the last stage, reading it again is cheaper than a branch.
        stages.state.advance();
        if (k_tile + 1 < k_tiles) stages.wait();
        widener.read(k_tile + 1 < k_tiles ? stages.state.index : index, 0);
      } else {
        widener.read(index, 1);
      }
      if (ends_stage || !OneWord) symmetric = widener.is_symmetric();
      wait_group<0>();
    }
    stages.release(index);
  }
#pragma unroll
  for (int atom = 0; atom < T::atoms; ++atom) fence_operand<Width / 2>(acc[atom]);
}

}  // namespace gemmsmith::wgmma
