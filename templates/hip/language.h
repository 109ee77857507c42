// What shared kernels need to know about AMD's GPUs, and the little of HIP's language that they use.
//
// It stands on the compiler's builtins alone, so neither ROCm's headers nor its device libraries are needed.
#pragma once

#include <stddef.h>
#include <stdint.h>

#ifdef __HIP__  // the host emulation has keywords of its own
#define __global__ __attribute__((global))
#define __device__ __attribute__((device))
#define __shared__ __attribute__((shared))
#define __launch_bounds__(threads, blocks) \
  __attribute__((amdgpu_flat_work_group_size(1, threads), amdgpu_waves_per_eu(((threads) * (blocks) + 255) / 256)))
#define GS_DEVICE __device__ inline __attribute__((always_inline))
#endif
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __grid_constant__

// Blocks have one dimension, and grids two.
#define threadIdx (gemmsmith::uint2{__builtin_amdgcn_workitem_id_x(), 0})
#define blockIdx (gemmsmith::uint2{__builtin_amdgcn_workgroup_id_x(), __builtin_amdgcn_workgroup_id_y()})
#define blockDim (gemmsmith::uint2{__builtin_amdgcn_workgroup_size_x(), 1})
#define gridDim (gemmsmith::uint2{__builtin_amdgcn_grid_size_x() / blockDim.x, __builtin_amdgcn_grid_size_y()})

namespace gemmsmith {

constexpr int kWarp = 64;

// Whether FP8 is AMD's older format, in which the same bits mean half as much and minus zero is the only NaN.
#ifdef __gfx942__
constexpr bool kFnuz = true;
#else
constexpr bool kFnuz = false;
#endif

template <class T, int Size>
using VectorOf = T __attribute__((ext_vector_type(Size)));

using uint2 = VectorOf<uint32_t, 2>;
using uint4 = VectorOf<uint32_t, 4>;
using float4 = VectorOf<float, 4>;

GS_DEVICE void __syncthreads() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}

GS_DEVICE void atomicAdd(uint32_t* to, uint32_t value) { __atomic_fetch_add(to, value, __ATOMIC_RELAXED); }
GS_DEVICE void __stwb(uint4* to, uint4 value) { *to = value; }

GS_DEVICE uint32_t min(uint32_t a, uint32_t b) { return a < b ? a : b; }
GS_DEVICE uint32_t max(uint32_t a, uint32_t b) { return a > b ? a : b; }
GS_DEVICE uint32_t __float_as_uint(float value) { return __builtin_bit_cast(uint32_t, value); }
GS_DEVICE float __uint_as_float(uint32_t bits) { return __builtin_bit_cast(float, bits); }

GS_DEVICE uint32_t __byte_perm(uint32_t low, uint32_t high, uint32_t digits) {
  const uint32_t bytes = (digits & 7) | (digits & 0x70) << 4 | (digits & 0x700) << 8 | (digits & 0x7000) << 12;
  return __builtin_amdgcn_perm(high, low, bytes);
}

GS_DEVICE uint32_t __vmaxu2(uint32_t a, uint32_t b) {
  using Pair = VectorOf<uint16_t, 2>;
  return __builtin_bit_cast(uint32_t,
                            __builtin_elementwise_max(__builtin_bit_cast(Pair, a), __builtin_bit_cast(Pair, b)));
}

GS_DEVICE uint32_t __dp4a(uint32_t a, uint32_t b, uint32_t sum) { return __builtin_amdgcn_udot4(a, b, sum, false); }

// The build forbids contraction, so each plain operation is rounded once.
GS_DEVICE float __fmul_rn(float a, float b) { return a * b; }
GS_DEVICE float __fdiv_rn(float a, float b) { return a / b; }
GS_DEVICE float __frcp_rn(float x) { return 1.f / x; }
GS_DEVICE float __fdividef(float a, float b) { return a * __builtin_amdgcn_rcpf(b); }
GS_DEVICE float __expf(float x) { return __builtin_amdgcn_exp2f(x * 1.44269504f); }
GS_DEVICE float expf(float x) { return __builtin_expf(x); }
GS_DEVICE float fmaf(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
GS_DEVICE float fabsf(float x) { return __builtin_fabsf(x); }
GS_DEVICE float fminf(float a, float b) { return __builtin_fminf(a, b); }
GS_DEVICE float fmaxf(float a, float b) { return __builtin_fmaxf(a, b); }
GS_DEVICE float copysignf(float a, float b) { return __builtin_copysignf(a, b); }

// Formula 7.1.26 of Abramowitz and Stegun, which is within 1.5e-7.
GS_DEVICE float erff(float x) {
  constexpr float kTerms[] = {1.061405429f, -1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f};
  const float t = __builtin_amdgcn_rcpf(fmaf(0.3275911f, fabsf(x), 1.f));
  float sum = 0.f;
#pragma unroll
  for (float term : kTerms) sum = fmaf(sum, t, term);
  return copysignf(fmaf(-sum * t, __expf(-x * x), 1.f), x);
}

}  // namespace gemmsmith
