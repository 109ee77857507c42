// The AMD compiler's builtins for the host. With this included first, a generated .hip file compiles as it is.
#pragma once

#include "lanes.h"

#define __global__ __attribute__((visibility("default")))
#define __shared__ thread_local  // static within a function, and still allowed after `extern`
#define __launch_bounds__(...)
#define GS_DEVICE inline

namespace wave64 {

template <class T, int Size>
using VectorOf = T __attribute__((ext_vector_type(Size)));

inline int lane() { return place.thread % kLanes; }

// FP8 with this many bits of mantissa, in the target's format.
template <int Mantissa>
struct Fp8 {
  static constexpr float magnitude(int code, int bias) {
    const int exponent = code >> Mantissa, fraction = code % (1 << Mantissa);
    const double steps = exponent ? double((1 << Mantissa) + fraction) * (1u << (exponent - 1)) : fraction;
    return steps / (1 << (bias + Mantissa - 1));
  }

  static constexpr float define(int code) {
    constexpr int kBias = (1 << (6 - Mantissa)) - 1;
    const float sign = code & 0x80 ? -1 : 1;
#ifdef __gfx942__
    return code == 0x80 ? __builtin_nanf("") : sign * magnitude(code & 0x7F, kBias + 1);
#else
    if (Mantissa == 2 && (code & 0x7F) == 0x7C) return sign * __builtin_inff();
    return (code & 0x7F) > (Mantissa == 2 ? 0x7C : 0x7E) ? __builtin_nanf("") : sign * magnitude(code & 0x7F, kBias);
#endif
  }

  float values[256];
  constexpr Fp8() {
    for (int code = 0; code < 256; ++code) values[code] = define(code);
  }

  // The nearest code, ties to even. It does not saturate: what lies beyond the largest value is NaN.
  uint32_t encode(float value) const {
    const bool has_minus_zero = values[0x80] == 0;
    const float size = __builtin_fabsf(value);
    int code = 0;
    for (int step = 64; step; step /= 2) code += values[code + step] <= size ? step : 0;
    if (size != values[code]) {
      const float above = code < 127 ? values[code + 1] : __builtin_nanf(""), middle = (values[code] + above) / 2;
      if (!(size < above) || __builtin_isinf(above)) return has_minus_zero ? 0x7F : 0x80;
      code += size > middle || (size == middle && code % 2);
    }
    return code | (__builtin_signbit(value) && (code || has_minus_zero) ? 0x80 : 0);
  }
};

constexpr Fp8<3> kE4M3;
constexpr Fp8<2> kE5M2;

// An MI200's MFMA reads subnormal 16-bit values as zero.
inline float flushed(float value, [[maybe_unused]] float least_normal) {
#ifdef __gfx90a__
  if (__builtin_fabsf(value) < least_normal) return 0;
#endif
  return value;
}

// tests/kernels/test_wave64.py checks which lane holds what. The few products of a part are exact in float32 for int8
// too.
template <int Count, class A, class B, class Sum>
__attribute__((noinline)) VectorOf<Sum, 4> mfma(A a, B b, VectorOf<Sum, 4> sums) {
  Post& own = post();
  for (int e = 0; e < Count; ++e) own.a[e] = a(e), own.b[e] = b(e);
  const Post* posts = meet(Meeting::Mfma);
  for (int v = 0; v < 4; ++v) {
    const Post *row = posts + lane() / 16 * 4 + v, *col = posts + lane() % 16;
    float parts[Count] = {};
    for (int other = 0; other < kLanes; other += 16)
      for (int e = 0; e < Count; ++e) parts[e] += row[other].a[e] * col[other].b[e];
    for (float part : parts) sums[v] += Sum(part);
  }
  return sums;
}

template <int Count>
auto halves(VectorOf<_Float16, Count> values) {
  return [=](int e) { return flushed(values[e], 0x1p-14f); };
}

template <int Count, class Values>
auto bfloats(Values values) {
  const auto bits = __builtin_bit_cast(VectorOf<uint16_t, Count>, values);
  return [=](int e) { return flushed(__builtin_bit_cast(float, uint32_t(bits[e]) << 16), 0x1p-126f); };
}

template <const auto& format>
auto bytes(int64_t bits) {
  return [=](int e) { return format.values[bits >> 8 * e & 0xFF]; };
}

template <class Bits>
auto integers(Bits bits) {
  const auto values = __builtin_bit_cast(VectorOf<int8_t, sizeof bits>, bits);
  return [=](int e) { return values[e]; };
}

inline const Post* exchange(Meeting meeting, uint32_t word) {
  post().word = word;
  return meet(meeting);
}

inline uint64_t ballot(bool condition) {
  const Post* posts = exchange(Meeting::Ballot, condition);
  uint64_t lanes = 0;
  for (int i = 0; i < kLanes; ++i) lanes |= uint64_t(posts[i].word) << i;
  return lanes;
}

inline uint32_t permute(uint32_t high, uint32_t low, uint32_t selectors) {
  uint32_t result = 0;
  for (int i = 0; i < 32; i += 8) result |= ((uint64_t(high) << 32 | low) >> 8 * (selectors >> i & 7) & 0xFF) << i;
  return result;
}

inline uint32_t dot(uint32_t a, uint32_t b, uint32_t sum) {
  for (int i = 0; i < 32; i += 8) sum += (a >> i & 0xFF) * (b >> i & 0xFF);
  return sum;
}

template <const auto& format>
uint32_t to_fp8(float low, float high, uint32_t old, bool upper) {
  const uint32_t pair = format.encode(low) | format.encode(high) << 8;
  return upper ? pair << 16 | (old & 0xFFFF) : (old & 0xFFFF0000) | pair;
}

inline VectorOf<float, 2> from_fp8(uint32_t word, bool upper) {
  return {kE4M3.values[word >> 16 * upper & 0xFF], kE4M3.values[word >> (16 * upper + 8) & 0xFF]};
}

}  // namespace wave64

