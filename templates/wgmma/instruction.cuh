// What surrounds the asynchronous matrix instruction: its fences, its commit groups and its operands' descriptors.
#pragma once

#include "wgmma/storage.cuh"
#include "wgmma_mma.cuh"

namespace gemmsmith::wgmma {

GS_DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
GS_DEVICE void commit_group() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int Pending>
GS_DEVICE void wait_group() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

// The compiler does not know that the instruction is asynchronous; this keeps uses of its result after the wait, and
// writes of its operands before the fence.
GS_DEVICE void fence_operand(float& value) { asm volatile("" : "+f"(value)::"memory"); }
template <class Integer>
GS_DEVICE void fence_operand(Integer& value) {
  asm volatile("" : "+r"(value)::"memory");
}

template <int Count, class Value>
GS_DEVICE void fence_operand(Value* values) {
#pragma unroll
  for (int i = 0; i < Count; ++i) fence_operand(values[i]);
}

// Tells the compiler that the old value is no longer needed.
GS_DEVICE void mark_dead(float& value) { asm volatile("" : "=f"(value)); }
GS_DEVICE void mark_dead(int32_t& value) { asm volatile("" : "=r"(value)); }

// Describes swizzled operand rows at `address` / 16, for one of the four instructions of a stage. Eight rows of 128
// bytes form a unit either way; when K is not the contiguous dimension, every 64 rows have a box of their own.
template <bool KMajor>
GS_DEVICE uint64_t make_descriptor(uint32_t address, int step) {
  constexpr uint32_t kLeading = KMajor ? 1 : kAtomRows * kSpanBytes / 16,
                     kStep = KMajor ? 32 / 16 : 16 * kSpanBytes / 16;
  constexpr uint64_t kUnitStride = 8 * kSpanBytes / 16, kSwizzle128 = 1;
  return kSwizzle128 << 62 | kUnitStride << 32 | (address + (kLeading << 16) + step * kStep);
}

}  // namespace gemmsmith::wgmma
