// The main loop for FP8 products that are summed in float32.
#pragma once

#include <type_traits>

#include "wgmma/promote.cuh"
#include "wgmma/row_scales.cuh"
#include "wgmma/shared_scales.cuh"
#include "wgmma/stage_reader.cuh"

namespace gemmsmith::wgmma {

// The FP8 accumulator keeps about 14 bits, so each stage's product is added up in float32 instead. Block
// scales are applied in the same step. `Width` is that of one pass.
template <int Width, class C>
GS_DEVICE void run_promoted(const WgmmaParams& p, StageReader<C>& stages, typename Traits<C>::Accumulators& acc,
                            const Tile& tile, int k_tiles) {
  using T = Traits<C>;
  // The next stage is awaited during this one's last commit group, unless promotion still needs this one's scales.
  constexpr bool kKeepsStage = C::blockwise && C::swap;
  constexpr bool kReleasesLate = kKeepsStage || T::shares_scales;
  // Little of a commit group is left to run once its last instruction is issued, so longer work goes between its
  // instructions.
  constexpr int kEarlySteps = T::loads_scales ? 2 : kSteps;
  using BlockedPromoter =
      std::conditional_t<T::shares_scales, SharedScalePromoter<C, Width>, RowScalePromoter<C, Width>>;
  using Promoter =
      std::conditional_t<T::blocked, BlockedPromoter,
                         std::conditional_t<C::blockwise, ScalingPromoter<C, Width>, PlainPromoter<C, Width>>>;
  Promoter promoter(p, tile, stages.first_atom);
  const auto acquire = [&] {
    stages.wait();
    promoter.read(stages.shared.scales(stages.state.index));
  };
  float product[Width / 2];
  auto operands = stages.operands();
  if constexpr (!kKeepsStage) acquire();
  promoter.begin_tile();
#pragma unroll(C::blockwise && !C::swap && !T::blocked ? 2 : 1)
  for (; k_tiles > 0; --k_tiles) {
    if constexpr (kKeepsStage) acquire();
    const uint32_t current = stages.state.index;
#pragma unroll
    for (int group = 0; group < T::atoms * C::passes; ++group) {
      const int atom = group / C::passes, pass = group % C::passes;
      const bool last = group == T::atoms * C::passes - 1;
      const auto own = operands.with_b_from(pass * Width);
      fence_operand<Width / 2>(product);
      wgmma_fence();
      stages.template multiply<Width>(product, own, atom, false, 0, kEarlySteps);
      if (kEarlySteps == kSteps) commit_group();
      if (group == 0) promoter.prepare(k_tiles);
      promoter.begin_pass(pass);
      if (last) stages.state.advance(), operands = stages.operands();
      if (last && !kKeepsStage && k_tiles > 1) acquire();
      stages.template multiply<Width>(product, own, atom, true, kEarlySteps, kSteps);
      if (kEarlySteps < kSteps) commit_group();
      wait_group<0>();
      fence_operand<Width / 2>(product);
      if (last && C::scales_in_stages && !kReleasesLate) __syncwarp();
      if (last && !kReleasesLate) stages.release(current);
      promoter.add(acc[atom] + pass * Width / 2, product, atom, pass);
      if (last && kReleasesLate) __syncwarp(), stages.release(current);
    }
  }
}

}  // namespace gemmsmith::wgmma
