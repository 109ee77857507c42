// The main loop for 4-bit weights beside a few rows of x, where widening is the limit.
//
// wgmma holds a warp up while it reads the weights from registers, however few rows x has. mma.sync is cheaper there,
// takes the same fragments and gives the same bits.
#pragma once

#include "instructions.cuh"
#include "wgmma/stage_reader.cuh"
#include "wgmma/widener.cuh"

namespace gemmsmith::wgmma {

constexpr int kMmaRows = 8, kNarrowRows = 2 * kMmaRows;  // of x: in one instruction, and the most that the loop takes

// Multiplies the span of weights that `widener` has read. `x` is where this lane's row of that span lies.
template <int Width, class C>
GS_DEVICE void multiply_span(typename Traits<C>::Accumulators& acc, const Widener<C>& widener, uint32_t x) {
  constexpr int kParts = Width / kMmaRows;
#pragma unroll
  for (int slice = 0; slice < 2; ++slice) {
    uint4 rows[kParts];
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      const uint32_t from = (x ^ slice * kSpanBytes / 2) + part * kMmaRows * kSpanBytes;
      rows[part] = load_matrices<false>(static_cast<const uint8_t*>(__cvta_shared_to_generic(from)));
    }
    Fragments<C> fragments;
    widener.widen(fragments, slice);
#pragma unroll
    for (int step = 0; step < kSliceSteps; ++step)
#pragma unroll
      for (int i = 0; i < Traits<C>::atoms * kParts; ++i) {
        const int atom = i / kParts, part = i % kParts;
        const uint32_t* w = fragments[atom][step];
        mma<C::x_type>(*reinterpret_cast<float (*)[4]>(acc[atom] + 4 * part), {w[0], w[1], w[2], w[3]},
                       step ? uint2{rows[part].z, rows[part].w} : uint2{rows[part].x, rows[part].y});
      }
  }
}

// Each span of weights is read while the one before is multiplied. All reads are the generic proxy's, so gathered rows
// need no fence.
template <int Width, class C>
GS_DEVICE void run_narrow(const WgmmaParams& p, StageReader<C>& stages, typename Traits<C>::Accumulators& acc,
                          int k_tiles) {
  using T = Traits<C>;
  SharedStorage<C>& shared = stages.shared;
  Widener<C> first(p, shared, stages.first_atom), second = first;
  const uint32_t row = warp::lane() % kMmaRows, piece = warp::lane() / kMmaRows;
  uint32_t x_place = T::x_offset + row * kSpanBytes + (piece ^ row) * 16;
  fence_operand(x_place);  // or it would be worked out anew for each stage
#pragma unroll
  for (int i = 0; i < T::atoms * Width / 2; ++i) acc[i % T::atoms][i / T::atoms] = 0;
  shared.operand_pipeline.wait_full(stages.state);
  first.read(stages.state.index, 0);
#pragma unroll 1
  for (; k_tiles > 0; --k_tiles) {
    const uint32_t index = stages.state.index, x = shared.stage(index) + x_place;
    second.read(index, 1);
    multiply_span<Width>(acc, first, x);
    // After the last stage, reading it again is cheaper than a branch.
    stages.state.advance();
    if (k_tiles > 1) shared.operand_pipeline.wait_full(stages.state);
    first.read(k_tiles > 1 ? stages.state.index : index, 0);
    multiply_span<Width>(acc, second, x + T::x_span_stride);
    __syncwarp();
    stages.release(index);
  }
}

}  // namespace gemmsmith::wgmma
