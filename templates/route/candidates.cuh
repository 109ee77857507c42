// A token's scores in the registers of one warp.
//
// A lone warp waits out every branch, and a branch for each score would take most of its time. So there is none.
#pragma once

#include "common/numeric.cuh"
#include "common/warp.cuh"

namespace gemmsmith::route {

// Keys are integers that order as their scores do, with NaN above all and kGone below all. So whatever the scores
// are, the choices are distinct experts.
constexpr uint32_t kGone = 0, kSign = 0x80000000;

GS_DEVICE uint32_t key_of(float score) {
  const uint32_t bits = __float_as_uint(score + 0.f);  // which makes a zero positive
  return (bits ^ (int32_t(bits) >> 31 | kSign)) | -uint32_t(score != score);
}

GS_DEVICE float score_of(uint32_t key) { return __uint_as_float(key ^ (int32_t(~key) >> 31 | kSign)); }

GS_DEVICE float sigmoid(float x) { return __fdividef(1.f, 1.f + expf(-x)); }

// As to_float, for a vector that has data.
GS_DEVICE float widened(Type type, uint32_t bits) {
  const uint32_t half = __float_as_uint(unpack<Type::F16>(bits, 0));
  return __uint_as_float(type == Type::F16 ? half : bits << (type == Type::BF16) * 16);
}

GS_DEVICE float sum_lanes(float value) {
#pragma unroll
  for (int distance = kWarp / 2; distance; distance /= 2) value += warp::shuffle_xor(value, distance);
  return value;
}

template <int PerLane>
struct Candidates {
  uint32_t keys[PerLane];

  GS_DEVICE static int expert(int i) { return i * kWarp + warp::lane(); }

  GS_DEVICE uint32_t best() const {
    uint32_t most = kGone;
#pragma unroll
    for (uint32_t key : keys) most = max(most, key);
    return warp::reduce_max(most);
  }

  // Removes the lowest expert with this key, and returns it.
  GS_DEVICE int take(uint32_t key) {
    uint32_t lowest = PerLane * kWarp;
#pragma unroll
    for (int i = PerLane - 1; i >= 0; --i) lowest = keys[i] == key ? expert(i) : lowest;
    lowest = warp::reduce_min(lowest);
    remove(lowest, 1);
    return lowest;
  }

  // The same for the best `count`, of which lane j learns the j-th. It needs scores that came from 16 bits: their keys
  // have room for the expert, so that none are tied and a slot takes one reduction instead of two.
  GS_DEVICE void take_short(int count, int& taken, float& score) {
    constexpr uint32_t kRoom = 1023;
    uint32_t own = kGone;
#pragma unroll
    for (int i = 0; i < PerLane; ++i) keys[i] = keys[i] == kGone ? kGone : (keys[i] | kRoom) - expert(i);
#pragma unroll 1
    for (int slot = 0; slot < count; ++slot) {
      const uint32_t key = best();
#pragma unroll
      for (uint32_t& each : keys) each = each == key ? kGone : each;
      own = slot == warp::lane() ? key : own;
    }
    taken = ~own & kRoom;
    score = score_of(own & kSign ? own & ~kRoom : own | kRoom);
  }

  GS_DEVICE void remove(int first, uint32_t count) {
#pragma unroll
    for (int i = 0; i < PerLane; ++i) keys[i] = uint32_t(expert(i) - first) < count ? kGone : keys[i];
  }

  GS_DEVICE float sum_of_best_two(int first, uint32_t count) const {
    uint32_t most = kGone, next = kGone;
#pragma unroll
    for (int i = 0; i < PerLane; ++i) {
      const uint32_t key = uint32_t(expert(i) - first) < count ? keys[i] : kGone;
      next = max(next, min(most, key));
      most = max(most, key);
    }
    const uint32_t top = warp::reduce_max(most);
    const bool tied = warp::count(most == top) > 1;
    return score_of(top) + score_of(warp::reduce_max(most == top && !tied ? next : most));
  }

  // The sum of exp(score - top) over the candidates whose score `counts`.
  template <class Counts>
  GS_DEVICE float sum_exp(float top, Counts counts) const {
    float sum = 0.f;
#pragma unroll
    for (uint32_t key : keys) {
      const uint32_t term = __float_as_uint(expf(score_of(key) - top));
      sum += __uint_as_float(term & -uint32_t((key != kGone) & counts(score_of(key))));
    }
    return sum_lanes(sum);
  }
};

}  // namespace gemmsmith::route
