// Joins a producer to its consumers, as CUTLASS's pipelines do: each stage has a full and an empty barrier.
#pragma once

#include "wgmma/barrier.cuh"

namespace gemmsmith::wgmma {

// Where one side is. The phase flips each time that the index wraps.
template <int Stages>
struct PipelineState {
  uint32_t index = 0, phase = 0;

  GS_DEVICE void advance() {
    if (++index == Stages) index = 0, phase ^= 1;
  }

  GS_DEVICE void advance(uint32_t count) {
    phase ^= (index + count) / Stages & 1;
    index = (index + count) % Stages;
  }
};

template <int Stages>
struct Pipeline {
  Barrier full[Stages], empty[Stages];

  // The lanes of a warp would only take turns at this, so one thread of each of several warps shares the work.
  GS_DEVICE void init(int full_arrivals, int empty_arrivals, int worker, int workers) {
#pragma unroll 1
    for (int i = worker; i < Stages; i += workers) full[i].init(full_arrivals), empty[i].init(empty_arrivals);
  }

  GS_DEVICE void wait_full(PipelineState<Stages> state) { full[state.index].wait(state.phase); }
  GS_DEVICE void wait_empty(PipelineState<Stages> state) { empty[state.index].wait(state.phase ^ 1); }
};

}  // namespace gemmsmith::wgmma
