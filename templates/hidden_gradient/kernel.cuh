// The step between an expert's two backward products. A warp passes once over a row and gives the gradient of the
// pre-activation, the weighted hidden row and the gradient of the routing weight.
#pragma once

#include "common/hidden_gradient_op.cuh"
#include "common/warp.cuh"
#include "hidden_gradient/config.h"
#include "hidden_gradient/params.h"
#include "rows/floats.cuh"

namespace gemmsmith::hidden_gradient {

using rows::Floats;
using rows::kPack;

GS_DEVICE Rows rows_of(const Output& matrix) { return {matrix.data, matrix.row_stride, matrix.col_stride}; }

// The two packs of a pre-activation that hold gate and up for eight hidden columns: where each begins, and where the
// part of the row that it lies in ends.
struct PackPair {
  int col[2], end[2];

  GS_DEVICE PackPair(const HiddenGradientParams& p, int hidden_col)
      : col{p.interleaved ? 2 * hidden_col : hidden_col, p.interleaved ? 2 * hidden_col + kPack : p.inner + hidden_col},
        end{p.interleaved ? 2 * p.inner : p.inner, p.gated ? 2 * p.inner : 0} {}
};

// Both values are read before the choice, or clang would choose between their addresses and spill them.
GS_DEVICE float choose(bool first, float if_first, float if_second) { return first ? if_first : if_second; }

// From two packs in the order of memory to gate (`half` 0) or up.
GS_DEVICE Floats separated(const Floats (&packs)[2], bool interleaved, int half) {
  return Floats::of([&](int i) { return choose(interleaved, packs[i / 4][i % 4 * 2 + half], packs[half][i]); });
}

// From gate and up to pack `which` in the order of memory.
GS_DEVICE Floats joined(const Floats (&halves)[2], bool interleaved, int which) {
  return Floats::of([&](int i) { return choose(interleaved, halves[i % 2][4 * which + i / 2], halves[which][i]); });
}

// Eight hidden columns of a row. It returns their share of the routing weight's gradient.
template <class C>
GS_DEVICE float differentiate_pack(const HiddenGradientParams& p, int64_t row, int col, bool valid, float weight) {
  const Type type = p.preactivation.type;
  const PackPair pair(p, col);
  const auto load = [&](const Output& matrix, int first, int end) {
    return rows::load_pack<Type::BF16, C::aligned>(rows_of(matrix), row, first, valid && matrix.data ? end : 0);
  };
  const auto store = [&](const Output& matrix, int first, int end, const Floats& values) {
    rows::store_floats<C::aligned>(rows_of(matrix), type, row, first, matrix.data ? end : 0, values);
  };
  const rows::Halves loaded[] = {load(p.preactivation, pair.col[0], pair.end[0]),
                                 load(p.preactivation, pair.col[1], pair.end[1]), load(p.d_hidden, col, p.inner)};
  const Floats packs[2] = {rows::to_floats(type, loaded[0]), rows::to_floats(type, loaded[1])};
  const Floats gate = separated(packs, p.interleaved, 0), up = separated(packs, p.interleaved, 1);
  const Floats d_hidden = rows::to_floats(type, loaded[2]);

  HiddenGradient each[kPack];
  dispatch_activation(p.activation, [&](Activation kind) {
#pragma unroll
    for (int i = 0; i < kPack; ++i)
      each[i] = differentiate_hidden(kind, p.clamp, p.gated, gate[i], up[i], d_hidden[i], weight);
  });

  const Floats halves[2] = {Floats::of([&](int i) { return each[i].d_gate; }),
                            Floats::of([&](int i) { return each[i].d_up; })};
  store(p.d_preactivation, pair.col[0], pair.end[0], joined(halves, p.interleaved, 0));
  store(p.d_preactivation, pair.col[1], pair.end[1], joined(halves, p.interleaved, 1));
  store(p.weighted_hidden, col, p.inner, Floats::of([&](int i) { return each[i].weighted_hidden; }));
  float d_weight = 0.f;
#pragma unroll
  for (const HiddenGradient& gradient : each) d_weight += gradient.d_weight;
  return d_weight;
}

template <IsConfig C>
GS_DEVICE void run(const HiddenGradientParams& p) {
  const int64_t valid_rows = read_count(p.valid, 0, p.rows), warps = blockDim.x / kWarp;
#pragma unroll 1
  for (int64_t row = blockIdx.x * warps + warp::index(); row < p.rows; row += gridDim.x * warps) {
    const bool valid = row < valid_rows;
    const float weight = valid ? load_value(p.weights, row * p.weights.stride, 1.f) : 0.f;
    float d_weight = 0.f;
#pragma unroll 1
    for (int col = warp::lane() * kPack; col < p.inner; col += kWarp * kPack)
      d_weight += differentiate_pack<C>(p, row, col, valid, weight);
#pragma unroll
    for (int bit = 1; bit < kWarp; bit *= 2) d_weight += warp::shuffle_xor(d_weight, bit);
    if (warp::lane() == 0 && p.d_weights) p.d_weights[row] = d_weight;
  }
}

}  // namespace gemmsmith::hidden_gradient
