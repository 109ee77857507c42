// Dot products of a few weight rows with a few tokens, straight from memory into mma.sync.
//
// Weights take the instruction's 16-row side. A dot product allows any order of K, so each lane feeds the instruction
// from its own 16 consecutive bytes and nothing is staged. FP8 is widened exactly and summed in float32.
#pragma once

#include "common/numeric.cuh"
#include "common/warp.cuh"

namespace gemmsmith::direct {

// Weights are read once, so they stay out of L1, which the tokens need.
GS_DEVICE uint4 load_streaming(const uint8_t* from, bool wanted) {
  uint4 v = {};
  asm volatile(
      "{.reg .pred p; setp.ne.b32 p, %5, 0; @p ld.global.nc.L1::no_allocate.L2::256B.v4.u32 {%0, %1, %2, %3}, [%4];}"
      : "+r"(v.x), "+r"(v.y), "+r"(v.z), "+r"(v.w)
      : "l"(from), "r"(int(wanted)));
  return v;
}

GS_DEVICE uint4 load_cached(const uint8_t* from, bool wanted) {
  uint4 v = {};
  asm volatile("{.reg .pred p; setp.ne.b32 p, %5, 0; @p ld.global.ca.v4.u32 {%0, %1, %2, %3}, [%4];}"
               : "+r"(v.x), "+r"(v.y), "+r"(v.z), "+r"(v.w)
               : "l"(from), "r"(int(wanted)));
  return v;
}

template <Type type>
GS_DEVICE void mma(float (&d)[4], uint2 upper, uint2 lower, uint2 token) {
  if constexpr (type == Type::BF16) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, "
        "%2, %3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(upper.x), "r"(lower.x), "r"(upper.y), "r"(lower.y), "r"(token.x), "r"(token.y));
  } else {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, "
        "%3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(upper.x), "r"(lower.x), "r"(upper.y), "r"(lower.y), "r"(token.x), "r"(token.y));
  }
}

// Elements 4 * index to 4 * index + 3 of a lane's vectors, in the instruction's type.
template <Type from, Type to>
GS_DEVICE uint2 quad(const uint4* vectors, int index) {
  const auto* words = reinterpret_cast<const uint32_t*>(vectors);
  if constexpr (kBytes<from> == 2) {
    return {words[2 * index], words[2 * index + 1]};
  } else {
    return widen<from, to>(words[index]);
  }
}

// One warp's part of a tile of C::tile_m tokens by C::tile_n weight rows.
template <class C>
struct Dot {
  static constexpr int kRows = C::tile_n / 8, kTokens = C::tile_m / 8;  // that a lane reads
  static constexpr int kStepBytes = 64 * C::unroll;                     // of a weight row, for a warp in one pass
  static constexpr int kPitch = C::tile_n + 4;                          // of the sums in shared memory

  const uint8_t* w[kRows];    // row 8 * i + lane / 4
  const uint8_t* x[kTokens];  // token 8 * i + lane / 4
  float sums[kRows / 2][kTokens][4] = {};

  // Takes part `part` of `parts` interleaved ones of weight rows `bytes` long. `before_x` runs once, between the
  // first loads of weights and of tokens.
  template <class BeforeX>
  GS_DEVICE void run(int bytes, int part, int parts, BeforeX before_x) {
    constexpr Type kType = C::x_type == Type::BF16 ? Type::BF16 : Type::F16;
    constexpr int kWider = kBytes<C::x_type> / kBytes<C::w_type>;
    uint32_t begin = part * kStepBytes;
    bool first = true;
#pragma unroll 1
    do {
      const size_t at = begin + warp::lane() % 4 * 16;
      const int left = bytes - int(at);
      uint4 weights[C::unroll][kRows], tokens[C::unroll][kTokens][kWider];
#pragma unroll
      for (int u = 0; u < C::unroll; ++u)
#pragma unroll
        for (int i = 0; i < kRows; ++i) weights[u][i] = load_streaming(w[i] + at + 64 * u, 64 * u < left);
      if (first) before_x();
      first = false;
#pragma unroll
      for (int u = 0; u < C::unroll; ++u)
#pragma unroll
        for (int i = 0; i < kTokens * kWider; ++i)
          tokens[u][i / kWider][i % kWider] =
              load_cached(x[i / kWider] + at * kWider + 64 * u * kWider + i % kWider * 16, 64 * u < left);
#pragma unroll
      for (int u = 0; u < C::unroll; ++u)
#pragma unroll
        for (int q = 0; q < 4 / kBytes<C::w_type>; ++q)
#pragma unroll
          for (int i = 0; i < kRows / 2; ++i)
#pragma unroll
            for (int t = 0; t < kTokens; ++t)
              mma<kType>(sums[i][t], quad<C::w_type, kType>(&weights[u][2 * i], q),
                         quad<C::w_type, kType>(&weights[u][2 * i + 1], q), quad<C::x_type, kType>(tokens[u][t], q));
    } while ((begin += parts * kStepBytes) < bytes);
  }

  // Writes the sums as [token][weight row].
  GS_DEVICE void save(float (&to)[C::tile_m][kPitch]) const {
#pragma unroll
    for (int i = 0; i < kRows / 2; ++i)
#pragma unroll
      for (int j = 0; j < kTokens * 4; ++j)
        to[j / 4 * 8 + warp::lane() % 4 * 2 + j % 2][i * 16 + j % 4 / 2 * 8 + warp::lane() / 4] = sums[i][j / 4][j % 4];
  }
};

}  // namespace gemmsmith::direct
