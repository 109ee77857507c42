// Warp collectives, for 32 or 64 lanes. The host test of the scheduler replaces this file with an emulation.
#pragma once

#include "lanes.cuh"

namespace gemmsmith::warp {

GS_DEVICE int count(bool condition) { return popcount(ballot(condition)); }

GS_DEVICE int index() { return uniform(threadIdx.x / kWarp); }

}  // namespace gemmsmith::warp
