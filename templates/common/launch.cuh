// Programmatic dependent launch: the next kernel of a call starts while this one runs. Only Hopper has it.
#pragma once

#include "common/base.h"

namespace gemmsmith {

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
// Returns when the kernel before has finished and its writes are visible.
GS_DEVICE void wait_for_previous_kernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

// Called after wait_for_previous_kernel, it lets the next kernel overlap this one alone.
GS_DEVICE void start_next_kernel() { asm volatile("griddepcontrol.launch_dependents;" ::: "memory"); }

// Keeps memory busy in the gap between two kernels.
GS_DEVICE void prefetch_share(const Prefetch& p, int group, int block) {
  const int64_t at = int64_t(block) * p.share;
  if (at >= p.bytes) return;
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(p.data + group * p.group_bytes + at),
               "r"(lesser<int>(p.share, p.bytes - at)));
}
#else
GS_DEVICE void wait_for_previous_kernel() {}
GS_DEVICE void start_next_kernel() {}
GS_DEVICE void prefetch_share(const Prefetch&, int, int) {}
#endif

}  // namespace gemmsmith
