// A whole expert layer for a few tokens in two launches, with no sorting and no quantizing.
//
// Each token-expert pair reads its weights straight from memory. Pairs that share an expert run side by side, so the
// second finds the weights in L2.
#pragma once

#include "activation_dispatch.cuh"
#include "common/index.cuh"
#include "common/launch.cuh"
#include "common/output.cuh"
#include "decode/config.h"
#include "decode/params.h"
#include "direct/dot.cuh"

namespace gemmsmith::decode {

constexpr int kMaxWarps = 16;

// A slot is one of a token's top_k choices. Gives its local expert, or -1 if it adds nothing.
GS_DEVICE int expert_of(const Choices& c, int token, int slot) {
  uint64_t id = to_index(c.ids, load_index(c.ids, offset_of(c.ids, token, slot)));
  if (c.expert_map.data) {
    id = id < c.map_size ? to_index(c.expert_map, load_index(c.expert_map, id * c.expert_map.stride)) : -1;
  } else {
    id -= c.first_expert;
  }
  return id < c.experts ? int(id) : -1;
}

// Block (pair, i) computes 16 activations of one pair, or 8 from 8 gate and 8 up rows. Its warps share out K.
template <IsConfig C>
GS_DEVICE void up(const DecodeParams& p) {
  using Mma = typename direct::Dot<C>::Mma;
  __shared__ float partials[kMaxWarps][kRows];
  wait_for_previous_kernel();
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
  const auto load_scales_and_bias = [&] {
    if (warp || col >= p.n) return;
    weight = load_bits(c.weights, offset_of(c.weights, token, slot));
    w_scale = load_bits(p.w_scale, offset_of(p.w_scale, expert, col) + row / 8 * p.gating.w_scale_offset);
    bias = load_bits(p.bias, offset_of(p.bias, expert, col) + row / 8 * p.gating.bias_offset);
  };
  dot.run(p.k, warp, warps, load_scales_and_bias, [&](uint32_t k, int w_row, int) {
    return w_scale_at<C::w_type>(p.blocks, k, expert, col_of(w_row), p.n, p.gated && w_row >= 8);
  });
  if (threadIdx.x == 0) prefetch_share(p.prefetch, expert, gridDim.y - 1 - blockIdx.y);  // the last blocks ask
  if (Mma::token_of(0) == 0) {
#pragma unroll
    for (int i = 0; i < 4; i += 4 / Mma::kRowsOfLane) partials[warp][Mma::row_of(i)] = dot.acc[0][0][i];
  }
  __syncthreads();
  if (warp) return;

  float sum = 0.f;
#pragma unroll 4
  for (int part = 0; part < warps; ++part) sum += partials[part][row];
  sum = scaled(sum, to_float(c.weights, weight, 1.f), to_float(p.w_scale, w_scale, 1.f), to_float(p.bias, bias, 0.f));
  const float up = warp::shuffle(sum, row + 8);
  const float value = p.gated ? activate(p.activation, p.clamp, sum, up) : activate(p.activation, p.clamp, sum);
  if (threadIdx.x < (p.gated ? 8 : kRows) && col < p.n) store(p.out, offset_of(p.out, 0, blockIdx.x, col), value);
}

// Block (token, i) computes 16 outputs of one token. Its warps share out the slots and their K, and are summed in
// order.
template <IsConfig C>
GS_DEVICE void down(const DecodeParams& p) {
  using Mma = typename direct::Dot<C>::Mma;
  __shared__ float partials[kMaxWarps][kRows];
  const Choices& c = p.choices;
  const int token = blockIdx.x, warp = threadIdx.x / kWarp, warps = blockDim.x / kWarp;
  const bool valid = token < read_count(c.valid, 0, c.tokens);
  // All tokens of the instruction are the same, so neighbouring lanes hold the same rows, and each takes one.
  constexpr int kOwn = Mma::kRowsOfLane;
  const int row = Mma::row_of(warp::lane() % kOwn * (4 / kOwn)), col = lesser<int>(blockIdx.y * kRows + row, p.n - 1);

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
    // Of two lanes with the same row, one adds the scaled products and one the biases, which saves registers.
    const Vector& vector = warp::lane() % (2 * kOwn) < kOwn ? p.w_scale : p.bias;
    const uint32_t weight = load_bits(c.weights, offset_of(c.weights, token, slot));
    const uint32_t scale_or_bias = load_bits(vector, offset_of(vector, expert, col));
    dot.run(
        p.k, part, p.parts, [] { wait_for_previous_kernel(); },
        [&](uint32_t k, int w_row, int) {
          return w_scale_at<C::w_type>(p.blocks, k, expert, blockIdx.y * kRows + (C::blockwise ? 0 : w_row), p.n);
        });
    float sum = dot.acc[0][0][0];
#pragma unroll
    for (int i = 1; i < kOwn; ++i) sum = warp::lane() % kOwn < i ? sum : dot.acc[0][0][i * 4 / kOwn];
    const bool is_scale = warp::lane() % (2 * kOwn) < kOwn;
    total +=
        to_float(c.weights, weight, 1.f) * (is_scale ? sum : part == 0) * to_float(vector, scale_or_bias, is_scale);
  }
  wait_for_previous_kernel();
  total += warp::shuffle(total, warp::lane() ^ kOwn);
  if (warp::lane() % (2 * kOwn) < kOwn) partials[warp][row] = total;
  __syncthreads();

  const int out_col = blockIdx.y * kRows + threadIdx.x;
  if (threadIdx.x >= kRows || out_col >= p.n || !(valid || p.out.zero_rest)) return;
  float sum = 0.f;
#pragma unroll 4
  for (int part = 0; part < warps; ++part) sum += partials[part][threadIdx.x];
  store(p.out, offset_of(p.out, 0, token, out_col), sum);
}

}  // namespace gemmsmith::decode
