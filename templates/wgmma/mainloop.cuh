// Multiplies one tile, stage by stage.
#pragma once

#include <type_traits>

#include "wgmma/promote.cuh"
#include "wgmma/widener.cuh"

namespace gemmsmith::wgmma {

template <class Accumulator, int Atoms, int Count, class Visit>
GS_DEVICE void for_each(Accumulator (&acc)[Atoms][Count], Visit visit) {
#pragma unroll
  for (int i = 0; i < Atoms * Count; ++i) visit(acc[i / Count][i % Count]);
}

template <class C>
class MainLoop {
  using T = Traits<C>;
  static constexpr uint32_t kAtomSize = kAtomRows * kSpanBytes / 16;  // as descriptors count
  static constexpr int kSteps = 4;                                    // instructions for an atom of a stage

 public:
  GS_DEVICE MainLoop(const WgmmaParams& p, SharedStorage<C>& shared, int first_atom)
      : p_(p), shared_(shared), first_atom_(first_atom) {}

  // Passes over a tile of the other consumer.
  GS_DEVICE void skip(const Tile& tile) { state_.advance(ceil_div(tile.k_size, C::tile_k)); }

  // `issued` runs once the last instruction is under way.
  template <class Issued>
  GS_DEVICE void run(typename T::Accumulators& acc, const Tile& tile, Issued issued) {
    const int k_tiles = ceil_div(tile.k_size, C::tile_k);
    constexpr int kStep = C::swap ? C::row_step : T::b_rows;
    if (C::promote || k_tiles == 0) {
      for_each(acc, [](auto& value) { value = 0; });
    } else {
      // Else the compiler would carry the old accumulators through the loop of every narrower width.
      for_each(acc, [](auto& value) { mark_dead(value); });
    }
    if (k_tiles == 0) return issued();
    run_narrowest<kStep, T::b_rows, kStep>(acc, tile, k_tiles, issued);
  }

 private:
  // Bisects for the narrowest instruction that covers the tile's rows.
  template <int Low, int High, int Step, class Issued>
  GS_DEVICE void run_narrowest(typename T::Accumulators& acc, const Tile& tile, int k_tiles, Issued issued) {
    if constexpr (Low < High) {
      constexpr int kMiddle = (Low + High) / 2 / Step * Step;
      if (tile.rows <= kMiddle) return run_narrowest<Low, kMiddle, Step>(acc, tile, k_tiles, issued);
      return run_narrowest<kMiddle + Step, High, Step>(acc, tile, k_tiles, issued);
    } else if constexpr (C::promote) {
      run_promoted<Low>(acc, tile, k_tiles);
      issued();
    } else if constexpr (T::widens) {
      run_widened<Low>(acc, k_tiles, issued);
    } else {
      run_fast<Low>(acc, k_tiles, issued);
    }
  }

  // Accumulates in the tensor cores, with one commit group always in flight.
  template <int Width, class Issued>
  GS_DEVICE void run_fast(typename T::Accumulators& acc, int k_tiles, Issued issued) {
    uint32_t previous = 0;
#pragma unroll 1
    for (int k_tile = 0; k_tile < k_tiles; ++k_tile, state_.advance()) {
      wait_for_stage();
      wgmma_fence();
#pragma unroll
      for (int atom = 0; atom < T::atoms; ++atom) multiply<Width>(acc[atom], operands(), atom, k_tile);
      commit_group();
      wait_group<1>();
      if (k_tile) release(previous);
      previous = state_.index;
    }
    finish<Width>(acc, previous, issued);
  }

  // Widens one slice of weights while the slice before is multiplied, and reads the next meanwhile.
  template <int Width, class Issued>
  GS_DEVICE void run_widened(typename T::Accumulators& acc, int k_tiles, Issued issued) {
    Widener<C> widener(p_, shared_, first_atom_);
    Fragments<C> fragments[2];
    uint32_t previous = 0;
#pragma unroll 1
    for (int k_tile = 0; k_tile < k_tiles; ++k_tile, state_.advance()) {
      wait_for_stage();
      widener.read(state_.index, 0);
      // ptxas gives each unrolled slice registers of its own, which two atoms cannot spare.
#pragma unroll(T::atoms > 1 ? 1 : 2)
      for (uint32_t span = 0; span < 2; ++span)
#pragma unroll
        for (int slice = 0; slice < 2; ++slice) {
          widener.widen(fragments[slice], slice);
          fence_operand<T::atoms * kSliceSteps * 4>(&fragments[slice][0][0][0]);
          // Where the loop stays rolled, reading the last span twice is cheaper than a branch.
          if (slice && (T::atoms > 1 || !span)) widener.read(state_.index, 1);
          wgmma_fence();
#pragma unroll
          for (int i = 0; i < kSliceSteps * T::atoms; ++i) {
            const int atom = i % T::atoms, step = slice * kSliceSteps + i / T::atoms;
            const uint64_t x = make_descriptor<true>(stage() + (T::x_offset + span * T::x_span_stride) / 16, step);
            Mma<Width>::run(acc[atom], fragments[slice][atom][i / T::atoms], x, step ? 1 : span | k_tile);
          }
          commit_group();
          wait_group<1>();
          if (!slice && !span && k_tile) release(previous);
        }
      previous = state_.index;
    }
    finish<Width>(acc, previous, issued);
  }

