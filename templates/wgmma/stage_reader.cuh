// A consumer's side of the operand pipeline, which every form of the main loop works through.
#pragma once

#include "wgmma/instruction.cuh"

namespace gemmsmith::wgmma {

constexpr int kSteps = 4;  // instructions for an atom of a stage

template <class C>
class StageReader {
  using T = Traits<C>;
  static constexpr uint32_t kAtomSize = kAtomRows * kSpanBytes / 16;  // as descriptors count

 public:
  GS_DEVICE StageReader(SharedStorage<C>& shared, int first_atom) : shared(shared), first_atom(first_atom) {}

  // Gathered rows come by cp.async, which writes through the generic proxy, while wgmma reads through the async one.
  GS_DEVICE void wait() {
    shared.operand_pipeline.wait_full(state);
    if constexpr (C::gather) fence_async_proxy();
  }

  // The current stage's address over 16. Within a cluster the high bits of an address hold the block's rank.
  GS_DEVICE uint32_t stage() const { return (shared.stage(0) & 0x3FFFF) / 16 + state.index * (T::stage_bytes / 16); }

  // Where this consumer's A and B lie in the current stage, over 16.
  struct Operands {
    uint32_t a, b;

    GS_DEVICE Operands with_b_from(int row) const { return {a, b + row * kSpanBytes / 16}; }
  };

  GS_DEVICE Operands operands() const {
    return {stage() + first_atom * kAtomSize, stage() + T::a_rows / kAtomRows * kAtomSize};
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
      if (warp::lane() < T::cluster) shared.operand_pipeline.empty[stage].arrive_in(warp::lane());
    } else {
      if (warp::lane() == 0) shared.operand_pipeline.empty[stage].arrive();
    }
  }

  // Ends a loop that accumulates in the tensor cores.
  template <int Width, class Issued>
  GS_DEVICE void finish(typename T::Accumulators& acc, uint32_t last_stage, Issued issued) {
    issued();
    wait_group<0>();
    release(last_stage);
#pragma unroll
    for (int atom = 0; atom < T::atoms; ++atom) fence_operand<Width / 2>(acc[atom]);
  }

  SharedStorage<C>& shared;
  const int first_atom;
  PipelineState<C::stages> state;
};

}  // namespace gemmsmith::wgmma
