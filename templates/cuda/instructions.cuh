// The matrix and copy instructions that every GPU since Ampere has.
#pragma once

#include "common/base.h"

namespace gemmsmith {

// d += a @ b, for 16 x 8 accumulators and 32 bytes of K. `type` is a's; beside FP8, b is e4m3.
template <Type type>
GS_DEVICE void mma(float (&d)[4], uint4 a, uint2 b) {
  static_assert(kIsHalf<type> || type == Type::E4M3 || type == Type::E5M2);
#define GS_MMA(shape, types)                                                 \
  asm("mma.sync.aligned." shape ".row.col.f32." types                        \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                       \
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y))
  if constexpr (type == Type::BF16) GS_MMA("m16n8k16", "bf16.bf16");
  if constexpr (type == Type::F16) GS_MMA("m16n8k16", "f16.f16");
  if constexpr (type == Type::E4M3) GS_MMA("m16n8k32", "e4m3.e4m3");
  if constexpr (type == Type::E5M2) GS_MMA("m16n8k32", "e5m2.e4m3");
#undef GS_MMA
}

template <Type type>
GS_DEVICE void mma(int32_t (&d)[4], uint4 a, uint2 b) {
  static_assert(type == Type::I8);
  asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3])
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y));
}

// Four matrices of 8 rows of 16 bytes. Lane i names row i % 8 of matrix i / 8.
template <bool Transposed>
GS_DEVICE uint4 load_matrices(const uint8_t* row) {
  const uint32_t address = __cvta_generic_to_shared(row);
  uint4 v;
  if constexpr (Transposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                 : "r"(address));
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                 : "r"(address));
  }
  return v;
}

// Two of them, which the first 16 lanes name.
GS_DEVICE uint2 load_two_matrices(const uint8_t* row) {
  uint2 v;
  asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];"
               : "=r"(v.x), "=r"(v.y)
               : "r"(uint32_t(__cvta_generic_to_shared(row))));
  return v;
}

// Starts to copy 16 bytes to shared memory.
GS_DEVICE void copy_if(bool wanted, uint8_t* to, const uint8_t* from) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %2, 0; @p cp.async.cg.shared.global.L2::128B [%0], [%1], 16;}" ::"r"(
                   uint32_t(__cvta_generic_to_shared(to))),
               "l"(from), "r"(int(wanted)));
}

// The same, with zeros after the first `bytes`.
GS_DEVICE void copy_part(uint8_t* to, const uint8_t* from, int bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(uint32_t(__cvta_generic_to_shared(to))), "l"(from),
               "r"(bytes));
}

GS_DEVICE void copy_word_if(bool wanted, uint8_t* to, const uint32_t* from) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %2, 0; @p cp.async.ca.shared.global [%0], [%1], 4;}" ::"r"(
                   uint32_t(__cvta_generic_to_shared(to))),
               "l"(from), "r"(int(wanted)));
}

GS_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;"); }

template <int Pending>
GS_DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

}  // namespace gemmsmith
