// The accumulators pass through the stages' memory, 16 rows of each warp in a round. Threads then add up the warps
// along K, apply scales, bias and the epilogue op, and store whole rows of the result.
#pragma once

#include "common/output.cuh"
#include "tiled/config.h"
#include "tiled/mainloop.cuh"

namespace gemmsmith::tiled {

template <class C>
class Epilogue {
  using Accumulator = AccumulatorOf<C::x_type>;
  static constexpr int kPitch = C::tile_n + Atom<C>::kPadding, kRounds = MainLoop<C>::kRows;
  static constexpr int kRowsOfThread = ceil_div(C::tile_m, C::threads), kColsOfThread = ceil_div(C::tile_n, C::threads);

 public:
  struct alignas(16) SharedStorage {
    Accumulator partials[C::warps_k][C::warps_m * 16][kPitch];
    float x_scale[C::tile_m], w_scale[C::tile_n], bias[C::tile_n];
  };

  // Scales and bias wait in registers during the main loop, which leaves all shared memory to the stages.
  GS_DEVICE void load_scales_and_bias(const TiledParams& params, const Tile& tile) {
    const Problem& p = params.problem;
#pragma unroll
    for (int i = 0; i < kColsOfThread; ++i) {
      const uint32_t place = i * C::threads + threadIdx.x;
      const int col = lesser<int>(tile.col + place % C::tile_cols, p.n - 1);
      const bool up = C::gated && place >= C::tile_cols;
      w_scale_[i] =
          load_bits(p.w_scale, offset_of(p.w_scale, tile.group, col) + (up ? params.gating.w_scale_offset : 0));
      bias_[i] = load_bits(p.bias, offset_of(p.bias, tile.group, col) + (up ? params.gating.bias_offset : 0));
    }
#pragma unroll
    for (int i = 0; i < kRowsOfThread; ++i) {
      const int row = tile.row + lesser<int>(i * C::threads + threadIdx.x, tile.rows - 1);
      x_scale_[i] = load_value(p.x_scale, offset_of(p.x_scale, tile.group, C::gather ? params.tokens[row] : row), 1.f);
      if (C::gather && params.weights) x_scale_[i] *= params.weights[row];
    }
  }

  GS_DEVICE void run(const TiledParams& params, const Tile& tile, const MainLoop<C>& loop,
                     SharedStorage& shared) const {
    share_scales_and_bias(params.problem, shared);
    Accumulator* own = &shared.partials[loop.warp_k][16 * loop.warp_m][16 * loop.kCols * loop.warp_n];
#pragma unroll 1
    for (int round = 0; round < kRounds && 16 * round < tile.rows; ++round) {
#pragma unroll
      for (int i = 0; i < kRounds; ++i) {
        if (i != round) continue;
#pragma unroll
        for (int j = 0; j < loop.kCols; ++j) Atom<C>::save(loop.acc[i][j], own + 16 * j, kPitch);
      }
      __syncthreads();
      store_rows(params, tile, shared, round);
      __syncthreads();
    }
  }

 private:
  GS_DEVICE void share_scales_and_bias(const Problem& p, SharedStorage& shared) const {
#pragma unroll
    for (int i = 0; i < kRowsOfThread; ++i)
      if (const int row = i * C::threads + threadIdx.x; row < C::tile_m) shared.x_scale[row] = x_scale_[i];
#pragma unroll
    for (int i = 0; i < kColsOfThread; ++i)
      if (const int col = i * C::threads + threadIdx.x; col < C::tile_n) {
        shared.w_scale[col] = to_float(p.w_scale, w_scale_[i], 1.f);
        shared.bias[col] = to_float(p.bias, bias_[i], 0.f);
      }
  }

  template <class T>
  struct alignas(16) Quad {
    T x, y, z, w;
  };

  template <class T>
  GS_DEVICE static Quad<T> quad(const T* values, int col) {
    return *reinterpret_cast<const Quad<T>*>(values + col);
  }

  // Four columns of the tile's row `row`, which lies in row `staged` of the partial sums.
  GS_DEVICE static float4 scaled_product(const Output& out, const SharedStorage& shared, int staged, int row, int col) {
    Quad<Accumulator> s = quad(shared.partials[0][staged], col);
#pragma unroll
    for (int part = 1; part < C::warps_k; ++part) {
      const Quad<Accumulator> more = quad(shared.partials[part][staged], col);
      s = {s.x + more.x, s.y + more.y, s.z + more.z, s.w + more.w};
    }
    const float x = shared.x_scale[row];
    const Quad<float> w = quad(shared.w_scale, col), b = quad(shared.bias, col);
    const auto scale = [&](Accumulator sum, float w_scale, float bias) {
      return scaled<C>(out, MainLoop<C>::restore(sum), x, w_scale, bias);
    };
    return {scale(s.x, w.x, b.x), scale(s.y, w.y, b.y), scale(s.z, w.z, b.z), scale(s.w, w.w, b.w)};
  }

  // A thread keeps to four columns.
  GS_DEVICE static void store_rows(const TiledParams& params, const Tile& tile, const SharedStorage& shared,
                                   int round) {
    constexpr int kQuads = C::tile_cols / 4, kRowsAtOnce = C::threads / kQuads;
    const Problem& p = params.problem;
    const int col = threadIdx.x % kQuads * 4, valid = p.n - tile.col - col;
    if (valid <= 0 || threadIdx.x >= kRowsAtOnce * kQuads) return;
    const int64_t first = offset_of(p.out, tile.group, tile.row, tile.col + col);
#pragma unroll 1
    for (uint32_t staged = threadIdx.x / kQuads; staged < C::warps_m * 16; staged += kRowsAtOnce) {
      const int row = (staged / 16 * kRounds + round) * 16 + staged % 16;
      if (row >= tile.rows) break;
      float4 result = scaled_product(p.out, shared, staged, row, col);
      const auto keep = [&](const float4& input, int64_t offset) {
        if (kKeepsInputs<C> && params.kept.data)
          store(params.kept, offset_of(params.kept, 0, tile.row + row, tile.col + col) + offset, input, valid);
      };
      keep(result, 0);
      if constexpr (C::gated) {
        const float4 up = scaled_product(p.out, shared, staged, row, col + C::tile_cols);
        keep(up, params.kept_up);
        result = C::EpilogueOp::apply(params, result, up);
      } else {
        result = C::EpilogueOp::apply(params, result);
      }
      store(p.out, first + row * p.out.row_stride, result, valid);
    }
  }

  float x_scale_[kRowsOfThread];
  uint32_t w_scale_[kColsOfThread], bias_[kColsOfThread];
};

}  // namespace gemmsmith::tiled
