// Warp collectives. The host tests replace this file with an emulation.
#pragma once

#include "common/base.h"

namespace gemmsmith::warp {

constexpr uint32_t kAll = 0xFFFFFFFF;

GS_DEVICE int lane() { return threadIdx.x % kWarp; }

template <class T>
GS_DEVICE T from_lane(T value, int source) {
  return __shfl_sync(kAll, value, source);
}

// The value of the lane `distance` below; the lowest lanes keep their own.
template <class T>
GS_DEVICE T from_below(T value, int distance) {
  return __shfl_up_sync(kAll, value, distance);
}

GS_DEVICE int count(bool condition) { return __popc(__ballot_sync(kAll, condition)); }

// Tells the compiler that all lanes hold the same value, so that it can use uniform registers.
GS_DEVICE int uniform(int value) { return from_lane(value, 0); }

GS_DEVICE int index() { return uniform(threadIdx.x / kWarp); }

}  // namespace gemmsmith::warp
