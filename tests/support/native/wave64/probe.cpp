// Kernels of one emulated instruction each, on registers that the test fills.
#include "builtins.h"

using namespace wave64;

template <class Sum>
struct Registers {
  const char *a, *b;
  VectorOf<Sum, 4>* d;
  char rest[64];  // so that it is passed in memory, like the parameters of a real kernel
};

#define PROBE(name, Sum, ...)                                          \
  extern "C" void name(Registers<Sum> r) {                             \
    using Operand = __VA_ARGS__;                                       \
    const Operand a = reinterpret_cast<const Operand*>(r.a)[lane()],   \
                  b = reinterpret_cast<const Operand*>(r.b)[lane()];   \
    r.d[lane()] = __builtin_amdgcn_##name(a, b, r.d[lane()], 0, 0, 0); \
  }

PROBE(mfma_f32_16x16x16f16, float, VectorOf<_Float16, 4>)
PROBE(mfma_f32_16x16x32_f16, float, VectorOf<_Float16, 8>)
PROBE(mfma_f32_16x16x16bf16_1k, float, VectorOf<int16_t, 4>)
PROBE(mfma_f32_16x16x32_bf16, float, VectorOf<__bf16, 8>)
PROBE(mfma_f32_16x16x32_fp8_fp8, float, int64_t)
PROBE(mfma_f32_16x16x32_fp8_bf8, float, int64_t)
PROBE(mfma_i32_16x16x16i8, int32_t, int32_t)
PROBE(mfma_i32_16x16x32_i8, int32_t, int64_t)
PROBE(mfma_i32_16x16x64_i8, int32_t, VectorOf<int32_t, 4>)

extern "C" void only_half_the_wave(Registers<float>) {
  if (lane() < 32) __builtin_amdgcn_ballot_w64(true);
}
