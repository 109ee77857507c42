// A whole expert layer for a few tokens in two launches, with no sorting and no quantizing.
//
// Each token-expert pair reads its weights straight from memory. Pairs that share an expert run side by side, so the
// second finds the weights in L2.
#pragma once

#include "activation_dispatch.cuh"
#include "common/index.cuh"
#include "common/launch.cuh"
#include "common/output.cuh"
#include "decode/params.h"
#include "direct/dot.cuh"

namespace gemmsmith::experts {

constexpr int kMaxWarps = 16, kRows = 16;

// The slot's local expert, or -1 if it adds nothing.
GS_DEVICE int expert_of(const Choices& c, int token, int slot) {
  uint64_t id = decode(c.ids, load_index(c.ids, position(c.ids, token, slot)));
  if (c.expert_map.data) {
    id = id < c.map_size ? decode(c.expert_map, load_index(c.expert_map, id * c.expert_map.stride)) : -1;
  } else {
    id -= c.first_expert;
  }
  return id < c.experts ? int(id) : -1;
}

// Block (pair, i) computes 16 activations of one pair, or 8 from 8 gate and 8 up rows. Its warps share out K.
template <class C>
GS_DEVICE void up(const DecodeParams& p) {
  using Lanes = typename direct::Dot<C>::Lanes;
  __shared__ float sums[kMaxWarps][kRows];
  start_next_kernel();
  const Choices& c = p.choices;
  const int token = blockIdx.x / c.top_k, slot = blockIdx.x % c.top_k;
  const int valid = read_count(c.valid, 0, c.tokens), expert = expert_of(c, token, slot);
  if (token >= valid || expert < 0) return;
  const int warp = threadIdx.x / kWarp, warps = blockDim.x / kWarp, first_col = blockIdx.y * (p.gated ? 8 : kRows);
  const auto col_of = [&](int row) { return first_col + (p.gated ? row % 8 : row); };

  direct::Dot<C> dot;
#pragma unroll
  for (int i = 0; i < dot.kRows; ++i)
    dot.w[i] = p.w.data + expert * p.w.group_bytes + dot.row(i) / 8 * p.up_bytes +
               lesser(col_of(dot.row(i)), p.n - 1) * p.w.row_bytes;
  dot.x[0] = p.x.data + token * p.x.row_bytes;

  const int row = threadIdx.x % kRows, col = col_of(row);
  uint32_t weight = 0, w_scale = 0, bias = 0;
  const auto load_factors = [&] {
    if (warp || col >= p.n) return;
    weight = load_bits(c.weights, position(c.weights, token, slot));
    w_scale = load_bits(p.w_scale, position(p.w_scale, expert, col) + row / 8 * p.gating.w_scale_offset);
    bias = load_bits(p.bias, position(p.bias, expert, col) + row / 8 * p.gating.bias_offset);
  };
  dot.run(p.k, warp, warps, load_factors, [&](uint32_t k, int w_row, int) {
    return w_scale_at<C::w_type>(p.blocks, k, expert, col_of(w_row), p.n, p.gated && w_row >= 8);
  });
  if (threadIdx.x == 0) prefetch_share(p.prefetch, expert, gridDim.y - 1 - blockIdx.y);  // the last blocks ask
  if (Lanes::token_of(0) == 0) {
#pragma unroll
    for (int i = 0; i < 4; i += 4 / Lanes::kRowsOfLane) sums[warp][Lanes::row_of(i)] = dot.sums[0][0][i];
  }
  __syncthreads();
  if (warp) return;

  float sum = 0.f;
#pragma unroll 4
  for (int part = 0; part < warps; ++part) sum += sums[part][row];
  sum = scaled(sum, decode(c.weights, weight, 1.f), decode(p.w_scale, w_scale, 1.f), decode(p.bias, bias, 0.f));
  const float up = warp::from_lane(sum, row + 8);
  const float value = p.gated ? activate(p.activation, p.clamp, sum, up) : activate(p.activation, p.clamp, sum);
  if (threadIdx.x < (p.gated ? 8 : kRows) && col < p.n) store(p.out, position(p.out, 0, blockIdx.x, col), value);
}

// Block (token, i) computes 16 outputs of one token. Its warps share out the slots and their K, and are summed in
// order.
template <class C>
GS_DEVICE void down(const DecodeParams& p) {
  using Lanes = typename direct::Dot<C>::Lanes;
  __shared__ float sums[kMaxWarps][kRows];
  const Choices& c = p.choices;
  const int token = blockIdx.x, warp = threadIdx.x / kWarp, warps = blockDim.x / kWarp;
  const bool valid = token < read_count(c.valid, 0, c.tokens);
  // All tokens of the instruction are the same, so neighbouring lanes hold the same rows' sums, and each takes one.
  constexpr int kOwn = Lanes::kRowsOfLane;
  const int row = Lanes::row_of(warp::lane() % kOwn * (4 / kOwn)), col = lesser<int>(blockIdx.y * kRows + row, p.n - 1);

  float total = 0.f;
#pragma unroll 1
  for (int job = warp; job < c.top_k * p.parts; job += warps) {
    const int slot = job / p.parts, part = job % p.parts, expert = expert_of(c, token, slot);
    if (!valid || expert < 0) continue;
    direct::Dot<C> dot;
#pragma unroll
    for (int i = 0; i < dot.kRows; ++i)
      dot.w[i] =
          p.w.data + expert * p.w.group_bytes + lesser<int>(blockIdx.y * kRows + dot.row(i), p.n - 1) * p.w.row_bytes;
    dot.x[0] = p.x.data + (int64_t(token) * c.top_k + slot) * p.x.row_bytes;
    // Of two lanes with the same row, one adds the scaled sums and one the biases, which saves registers.
    const Vector& vector = warp::lane() % (2 * kOwn) < kOwn ? p.w_scale : p.bias;
    const uint32_t weight = load_bits(c.weights, position(c.weights, token, slot));
    const uint32_t factor = load_bits(vector, position(vector, expert, col));
    dot.run(
        p.k, part, p.parts, [] { wait_for_previous_kernel(); },
        [&](uint32_t k, int w_row, int) {
          return w_scale_at<C::w_type>(p.blocks, k, expert, blockIdx.y * kRows + (C::blockwise ? 0 : w_row), p.n);
        });
    float sum = dot.sums[0][0][0];
#pragma unroll
    for (int i = 1; i < kOwn; ++i) sum = warp::lane() % kOwn < i ? sum : dot.sums[0][0][i * 4 / kOwn];
    const bool is_scale = warp::lane() % (2 * kOwn) < kOwn;
    total += decode(c.weights, weight, 1.f) * (is_scale ? sum : part == 0) * decode(vector, factor, is_scale);
  }
  wait_for_previous_kernel();
  total += warp::from_lane(total, warp::lane() ^ kOwn);
  if (warp::lane() % (2 * kOwn) < kOwn) sums[warp][row] = total;
  __syncthreads();

  const int out_col = blockIdx.y * kRows + threadIdx.x;
  if (threadIdx.x >= kRows || out_col >= p.n || !(valid || p.out.zero_rest)) return;
  float sum = 0.f;
#pragma unroll 4
  for (int part = 0; part < warps; ++part) sum += sums[part][threadIdx.x];
  store(p.out, position(p.out, 0, token, out_col), sum);
}

}  // namespace gemmsmith::experts
