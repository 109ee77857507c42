// The sums pass through the stages' memory, 16 rows of each warp at a time, and leave as whole rows of the result.
#pragma once

#include "common/epilogue_op.cuh"
#include "common/output.cuh"
#include "common/scheduler.h"
#include "tiled/mainloop.cuh"
#include "tiled/params.h"

namespace gemmsmith::tiled {

template <class C>
class Epilogue {
  using Sum = SumOf<C::x_type>;
  static constexpr int kPitch = C::tile_n + Atom<C>::kPadding, kTurns = Mainloop<C>::kRows;
  static constexpr int kRowFactors = ceil_div(C::tile_m, C::threads), kColFactors = ceil_div(C::tile_n, C::threads);

 public:
  struct alignas(16) Shared {
    Sum sums[C::warps_k][C::warps_m * 16][kPitch];
    float x_scale[C::tile_m], w_scale[C::tile_n], bias[C::tile_n];
  };

  // The factors wait in registers during the main loop, which leaves all shared memory to the stages.
  GS_DEVICE void load_factors(const TiledParams& params, const Tile& tile) {
    const Problem& p = params.problem;
#pragma unroll
    for (int i = 0; i < kColFactors; ++i) {
      const uint32_t place = i * C::threads + threadIdx.x;
      const int col = lesser<int>(tile.col + place % C::tile_cols, p.n - 1);
      const bool up = C::gated && place >= C::tile_cols;
      w_scale_[i] =
          load_bits(p.w_scale, position(p.w_scale, tile.group, col) + (up ? params.gating.w_scale_offset : 0));
      bias_[i] = load_bits(p.bias, position(p.bias, tile.group, col) + (up ? params.gating.bias_offset : 0));
    }
#pragma unroll
    for (int i = 0; i < kRowFactors; ++i) {
      const int row = tile.row + lesser<int>(i * C::threads + threadIdx.x, tile.rows - 1);
      x_scale_[i] = load_value(p.x_scale, position(p.x_scale, tile.group, C::gather ? params.tokens[row] : row), 1.f);
      if (C::gather && params.weights) x_scale_[i] *= params.weights[row];
    }
  }

  GS_DEVICE void run(const TiledParams& params, const Tile& tile, const Mainloop<C>& loop, Shared& shared) const {
    share_factors(params.problem, shared);
    Sum* own = &shared.sums[loop.warp_k][16 * loop.warp_m][16 * loop.kCols * loop.warp_n];
#pragma unroll 1
    for (int turn = 0; turn < kTurns && 16 * turn < tile.rows; ++turn) {
#pragma unroll
      for (int i = 0; i < kTurns; ++i) {
        if (i != turn) continue;
#pragma unroll
        for (int j = 0; j < loop.kCols; ++j) Atom<C>::save(loop.sums[i][j], own + 16 * j, kPitch);
      }
      __syncthreads();
      finish(params, tile, shared, turn);
      __syncthreads();
    }
  }

 private:
  GS_DEVICE void share_factors(const Problem& p, Shared& shared) const {
#pragma unroll
    for (int i = 0; i < kRowFactors; ++i)
      if (const int row = i * C::threads + threadIdx.x; row < C::tile_m) shared.x_scale[row] = x_scale_[i];
#pragma unroll
    for (int i = 0; i < kColFactors; ++i)
      if (const int col = i * C::threads + threadIdx.x; col < C::tile_n) {
        shared.w_scale[col] = decode(p.w_scale, w_scale_[i], 1.f);
        shared.bias[col] = decode(p.bias, bias_[i], 0.f);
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

  GS_DEVICE static float4 value(const Shared& shared, int slot, int row, int col) {
    Quad<Sum> s = quad(shared.sums[0][slot], col);
#pragma unroll
    for (int part = 1; part < C::warps_k; ++part) {
      const Quad<Sum> more = quad(shared.sums[part][slot], col);
      s = {s.x + more.x, s.y + more.y, s.z + more.z, s.w + more.w};
    }
    const float x = shared.x_scale[row];
    const Quad<float> w = quad(shared.w_scale, col), b = quad(shared.bias, col);
    const auto one = [&](Sum sum, float w_scale, float bias) {
      return scaled(Mainloop<C>::restore(sum), x, w_scale, bias);
    };
    return {one(s.x, w.x, b.x), one(s.y, w.y, b.y), one(s.z, w.z, b.z), one(s.w, w.w, b.w)};
  }

  // A thread keeps to four columns.
  GS_DEVICE static void finish(const TiledParams& params, const Tile& tile, const Shared& shared, int turn) {
    constexpr int kQuads = C::tile_cols / 4, kRowsAtOnce = C::threads / kQuads;
    const Problem& p = params.problem;
    const int col = threadIdx.x % kQuads * 4, valid = p.n - tile.col - col;
    if (valid <= 0 || threadIdx.x >= kRowsAtOnce * kQuads) return;
    const int64_t first = position(p.out, tile.group, tile.row, tile.col + col);
#pragma unroll 1
    for (uint32_t slot = threadIdx.x / kQuads; slot < C::warps_m * 16; slot += kRowsAtOnce) {
      const int row = (slot / 16 * kTurns + turn) * 16 + slot % 16;
      if (row >= tile.rows) break;
      float4 result = value(shared, slot, row, col);
      if constexpr (C::gated) {
        result = C::EpilogueOp::apply(params, result, value(shared, slot, row, col + C::tile_cols));
      } else {
        result = C::EpilogueOp::apply(params, result);
      }
      store(p.out, first + row * p.out.row_stride, result, valid);
    }
  }

  float x_scale_[kRowFactors];
  uint32_t w_scale_[kColFactors], bias_[kColFactors];
};

}  // namespace gemmsmith::tiled
