// The multiplier of tiled/: 16 rows of x by 16 rows of w by 32 bytes of K, with ldmatrix and mma.sync.
#pragma once

#include "common/warp.cuh"
#include "instructions.cuh"
#include "tiled/walk.cuh"
#include "widen.cuh"

namespace gemmsmith::tiled {

template <class C>
struct Atom {
  static constexpr bool kWidens = kBytes<C::x_type> == 1 && !C::fast;
  static constexpr int kStepBytes = 32;
  static constexpr int kParts = kWidens ? 2 : 1;  // of a step, each with instructions of its own
  static constexpr int kPadding = 8;              // of a row of saved sums, against bank conflicts
  using Sums = float[2][4];
  using Wide = Widening<C::x_type, C::w_type>;

  // The true value of a finished sum.
  GS_DEVICE static float restore(float sum) { return kWidens ? Wide::restore(sum) : sum; }

  // Rows [row, row + 16) of an operand's part of a stage. The order of the matrices is the one that `mma` takes.
  template <class Side>
  GS_DEVICE static uint4 read(const uint8_t* stage, int row, int step) {
    const uint32_t lane = warp::lane(), odd = lane / 8 % 2, late = lane / 16;
    const uint32_t row_half = Side::is_x ? odd : late, k_half = Side::is_x ? late : odd;
    if constexpr (Side::k_major) {
      return load_matrices<false>(stage + row * Side::line_bytes +
                                  swizzled<Side::line_bytes>(8 * row_half + lane % 8, 2 * step + k_half));
    } else {
      return load_matrices<true>(stage + 16 * step * Side::line_bytes +
                                 swizzled<Side::line_bytes>(8 * k_half + lane % 8, row / 8 + row_half));
    }
  }

  // Keeps the compiler from moving the reads before it past the multiplications after it, which ptxas never does.
  GS_DEVICE static void keep_order() {}

  GS_DEVICE static void multiply(Sums& sums, uint4 x, uint4 w, int part) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint2 columns = half ? uint2{w.z, w.w} : uint2{w.x, w.y};
      if constexpr (!kWidens) {
        mma<C::x_type>(sums[half], x, columns);
      } else {
        const uint2 upper = Wide::template widen<C::x_type>(part ? x.z : x.x);
        const uint2 lower = Wide::template widen<C::x_type>(part ? x.w : x.y);
        mma<Type::F16>(sums[half], {upper.x, lower.x, upper.y, lower.y},
                       Wide::template widen<C::w_type>(part ? columns.y : columns.x));
      }
    }
  }

  // Writes the sums as [row of x][row of w].
  GS_DEVICE static void save(const Sums& sums, float* to, int pitch) {
    to += warp::lane() / 4 * pitch + warp::lane() % 4 * 2;
#pragma unroll
    for (int i = 0; i < 4; ++i)
      *reinterpret_cast<float2*>(to + i % 2 * 8 * pitch + i / 2 * 8) = {sums[i / 2][i % 2 * 2],
                                                                        sums[i / 2][i % 2 * 2 + 1]};
  }
};

}  // namespace gemmsmith::tiled
