// Top-k routing. A warp holds a token's scores in registers and takes the best that is left, k times; lane j keeps the
// j-th choice.
#pragma once

#include "common/launch.cuh"
#include "common/numeric.cuh"
#include "common/warp.cuh"
#include "route/config.h"
#include "route/params.h"

namespace gemmsmith::route {

// Keys are integers that order as their scores do, with NaN above all and kGone below all. So whatever the scores
// are, the choices are distinct experts.
constexpr uint32_t kGone = 0, kSign = 0x80000000;

GS_DEVICE uint32_t key_of(float score) {
  const uint32_t bits = score != score ? ~kSign : score == 0.f ? 0 : __float_as_uint(score);
  return bits & kSign ? ~bits : bits | kSign;
}

GS_DEVICE float score_of(uint32_t key) { return __uint_as_float(key & kSign ? key ^ kSign : ~key); }

GS_DEVICE float sigmoid(float x) { return __frcp_rn(1.f + expf(-x)); }

GS_DEVICE float sum_lanes(float value) {
#pragma unroll
  for (int distance = kWarp / 2; distance; distance /= 2) value += warp::shuffle_xor(value, distance);
  return value;
}

template <int PerLane>
struct Candidates {
  uint32_t keys[PerLane];

  GS_DEVICE static int expert(int i) { return i * kWarp + warp::lane(); }

  GS_DEVICE Candidates(const RouteParams& p, int token) {
    uint32_t biases[PerLane];
#pragma unroll
    for (int i = 0; i < PerLane; ++i) {
      const int clamped = lesser(expert(i), p.experts - 1);
      keys[i] = load_bits(p.logits, offset_of(p.logits, token, clamped));
      biases[i] = load_bits(p.bias, offset_of(p.bias, 0, clamped));
    }
#pragma unroll
    for (int i = 0; i < PerLane; ++i) {
      float score = to_float(p.logits, keys[i], 0.f);
      if (p.method == Method::GroupedSigmoid) score = sigmoid(score) + to_float(p.bias, biases[i], 0.f);
      keys[i] = expert(i) < p.experts ? key_of(score) : kGone;
    }
  }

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
    for (uint32_t key : keys) sum += key != kGone && counts(score_of(key)) ? expf(score_of(key) - top) : 0.f;
    return sum_lanes(sum);
  }
};

// Lane g speaks for group g.
template <int PerLane>
GS_DEVICE void keep_best_groups(const RouteParams& p, Candidates<PerLane>& candidates) {
  const int size = p.experts / p.groups;
  uint32_t own = kGone;
  int rank = 0;
#pragma unroll 2
  for (int group = 0; group < p.groups; ++group) {
    const uint32_t key = key_of(candidates.sum_of_best_two(group * size, size));
    own = group == warp::lane() ? key : own;
  }
#pragma unroll 4
  for (int group = 0; group < p.groups; ++group) {
    const uint32_t key = warp::shuffle(own, group);
    rank += key > own || (key == own && group < warp::lane());
  }
  for (warp::Mask lost = warp::ballot(warp::lane() < p.groups && rank >= p.top_groups); lost; lost &= lost - 1)
    candidates.remove(warp::first_lane(lost) * size, size);
}

struct Choice {
  int expert;
  float weight;
};

template <int PerLane>
GS_DEVICE Choice choose(const RouteParams& p, int token) {
  Candidates<PerLane> candidates(p, token);
  if (p.groups) keep_best_groups(p, candidates);
  const bool over_all = p.method == Method::Softmax && !p.renormalize;
  float divisor = over_all ? candidates.sum_exp(score_of(candidates.best()), [](float) { return true; }) : 1.f;

  int expert = 0;
  float score = 0.f;
  const bool is_short =
      p.logits.type != Type::F32 && p.method != Method::GroupedSigmoid && p.method != Method::SparseMixer;
  if (is_short) candidates.take_short(p.top_k, expert, score);
#pragma unroll 1
  for (int slot = 0; slot < (is_short ? 0 : p.top_k); ++slot) {
    const uint32_t key = candidates.best();
    const float top = score_of(key);
    if (p.method == Method::SparseMixer) {
      const float near = candidates.sum_exp(
          top, [&](float other) { return !(top - other > 2.f * p.jitter_eps * fmaxf(fabsf(other), top)); });
      if (slot == warp::lane()) divisor = near;
    }
    const int taken = candidates.take(key);
    if (slot == warp::lane()) expert = taken, score = top;
  }

  const bool softmax = p.method == Method::Softmax || p.method == Method::TopkSoftmax;
  // The bias steers only the choice.
  if (p.method == Method::GroupedSigmoid) score = load_value(p.logits, offset_of(p.logits, token, expert), 0.f);
  float weight = softmax                           ? expf(score - warp::shuffle(score, 0))
                 : p.method == Method::SparseMixer ? 1.f
                                                   : sigmoid(score);
  weight = warp::lane() < p.top_k ? weight / divisor : 0.f;
  if (p.renormalize || p.method == Method::TopkSoftmax) weight /= sum_lanes(weight) + 1e-20f;
  return {expert, weight * p.scale};
}

template <class T>
GS_DEVICE void store_slot(const Output& out, int64_t token, T value) {
  static_cast<T*>(out.data)[token * out.row_stride + warp::lane() * out.col_stride] = value;
}

GS_DEVICE void store_choice(const RouteParams& p, int64_t token, Choice choice) {
  if (warp::lane() >= p.top_k) return;
  store_slot(p.ids, token, choice.expert);
  store_slot(p.weights, token, choice.weight);
}

template <IsConfig C>
GS_DEVICE void run(const RouteParams& p) {
  wait_for_previous_kernel();
  start_next_kernel();
  const int valid = read_count(p.valid, 0, p.tokens), warps = blockDim.x / kWarp;
#pragma unroll 1
  for (uint32_t token = blockIdx.x * warps + warp::index(); token < (p.zero_rest ? p.tokens : valid);
       token += gridDim.x * warps) {
    store_choice(p, token, token < valid ? choose<C::experts / kWarp>(p, token) : Choice{});
  }
}

}  // namespace gemmsmith::route
