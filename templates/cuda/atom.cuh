// The MMA atom of tiled/: 16 rows of x by 16 rows of w by one step, 32 bytes of x's K, with ldmatrix and mma.sync.
#pragma once

#include "common/warp.cuh"
#include "formats/dequantizer.cuh"
#include "instructions.cuh"
#include "tiled/stage.cuh"
#include "widen.cuh"

namespace gemmsmith::tiled {

// For sm_100, ptxas turns the FP8 instruction into conversions, with more registers than ours take.
constexpr bool kMultipliesFp8 = __CUDA_ARCH__ == 890 || __CUDA_ARCH__ >= 1200;

template <class C>
struct Atom {
  // With block scales the FP8 instruction's product moves to float32 after every block, which makes it accurate enough.
  static constexpr bool kWidens = kIsFp8<C::x_type> && !C::fast && !(C::blockwise && kMultipliesFp8);
  static constexpr int kStepBytes = 32;
  static constexpr int kParts = kWidens ? 2 : 1;  // of a step, each with instructions of its own
  static constexpr int kPadding = 8;              // of a row of saved accumulators, against bank conflicts
  static constexpr int kRowsOfLane = 2;           // of x, that a lane has accumulators of
  using Accumulator = AccumulatorOf<C::x_type>;
  using Accumulators = Accumulator[2][4];
  using Wide = Widening<C::x_type, C::w_type>;

  GS_DEVICE static int x_row_of(int i) { return 8 * i + warp::lane() / 4; }

  // The true value of an accumulator.
  GS_DEVICE static float restore(Accumulator acc) {
    if constexpr (kWidens) return Wide::restore(acc);
    return acc;
  }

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

  // The same of packed weights: the codes of a lane's two rows, with this step's as the first two pairs, and then their
  // scales and offsets. Microscaled ones come widened. The stage begins at element `k`.
  GS_DEVICE static uint4 read_packed(const uint8_t* stage, int row, uint32_t step, int group_shift, uint32_t k) {
    constexpr int kSteps = 8 / kBits<C::w_type>;  // in a piece
    const uint2 codes = load_two_matrices(stage + W<C>::offset + row * W<C>::line_bytes +
                                          swizzled<W<C>::line_bytes>(warp::lane() % 16, step / kSteps));
    const uint32_t slot = step / 2 * kMinGroupSize >> group_shift, used = step % kSteps * 8;
    const uint2 scales = *reinterpret_cast<const uint2*>(stage + scale_place<C>(slot, row + warp::lane() / 4 * 2));
    if constexpr (kIsMicroscaled<C::w_type>) {
      const Dequantizer<C::x_type, C::w_type> first(scales.x, k + step / 2 * 32), second(scales.y, k + step / 2 * 32);
      const int j = step % 2 * 2;
      return {first.pair(codes.x, j), first.pair(codes.x, j + 1), second.pair(codes.y, j), second.pair(codes.y, j + 1)};
    }
    return {codes.x >> used, codes.y >> used, scales.x, scales.y};
  }

  // Keeps the compiler from moving the reads before it past the multiplications after it, which ptxas never does.
  GS_DEVICE static void schedule_barrier() {}

  GS_DEVICE static void multiply(Accumulators& acc, uint4 x, uint4 w, int part) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint2 columns = half ? uint2{w.z, w.w} : uint2{w.x, w.y};
      if constexpr (kIsPacked<C::w_type> && !kIsMicroscaled<C::w_type>) {
        const Dequantizer<C::x_type, C::w_type> group(half ? w.w : w.z);
        const uint32_t codes = half ? w.y : w.x;
        mma<C::x_type>(acc[half], x, {group.pair(codes, 0), group.pair(codes, 1)});
      } else if constexpr (!kWidens) {
        mma<C::x_type>(acc[half], x, columns);
      } else {
        const uint2 upper = Wide::template widen<C::x_type>(part ? x.z : x.x);
        const uint2 lower = Wide::template widen<C::x_type>(part ? x.w : x.y);
        mma<Type::F16>(acc[half], {upper.x, lower.x, upper.y, lower.y},
                       Wide::template widen<C::w_type>(part ? columns.y : columns.x));
      }
    }
  }

  // acc += products * scales, where `scales[i]` is for row x_row_of(i).
  GS_DEVICE static void add_scaled(Accumulators& acc, const Accumulators& products, const float* scales) {
#pragma unroll
    for (int i = 0; i < 8; ++i)
      acc[i / 4][i % 4] = fmaf(restore(products[i / 4][i % 4]), scales[i / 2 % 2], acc[i / 4][i % 4]);
  }

  // Writes the accumulators as [row of x][row of w].
  GS_DEVICE static void save(const Accumulators& acc, Accumulator* to, int pitch) {
    struct alignas(8) Pair {
      Accumulator first, second;
    };
    to += warp::lane() / 4 * pitch + warp::lane() % 4 * 2;
#pragma unroll
    for (int i = 0; i < 4; ++i)
      *reinterpret_cast<Pair*>(to + i % 2 * 8 * pitch + i / 2 * 8) = {acc[i / 2][i % 2 * 2], acc[i / 2][i % 2 * 2 + 1]};
  }
};

}  // namespace gemmsmith::tiled