  template <int Width, class Issued>
  GS_DEVICE void finish(typename T::Accumulators& acc, uint32_t last_stage, Issued issued) {
    issued();
    wait_group<0>();
    release(last_stage);
#pragma unroll
    for (int atom = 0; atom < T::atoms; ++atom) fence_operand<Width / 2>(acc[atom]);
  }

  // The FP8 accumulator keeps about 14 bits, so each stage's product is added up in float32 instead. Block
  // scales are applied in the same step.
  template <int Width>
  GS_DEVICE void run_promoted(typename T::Accumulators& acc, const Tile& tile, int k_tiles) {
    // The next stage is awaited during this one's last commit group, unless promotion still needs this one's scales.
    constexpr bool kKeepsStage = C::blockwise && C::swap;
    // Little of a commit group is left to run once its last instruction is issued, so longer work goes between its
    // instructions.
    constexpr int kEarlySteps = C::blockwise && !C::scales_in_stages ? 2 : kSteps;
    using Promoter = std::conditional_t<C::blockwise, ScalingPromoter<C, Width>, PlainPromoter<C, Width>>;
    Promoter promoter(p_, tile, first_atom_);
    const auto acquire = [&] {
      wait_for_stage();
      promoter.read(shared_.scales(state_.index));
    };
    float product[Width / 2];
    Operands operands = this->operands();
    if constexpr (!kKeepsStage) acquire();
#pragma unroll(C::blockwise && !C::swap ? 2 : 1)
    for (; k_tiles > 0; --k_tiles) {
      if constexpr (kKeepsStage) acquire();
      const uint32_t current = state_.index;
#pragma unroll
      for (int atom = 0; atom < T::atoms; ++atom) {
        const bool last = atom == T::atoms - 1;
        fence_operand<Width / 2>(product);
        wgmma_fence();
        multiply<Width>(product, operands, atom, false, 0, kEarlySteps);
        if (kEarlySteps == kSteps) commit_group();
        const Operands own = operands;
        if (atom == 0) promoter.prepare(k_tiles);
        if (last) state_.advance(), operands = this->operands();
        if (last && !kKeepsStage && k_tiles > 1) acquire();
        multiply<Width>(product, own, atom, true, kEarlySteps, kSteps);
        if (kEarlySteps < kSteps) commit_group();
        wait_group<0>();
        fence_operand<Width / 2>(product);
        if (last && C::scales_in_stages && !kKeepsStage) __syncwarp();
        if (last && !kKeepsStage) release(current);
        promoter.add(acc[atom], product, atom);
        if (last && kKeepsStage) __syncwarp(), release(current);
      }
    }
  }

  // Gathered rows come by cp.async, which writes through the generic proxy, while wgmma reads through the async one.
  GS_DEVICE void wait_for_stage() {
    shared_.operand_pipeline.wait_full(state_);
    if constexpr (C::gather) fence_async_proxy();
  }

  // The current stage's address over 16. Within a cluster the high bits of an address hold the block's rank.
  GS_DEVICE uint32_t stage() const { return (shared_.stage(0) & 0x3FFFF) / 16 + state_.index * (T::stage_bytes / 16); }

  // Where this consumer's A and B lie in the current stage, over 16.
  struct Operands {
    uint32_t a, b;
  };

  GS_DEVICE Operands operands() const {
    return {stage() + first_atom_ * kAtomSize, stage() + T::a_rows / kAtomRows * kAtomSize};
  }

  template <int Width>
  GS_DEVICE static void multiply(typename T::Accumulator* acc, Operands from, int atom, int accumulate, int begin = 0,
                                 int end = kSteps) {
    constexpr bool kAKMajor = C::swap ? C::w_k_major : C::x_k_major, kBKMajor = C::swap ? C::x_k_major : C::w_k_major;
    const uint32_t a = from.a + atom * kAtomSize, b = from.b;
#pragma unroll
    for (int step = begin; step < end; ++step)
      Mma<Width>::run(acc, make_descriptor<kAKMajor>(a, step), make_descriptor<kBKMajor>(b, step),
                      step ? 1 : accumulate);
  }

  // With multicast, every block of the cluster may write into this stage.
  GS_DEVICE void release(uint32_t stage) {
    if constexpr (T::cluster > 1) {
      if (warp::lane() < T::cluster) shared_.operand_pipeline.empty[stage].arrive_in(warp::lane());
    } else {
      if (warp::lane() == 0) shared_.operand_pipeline.empty[stage].arrive();
    }
  }

  const WgmmaParams& p_;
  SharedStorage<C>& shared_;
  const int first_atom_;
  PipelineState<C::stages> state_;
};

}  // namespace gemmsmith::wgmma
