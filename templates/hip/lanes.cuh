// The instructions under common/warp.cuh, for a wave of 64 lanes. templates/cuda/lanes.cuh says what each does.
#pragma once

#include "common/base.h"

namespace gemmsmith::warp {

using Mask = uint64_t;
constexpr Mask kAll = ~Mask(0);

GS_DEVICE int lane() { return threadIdx.x % kWarp; }

template <class T>
GS_DEVICE T shuffle(T value, int source) {
  return __builtin_bit_cast(T, __builtin_amdgcn_ds_bpermute(4 * source, __builtin_bit_cast(int, value)));
}

template <class T>
GS_DEVICE T shuffle_up(T value, int distance) {
  return shuffle(value, lane() >= distance ? lane() - distance : lane());
}

GS_DEVICE float shuffle_xor(float value, int bits) { return shuffle(value, lane() ^ bits); }

GS_DEVICE int uniform(int value) { return __builtin_amdgcn_readfirstlane(value); }

GS_DEVICE Mask ballot(bool condition) { return __builtin_amdgcn_ballot_w64(condition); }
GS_DEVICE int popcount(Mask lanes) { return __builtin_popcountll(lanes); }
GS_DEVICE int first_lane(Mask lanes) { return __builtin_ctzll(lanes); }

template <class Op>
GS_DEVICE uint32_t reduce(uint32_t value, Op op) {
#pragma unroll
  for (int bit = 1; bit < kWarp; bit *= 2) value = op(value, shuffle(value, lane() ^ bit));
  return uniform(value);
}

GS_DEVICE uint32_t reduce_max(uint32_t value) {
  return reduce(value, [](uint32_t a, uint32_t b) { return max(a, b); });
}

GS_DEVICE uint32_t reduce_min(uint32_t value) { return ~reduce_max(~value); }

GS_DEVICE uint32_t reduce_sum(uint32_t value) {
  return reduce(value, [](uint32_t a, uint32_t b) { return a + b; });
}

}  // namespace gemmsmith::warp
