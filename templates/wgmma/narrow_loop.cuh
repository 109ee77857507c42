// The main loop for 4-bit weights beside a few rows of x, where widening is the limit.
//
// wgmma holds a warp up while it reads the weights from registers, however few rows x has. mma.sync is cheaper there,
// takes the same fragments and gives the same bits.
#pragma once

#include "instructions.cuh"
#include "wgmma/stage_reader.cuh"
#include "wgmma/widener.cuh"

namespace gemmsmith::wgmma {

constexpr int kNarrowRows = 8;  // of x, in one instruction; with two, wgmma is as fast

// Multiplies the stage of weights that `widener` has read. `x` is where this lane's row of the first span lies.
template <bool Symmetric, class C, class AnyWidener>
GS_DEVICE void multiply_stage(typename Traits<C>::Accumulators& acc, const AnyWidener& widener, uint32_t x) {
#pragma unroll
  for (int slice = 0; slice < 4; ++slice) {
    const uint32_t from = (x ^ slice % 2 * kSpanBytes / 2) + slice / 2 * Traits<C>::x_span_stride;
    const uint4 rows = load_matrices<false>(static_cast<const uint8_t*>(__cvta_shared_to_generic(from)));
    Fragments<C> fragments;
    widener.template widen<Symmetric>(fragments, slice);
#pragma unroll
    for (int step = 0; step < kSliceSteps; ++step)
#pragma unroll
      for (int atom = 0; atom < Traits<C>::atoms; ++atom) {
        const uint32_t* w = fragments[atom][step];
        mma<C::x_type>(*reinterpret_cast<float (*)[4]>(acc[atom]), {w[0], w[1], w[2], w[3]},
                       step ? uint2{rows.z, rows.w} : uint2{rows.x, rows.y});
      }
  }
}

// Gathered rows need no fence, as it reads them through the generic proxy. TMA must not refill a stage before those
// reads are done, so it releases a stage only in the next turn, when instructions have used all that was read.
template <bool OneWord, class C>
GS_DEVICE void run_narrow(const WgmmaParams& p, StageReader<C>& stages, typename Traits<C>::Accumulators& acc,
                          int k_tiles) {
  using T = Traits<C>;
  SharedStorage<C>& shared = stages.shared;
  Widener<C, 2, OneWord> widener(p, shared, stages.first_atom);
  const uint32_t row = warp::lane() % kNarrowRows, piece = warp::lane() / kNarrowRows;
  uint32_t x_place = T::x_offset + row * kSpanBytes + (piece ^ row) * 16;
  fence_operand(x_place);  // or it would be worked out anew for each stage
#pragma unroll
  for (int i = 0; i < T::atoms * kNarrowRows / 2; ++i) acc[i % T::atoms][i / T::atoms] = 0;
  uint32_t previous = 0;
#pragma unroll 1
  for (int k_tile = 0; k_tile < k_tiles; ++k_tile, stages.state.advance()) {
    const uint32_t index = stages.state.index, x = shared.stage(index) + x_place;
    shared.operand_pipeline.wait_full(stages.state);
    widener.read(index, 0);
    if (k_tile) stages.release(previous);
    widener.is_symmetric() ? multiply_stage<true, C>(acc, widener, x) : multiply_stage<false, C>(acc, widener, x);
    previous = index;
  }
  stages.release(previous);
}

}  // namespace gemmsmith::wgmma
