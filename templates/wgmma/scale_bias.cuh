// kScaleBiasWarp brings each tile's scales and bias to shared memory as float32, while the tile is being multiplied.
#pragma once

#include "common/numeric.cuh"
#include "wgmma/float_epilogue.cuh"

namespace gemmsmith::wgmma {

// to[i] = vector[where(i)]; `where` must stay in bounds for every i.
template <int Count, class Where>
GS_DEVICE void load_vector(float (&to)[Count], const Vector& vector, float absent, Where where) {
  if (vector.data && vector.type == Type::F32) {
#pragma unroll 1
    for (int i = warp::lane(); i < Count; i += kWarp)
      copy_word(to + i, static_cast<const float*>(vector.data) + where(i));
    return;
  }
  constexpr int kPasses = (Count + kWarp - 1) / kWarp;
  uint32_t bits[kPasses] = {};
  if (vector.data)
#pragma unroll
    for (int i = 0; i < kPasses; ++i)
      bits[i] = static_cast<const uint16_t*>(vector.data)[where(i * kWarp + warp::lane())];
#pragma unroll
  for (int i = 0; i < kPasses; ++i)
    if (i * kWarp + warp::lane() < Count) to[i * kWarp + warp::lane()] = to_float(vector, bits[i], absent);
}

// The scale of a gathered row is its token's, times the row's routing weight if the input takes it.
template <class C>
GS_DEVICE void load_gathered_scales(float (&to)[C::tile_m], const WgmmaParams& p, const Tile& tile) {
#pragma unroll 2
  for (int i = warp::lane(); i < tile.rows; i += kWarp) {
    const float weight = p.gather.weights ? p.gather.weights[tile.row + i] : 1.f;
    const auto* scales = static_cast<const float*>(p.problem.x_scale.data);
    to[i] = scales ? weight * scales[p.gather.tokens[tile.row + i] * p.problem.x_scale.stride] : weight;
  }
}

// Brings the scales of a tile's first two stages to L1, as both consumers wait for them before they can start.
template <class C>
GS_DEVICE void warm_block_scales(const WgmmaParams& p, SharedStorage<C>& shared, const Tile& tile) {
  // Shorter tiles are limited by their stores, which take up to an eighth longer without that wait.
  if (tile.k_size <= 4 * kScaleBlock) return;
  const ScalesAlongK& b = p.blocks;
  const auto touch = [&](const float* scales, int64_t step) {
    scales += tile.k_begin / kScaleBlock * step;
    copy_word(shared.sink(), scales), copy_word(shared.sink(), scales + step);
  };
#pragma unroll 1
  for (int row = warp::lane(); row < C::tile_m; row += kWarp)
    touch(x_scales(b, tile.group, lesser(tile.row + row, p.problem.m - 1)), b.x.block_stride);
  touch(w_scales(b, tile.group, tile.col + warp::lane() * C::tile_n / kWarp, p.problem.n), b.w.block_stride);
}

template <class C>
GS_DEVICE void load_scales_and_bias(const WgmmaParams& p, SharedStorage<C>& shared) {
  const Problem& problem = p.problem;
  PipelineState<kTileStages> tile_state;
  PipelineState<C::scale_bias_stages> state;
  for (Tile tile; (tile = shared.next_tile(tile_state)).rows >= 0; state.advance()) {
    const auto of_weights = [&](const Vector& vector, int64_t up_offset) {
      return [&, up_offset](int i) {
        const int col = tile.col + (C::gated ? i / (2 * C::w_box) * C::w_box + i % C::w_box : i);
        return offset_of(vector, tile.group, lesser(col, problem.n - 1)) +
               (C::gated && i / C::w_box % 2 ? up_offset : 0);
      };
    };
    if constexpr (Traits<C>::loads_scales) warm_block_scales(p, shared, tile);
    ScaleBias<C>& scale_bias = shared.scale_bias[state.index];
    shared.scale_bias_pipeline.wait_empty(state);
    // Any sooner, and the results of short tiles would have left L2 again when their turn came.
    if (accumulates_in_pieces<C>(problem)) prefetch_result<C>(problem, tile);
    load_vector(scale_bias.w_scale, problem.w_scale, 1.f, of_weights(problem.w_scale, p.gating.w_scale_offset));
    if constexpr (Traits<C>::gathers_rows) {
      load_gathered_scales<C>(scale_bias.x_scale, p, tile);
    } else {
      load_vector(scale_bias.x_scale, problem.x_scale, 1.f,
                  [&](int i) { return offset_of(problem.x_scale, tile.group, lesser(tile.row + i, problem.m - 1)); });
    }
    load_vector(scale_bias.bias, problem.bias, 0.f, of_weights(problem.bias, p.gating.bias_offset));
    shared.scale_bias_pipeline.full[state.index].arrive_after_copies();
    shared.scale_bias_pipeline.full[state.index].arrive();
  }
  wait_for_all_copies();
}

}  // namespace gemmsmith::wgmma
