// What surrounds the asynchronous matrix instruction.
#pragma once

#include "wgmma/shared.cuh"
#include "wgmma_mma.cuh"

namespace gemmsmith::wgmma {

GS_DEVICE void begin_batch() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
GS_DEVICE void commit_batch() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int Pending>
GS_DEVICE void wait_for_batches() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

// The compiler does not know that the instruction is asynchronous; this keeps uses of its result after the wait, and
// writes of its operands before the fence.
GS_DEVICE void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
template <class Integer>
GS_DEVICE void pin(Integer& value) {
  asm volatile("" : "+r"(value)::"memory");
}

template <int Count, class Sum>
GS_DEVICE void pin(Sum* values) {
#pragma unroll
  for (int i = 0; i < Count; ++i) pin(values[i]);
}

// Declares a value dead.
GS_DEVICE void forget(float& value) { asm volatile("" : "=f"(value)); }
GS_DEVICE void forget(int32_t& value) { asm volatile("" : "=r"(value)); }

// Describes swizzled operand rows at `address` / 16, for one of the four instructions of a stage. Eight rows of 128
// bytes form a unit either way; when K is not the contiguous dimension, runs of 64 elements lie a box apart.
template <bool KMajor>
GS_DEVICE uint64_t describe(uint32_t address, int step) {
  constexpr uint32_t kLeading = KMajor ? 1 : kSlab * kRowBytes / 16, kStep = KMajor ? 32 / 16 : 16 * kRowBytes / 16;
  constexpr uint64_t kUnitStride = 8 * kRowBytes / 16, kSwizzle128 = 1;
  return kSwizzle128 << 62 | kUnitStride << 32 | (address + (kLeading << 16) + step * kStep);
}

}  // namespace gemmsmith::wgmma
