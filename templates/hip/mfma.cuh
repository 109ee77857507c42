// AMD's matrix instruction: 16 rows of w by 16 rows of x, over 64 bytes of w's K.
//
// Lane i gives piece i / 16 of row i % 16 of both operands. It gets the accumulators of x's row i % 16 with four rows
// of w, from 4 * (i / 16). The instructions see K in another order than memory has it, but the same in both operands.
#pragma once

#include "common/warp.cuh"
#include "convert.cuh"

namespace gemmsmith {

#ifdef __gfx950__
constexpr bool kHasLongMfma = true;  // which takes a whole piece of 16-bit or int8 operands
#else
constexpr bool kHasLongMfma = false;
#endif

template <Type x_type, Type w_type>
struct Mfma {
  static_assert(x_type == w_type || w_type == Type::E4M3 || (kIsHalf<x_type> && w_type == Type::I8));
  using Accumulators = VectorOf<AccumulatorOf<x_type>, 4>;
  // An MI200 has no FP8 instruction, and its int8 one takes no more elements than a 16-bit one.
  static constexpr bool kByQuads = kBytes<w_type> == 1 && (kBytes<x_type> == 2 || !kHasFp8);
  static constexpr int kParts = kByQuads ? 4 : !kIsFp8<w_type> && kHasLongMfma ? 1 : 2;  // instructions

  GS_DEVICE static int row() { return warp::lane() % 16; }
  GS_DEVICE static int piece() { return warp::lane() / 16; }
  GS_DEVICE static int w_row_of(int i) { return 4 * piece() + i; }

  // The true value of an accumulator.
  GS_DEVICE static float restore(float acc) { return acc; }

  // `x` points to two pieces if its type is wider than w's.
  GS_DEVICE static Accumulators multiply(Accumulators acc, const uint4* w, const uint4* x, int part) {
    if constexpr (x_type == Type::I8) {
#if defined(__gfx950__)
      return __builtin_amdgcn_mfma_i32_16x16x64_i8(as<Accumulators>(*w), as<Accumulators>(*x), acc, 0, 0, 0);
#elif defined(__gfx942__)
      const int64_t a = as<int64_t>(half_of(w, part)), b = as<int64_t>(half_of(x, part));
      return __builtin_amdgcn_mfma_i32_16x16x32_i8(a, b, acc, 0, 0, 0);
#else
      return __builtin_amdgcn_mfma_i32_16x16x16i8((*w)[part], (*x)[part], acc, 0, 0, 0);
#endif
    } else if constexpr (kIsFp8<w_type> && !kByQuads) {
      static_assert(x_type == Type::E4M3 || x_type == Type::E5M2);
      const int64_t a = as<int64_t>(half_of(w, part)), b = as<int64_t>(half_of(x, part));
      if constexpr (x_type == Type::E4M3) return __builtin_amdgcn_mfma_f32_16x16x32_fp8_fp8(a, b, acc, 0, 0, 0);
      if constexpr (x_type == Type::E5M2) return __builtin_amdgcn_mfma_f32_16x16x32_fp8_bf8(a, b, acc, 0, 0, 0);
    } else if constexpr (kParts == 1) {
#ifdef __gfx950__  // older compilers do not know these names
      if constexpr (x_type == Type::F16) {
        using Eight = VectorOf<_Float16, 8>;
        return __builtin_amdgcn_mfma_f32_16x16x32_f16(as<Eight>(*w), as<Eight>(*x), acc, 0, 0, 0);
      } else {
        using Eight = VectorOf<__bf16, 8>;
        return __builtin_amdgcn_mfma_f32_16x16x32_bf16(as<Eight>(*w), as<Eight>(*x), acc, 0, 0, 0);
      }
#endif
    } else if constexpr (kType == Type::F16) {
      using Four = VectorOf<_Float16, 4>;
      const Four a = as<Four>(quad<w_type>(w, part)), b = as<Four>(quad<x_type>(x, part));
      return __builtin_amdgcn_mfma_f32_16x16x16f16(a, b, acc, 0, 0, 0);
    } else {
      using Four = VectorOf<int16_t, 4>;
      const Four a = as<Four>(quad<w_type>(w, part)), b = as<Four>(quad<x_type>(x, part));
      return __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(a, b, acc, 0, 0, 0);
    }
  }

 private:
  // The least e5m2 values would be subnormal in float16.
  static constexpr Type kType = x_type == Type::F16 || x_type == Type::E4M3 ? Type::F16 : Type::BF16;

  template <class To, class From>
  GS_DEVICE static To as(From from) {
    return __builtin_bit_cast(To, from);
  }

  GS_DEVICE static uint2 half_of(const uint4* pieces, int index) {
    const uint4 piece = pieces[index / 2];
    return index % 2 ? uint2{piece.z, piece.w} : uint2{piece.x, piece.y};
  }

  // Elements 4 * index to 4 * index + 3 of a lane's pieces, in the instruction's type.
  template <Type from>
  GS_DEVICE static uint2 quad(const uint4* pieces, int index) {
    if constexpr (kBytes<from> == 2) {
      return half_of(pieces, index);
    } else {
      const uint2 words = half_of(pieces, index / 2);
      return widen<from, kType>(index % 2 ? words.y : words.x);
    }
  }
};

}  // namespace gemmsmith
