// The instructions under common/warp.cuh.
#pragma once

#include "common/base.h"

namespace gemmsmith::warp {

using Mask = uint32_t;  // a bit for each lane
constexpr Mask kAll = 0xFFFFFFFF;

GS_DEVICE int lane() { return threadIdx.x % kWarp; }

template <class T>
GS_DEVICE T shuffle(T value, int source) {
  return __shfl_sync(kAll, value, source);
}

// The value of the lane `distance` below; the lowest lanes keep their own.
template <class T>
GS_DEVICE T shuffle_up(T value, int distance) {
  return __shfl_up_sync(kAll, value, distance);
}

// The value of the lane whose index differs in `bits`.
GS_DEVICE float shuffle_xor(float value, int bits) { return __shfl_xor_sync(kAll, value, bits); }

// Tells the compiler that all lanes hold the same value, so that it can use uniform registers.
GS_DEVICE int uniform(int value) { return shuffle(value, 0); }

GS_DEVICE Mask ballot(bool condition) { return __ballot_sync(kAll, condition); }
GS_DEVICE int popcount(Mask lanes) { return __popc(lanes); }
GS_DEVICE int first_lane(Mask lanes) { return __ffs(lanes) - 1; }

GS_DEVICE uint32_t reduce_max(uint32_t value) { return __reduce_max_sync(kAll, value); }
GS_DEVICE uint32_t reduce_min(uint32_t value) { return __reduce_min_sync(kAll, value); }
GS_DEVICE uint32_t reduce_sum(uint32_t value) { return __reduce_add_sync(kAll, value); }

}  // namespace gemmsmith::warp
