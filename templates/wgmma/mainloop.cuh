// Multiplies one tile, stage by stage.
#pragma once

#include <type_traits>

#include "wgmma/promote.cuh"
#include "wgmma/widener.cuh"

namespace gemmsmith::wgmma {

template <class Sum, int Slabs, int Count, class Visit>
GS_DEVICE void for_each(Sum (&sums)[Slabs][Count], Visit visit) {
#pragma unroll
  for (int i = 0; i < Slabs * Count; ++i) visit(sums[i / Count][i % Count]);
}

template <class C>
class MainLoop {
  using S = Shape<C>;
  static constexpr uint32_t kSlabSize = kSlab * kRowBytes / 16;
  static constexpr int kSteps = 4;  // instructions for a slab of a stage

 public:
  GS_DEVICE MainLoop(const WgmmaParams& p, Shared<C>& shared, int first_slab)
      : p_(p), shared_(shared), first_slab_(first_slab) {}

  // Passes over a tile of the other consumer.
  GS_DEVICE void skip(const Tile& tile) { slot_.skip(ceil_div(tile.k_size, C::tile_k)); }

  // `issued` runs once the last instruction is under way.
  template <class Issued>
  GS_DEVICE void run(typename S::Sums& sums, const Tile& tile, Issued issued) {
    const int blocks = ceil_div(tile.k_size, C::tile_k);
    constexpr int kStep = C::swap ? C::row_step : S::b_rows;
    if (C::promote || blocks == 0) {
      for_each(sums, [](auto& sum) { sum = 0; });
    } else {
      // Else the compiler would carry the old sums through the loop of every narrower width.
      for_each(sums, [](auto& sum) { forget(sum); });
    }
    if (blocks == 0) return issued();
    narrowest<kStep, S::b_rows, kStep>(sums, tile, blocks, issued);
  }

 private:
  // Bisects for the narrowest instruction that covers the tile's rows.
  template <int Low, int High, int Step, class Issued>
  GS_DEVICE void narrowest(typename S::Sums& sums, const Tile& tile, int blocks, Issued issued) {
    if constexpr (Low < High) {
      constexpr int kMiddle = (Low + High) / 2 / Step * Step;
      if (tile.rows <= kMiddle) return narrowest<Low, kMiddle, Step>(sums, tile, blocks, issued);
      return narrowest<kMiddle + Step, High, Step>(sums, tile, blocks, issued);
    } else if constexpr (C::promote) {
      run_promoted<Low>(sums, tile, blocks);
      issued();
    } else if constexpr (S::widens) {
      run_widened<Low>(sums, blocks, issued);
    } else {
      run_fast<Low>(sums, blocks, issued);
    }
  }

  // Sums in the tensor cores, with one batch always in flight.
  template <int Width, class Issued>
  GS_DEVICE void run_fast(typename S::Sums& sums, int blocks, Issued issued) {
    uint32_t previous = 0;
#pragma unroll 1
    for (int block = 0; block < blocks; ++block, slot_.next()) {
      shared_.stage_ring.wait_full(slot_);
      begin_batch();
#pragma unroll
      for (int slab = 0; slab < S::slabs; ++slab) multiply<Width>(sums[slab], operands(), slab, block);
      commit_batch();
      wait_for_batches<1>();
      if (block) release(previous);
      previous = slot_.index;
    }
    finish<Width>(sums, previous, issued);
  }

  // Widens one run of weights while the run before is multiplied, and reads the next meanwhile.
  template <int Width, class Issued>
  GS_DEVICE void run_widened(typename S::Sums& sums, int blocks, Issued issued) {
    Widener<C> widener(p_, shared_, first_slab_);
    Fragments<C> fragments[2];
    uint32_t previous = 0;
#pragma unroll 1
    for (int block = 0; block < blocks; ++block, slot_.next()) {
      shared_.stage_ring.wait_full(slot_);
      widener.read(slot_.index, 0);
      // ptxas gives each unrolled run registers of its own, which two slabs cannot spare.
#pragma unroll(S::slabs > 1 ? 1 : 2)
      for (uint32_t plane = 0; plane < 2; ++plane)
#pragma unroll
        for (int run = 0; run < 2; ++run) {
          widener.widen(fragments[run], run);
          pin<S::slabs * kRunSteps * 4>(&fragments[run][0][0][0]);
          // Where the loop stays rolled, reading the last plane twice is cheaper than a branch.
          if (run && (S::slabs > 1 || !plane)) widener.read(slot_.index, 1);
          begin_batch();
#pragma unroll
          for (int i = 0; i < kRunSteps * S::slabs; ++i) {
            const int slab = i % S::slabs, step = run * kRunSteps + i / S::slabs;
            const uint64_t x = describe<true>(stage() + (S::x_offset + plane * S::plane_bytes) / 16, step);
            Mma<Width>::template run<C>(sums[slab], fragments[run][slab][i / S::slabs], x, step ? 1 : plane | block);
          }
          commit_batch();
          wait_for_batches<1>();
          if (!run && !plane && block) release(previous);
        }
      previous = slot_.index;
    }
    finish<Width>(sums, previous, issued);
  }

