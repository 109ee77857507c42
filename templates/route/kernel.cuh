// Top-k routing. A warp holds a token's scores in registers and takes the best that is left, k times; lane j keeps the
// j-th choice.
#pragma once

#include "common/launch.cuh"
#include "route/candidates.cuh"
#include "route/config.h"
#include "route/params.h"

namespace gemmsmith::route {

// A lane's values of one row. Past the last expert, they repeat it.
template <int PerLane>
GS_DEVICE void load_row(const Vector& vector, int row, int experts, uint32_t (&bits)[PerLane]) {
  const auto load = [&](const auto* data) {
#pragma unroll
    for (int i = 0; i < PerLane; ++i)
      bits[i] = data[offset_of(vector, row, lesser(Candidates<PerLane>::expert(i), experts - 1))];
  };
  vector.type == Type::F32 ? load(static_cast<const uint32_t*>(vector.data))
                           : load(static_cast<const uint16_t*>(vector.data));
}

template <int PerLane>
GS_DEVICE Candidates<PerLane> load_candidates(const RouteParams& p, int token) {
  uint32_t logits[PerLane], biases[PerLane] = {};
  load_row(p.logits, token, p.experts, logits);
  if (p.bias.data) load_row(p.bias, 0, p.experts, biases);
  float scores[PerLane];
#pragma unroll
  for (int i = 0; i < PerLane; ++i) scores[i] = widened(p.logits.type, logits[i]);
  if (p.method == Method::GroupedSigmoid) {
#pragma unroll
    for (int i = 0; i < PerLane; ++i) scores[i] = sigmoid(scores[i]) + widened(p.bias.type, biases[i]);
  }
  Candidates<PerLane> candidates;
#pragma unroll
  for (int i = 0; i < PerLane; ++i)
    candidates.keys[i] = key_of(scores[i]) & -uint32_t(candidates.expert(i) < p.experts);
  return candidates;
}

// Lane g speaks for group g.
template <int PerLane>
GS_DEVICE void keep_best_groups(const RouteParams& p, Candidates<PerLane>& candidates) {
  const int size = p.experts / p.groups;
  uint32_t own = kGone;
  int rank = 0;
  const auto score_group = [&](int group, int count) {
    const uint32_t key = key_of(candidates.sum_of_best_two(group * count, count));
    own = group == warp::lane() ? key : own;
  };
  if (PerLane <= 8 && size == kWarp) {  // each group is one register of every lane, and their reductions overlap
#pragma unroll
    for (int group = 0; group < PerLane; ++group) score_group(group, kWarp);
  } else {
#pragma unroll 2
    for (int group = 0; group < p.groups; ++group) score_group(group, size);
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

template <int PerLane, class LogitOf>
GS_DEVICE Choice choose(const RouteParams& p, Candidates<PerLane> candidates, LogitOf logit_of) {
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
  if (p.method == Method::GroupedSigmoid) score = logit_of(expert);
  float weight = softmax                           ? expf(score - warp::shuffle(score, 0))
                 : p.method == Method::SparseMixer ? 1.f
                                                   : sigmoid(score);
  weight = warp::lane() < p.top_k ? __fdividef(weight, divisor) : 0.f;
  if (p.renormalize || p.method == Method::TopkSoftmax) weight = __fdividef(weight, sum_lanes(weight) + 1e-20f);
  return {expert, weight * p.scale};
}

// Where a lane's choice goes.
struct Slot {
  int32_t* id;
  float* weight;

  GS_DEVICE Slot(const RouteParams& p, int64_t token)
      : id(static_cast<int32_t*>(p.ids.data) + token * p.ids.row_stride + warp::lane() * p.ids.col_stride),
        weight(static_cast<float*>(p.weights.data) + token * p.weights.row_stride +
               warp::lane() * p.weights.col_stride) {}

  GS_DEVICE void store(const RouteParams& p, Choice choice) const {
    if (warp::lane() < p.top_k) *id = choice.expert, *weight = choice.weight;
  }
};

template <IsConfig C>
GS_DEVICE void run(const RouteParams& p) {
  wait_for_previous_kernel();
  start_next_kernel();
  const int valid = read_count(p.valid, 0, p.tokens), warps = blockDim.x / kWarp;
#pragma unroll 1
  for (uint32_t token = blockIdx.x * warps + warp::index(); token < (p.zero_rest ? p.tokens : valid);
       token += gridDim.x * warps) {
    const auto logit_of = [&](int expert) {
      return widened(p.logits.type, load_bits(p.logits, offset_of(p.logits, token, expert)));
    };
    const Slot slot(p, token);
    slot.store(p, token < valid ? choose(p, load_candidates<C::experts / kWarp>(p, token), logit_of) : Choice{});
  }
}

}  // namespace gemmsmith::route
