// Programmatic dependent launch: the next kernel of a call starts while this one runs. Both do nothing otherwise.
#pragma once

#include "common/base.h"

namespace gemmsmith {

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
// Returns when the kernel before has finished and its writes are visible.
GS_DEVICE void wait_for_previous_kernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

// Call it after wait_for_previous_kernel, so that a kernel which starts early overlaps only its predecessor.
GS_DEVICE void start_next_kernel() { asm volatile("griddepcontrol.launch_dependents;" ::: "memory"); }
#else  // Only on Hopper does the runtime start a kernel early.
GS_DEVICE void wait_for_previous_kernel() {}
GS_DEVICE void start_next_kernel() {}
#endif

}  // namespace gemmsmith