#define __builtin_amdgcn_workitem_id_x() wave64::place.thread
#define __builtin_amdgcn_workgroup_id_x() wave64::place.block[0]
#define __builtin_amdgcn_workgroup_id_y() wave64::place.block[1]
#define __builtin_amdgcn_workgroup_size_x() wave64::place.threads
#define __builtin_amdgcn_grid_size_x() (wave64::place.grid[0] * wave64::place.threads)
#define __builtin_amdgcn_grid_size_y() wave64::place.grid[1]
#define __builtin_amdgcn_fence(...)
#define __builtin_amdgcn_sched_barrier(...)
#define __builtin_amdgcn_s_barrier() wave64::meet(wave64::Meeting::Barrier)
#define __builtin_amdgcn_ds_bpermute(address, value) \
  int(wave64::exchange(wave64::Meeting::Permute, value)[uint32_t(address) / 4 % 64].word)
#define __builtin_amdgcn_readfirstlane(value) wave64::exchange(wave64::Meeting::FirstLane, value)[0].word
#define __builtin_amdgcn_ballot_w64 wave64::ballot
#define __builtin_amdgcn_perm wave64::permute
#define __builtin_amdgcn_udot4(a, b, sum, clamp) wave64::dot(a, b, sum)
#define __builtin_amdgcn_rcpf(x) (1.f / (x))
#define __builtin_amdgcn_exp2f __builtin_exp2f
#define __builtin_amdgcn_cvt_pk_fp8_f32 wave64::to_fp8<wave64::kE4M3>
#define __builtin_amdgcn_cvt_pk_bf8_f32 wave64::to_fp8<wave64::kE5M2>
#define __builtin_amdgcn_cvt_pk_f32_fp8 wave64::from_fp8
#define __builtin_amdgcn_mfma_f32_16x16x16f16(a, b, c, ...) \
  wave64::mfma<4>(wave64::halves<4>(a), wave64::halves<4>(b), c)
#define __builtin_amdgcn_mfma_f32_16x16x32_f16(a, b, c, ...) \
  wave64::mfma<8>(wave64::halves<8>(a), wave64::halves<8>(b), c)
#define __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(a, b, c, ...) \
  wave64::mfma<4>(wave64::bfloats<4>(a), wave64::bfloats<4>(b), c)
#define __builtin_amdgcn_mfma_f32_16x16x32_bf16(a, b, c, ...) \
  wave64::mfma<8>(wave64::bfloats<8>(a), wave64::bfloats<8>(b), c)
#define __builtin_amdgcn_mfma_f32_16x16x32_fp8_fp8(a, b, c, ...) \
  wave64::mfma<8>(wave64::bytes<wave64::kE4M3>(a), wave64::bytes<wave64::kE4M3>(b), c)
#define __builtin_amdgcn_mfma_f32_16x16x32_fp8_bf8(a, b, c, ...) \
  wave64::mfma<8>(wave64::bytes<wave64::kE4M3>(a), wave64::bytes<wave64::kE5M2>(b), c)
#define __builtin_amdgcn_mfma_i32_16x16x16i8(a, b, c, ...) wave64::mfma<4>(wave64::integers(a), wave64::integers(b), c)
#define __builtin_amdgcn_mfma_i32_16x16x32_i8(a, b, c, ...) wave64::mfma<8>(wave64::integers(a), wave64::integers(b), c)
#define __builtin_amdgcn_mfma_i32_16x16x64_i8(a, b, c, ...) \
  wave64::mfma<16>(wave64::integers(a), wave64::integers(b), c)