  template <int Width, class Issued>
  GS_DEVICE void finish(typename S::Sums& sums, uint32_t last_stage, Issued issued) {
    issued();
    wait_for_batches<0>();
    release(last_stage);
#pragma unroll
    for (int slab = 0; slab < S::slabs; ++slab) pin<Width / 2>(sums[slab]);
  }

  // The FP8 accumulator keeps about 14 bits, so each stage's product is added up in float32 instead. Block
  // scales are applied as it is.
  template <int Width>
  GS_DEVICE void run_promoted(typename S::Sums& sums, const Tile& tile, int blocks) {
    // The next stage is awaited during this one's last batch, unless the adding still needs this one's scales.
    constexpr bool kKeepsStage = C::blockwise && C::swap;
    // Little of a batch is left to run once its last instruction is issued, so longer work goes between them.
    constexpr int kEarlySteps = C::blockwise && !C::stages_scales ? 2 : kSteps;
    std::conditional_t<C::blockwise, Scaler<C, Width>, Adder<C, Width>> adder(p_, tile, first_slab_);
    const auto acquire = [&] {
      shared_.stage_ring.wait_full(slot_);
      adder.read(shared_.scales(slot_.index));
    };
    float part[Width / 2];
    Operands operands = this->operands();
    if constexpr (!kKeepsStage) acquire();
#pragma unroll(C::blockwise && !C::swap ? 2 : 1)
    for (; blocks > 0; --blocks) {
      if constexpr (kKeepsStage) acquire();
      const uint32_t current = slot_.index;
#pragma unroll
      for (int slab = 0; slab < S::slabs; ++slab) {
        const bool last = slab == S::slabs - 1;
        pin<Width / 2>(part);
        begin_batch();
        multiply<Width>(part, operands, slab, false, 0, kEarlySteps);
        if (kEarlySteps == kSteps) commit_batch();
        const Operands own = operands;
        if (slab == 0) adder.prepare(blocks);
        if (last) slot_.next(), operands = this->operands();
        if (last && !kKeepsStage && blocks > 1) acquire();
        multiply<Width>(part, own, slab, true, kEarlySteps, kSteps);
        if (kEarlySteps < kSteps) commit_batch();
        wait_for_batches<0>();
        pin<Width / 2>(part);
        if (last && C::stages_scales && !kKeepsStage) __syncwarp();
        if (last && !kKeepsStage) release(current);
        adder.add(sums[slab], part, slab);
        if (last && kKeepsStage) __syncwarp(), release(current);
      }
    }
  }

  // The current stage's address over 16. Within a cluster the high bits of an address hold the block's rank.
  GS_DEVICE uint32_t stage() const { return (shared_.stage(0) & 0x3FFFF) / 16 + slot_.index * (S::stage_bytes / 16); }

  // Where this consumer's A and B lie in the current stage, over 16.
  struct Operands {
    uint32_t a, b;
  };

  GS_DEVICE Operands operands() const {
    return {stage() + first_slab_ * kSlabSize, stage() + S::a_rows / kSlab * kSlabSize};
  }

  template <int Width>
  GS_DEVICE static void multiply(typename S::Sum* sums, Operands from, int slab, int add, int begin = 0,
                                 int end = kSteps) {
    constexpr bool kAMajor = C::swap ? C::w_k_major : C::x_k_major, kBMajor = C::swap ? C::x_k_major : C::w_k_major;
    const uint32_t a = from.a + slab * kSlabSize, b = from.b;
#pragma unroll
    for (int step = begin; step < end; ++step)
      Mma<Width>::template run<C>(sums, describe<kAMajor>(a, step), describe<kBMajor>(b, step), step ? 1 : add);
  }

  // With multicast, every block of the cluster may write into this stage.
  GS_DEVICE void release(uint32_t stage) {
    if constexpr (S::cluster > 1) {
      if (warp::lane() < S::cluster) shared_.stage_ring.empty[stage].arrive_in(warp::lane());
    } else {
      if (warp::lane() == 0) shared_.stage_ring.empty[stage].arrive();
    }
  }

  const WgmmaParams& p_;
  Shared<C>& shared_;
  const int first_slab_;
  Slot<C::stages> slot_;
};

}  // namespace gemmsmith::wgmma
