// Shared memory by its 32-bit addresses, in this block and in its cluster.
#pragma once

#include "common/base.h"

namespace gemmsmith::wgmma {

GS_DEVICE uint32_t shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// The same place in the shared memory of another block of the cluster.
GS_DEVICE uint32_t address_in(uint32_t rank, uint32_t address) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

GS_DEVICE void store_shared(uint32_t address, float value) {
  asm volatile("st.shared.f32 [%0], %1;" ::"r"(address), "f"(value) : "memory");
}

GS_DEVICE void store_shared(uint32_t address, int32_t value) { store_shared(address, __int_as_float(value)); }

GS_DEVICE void store_shared(uint32_t address, float2 pair) {
  asm volatile("st.shared.v2.f32 [%0], {%1, %2};" ::"r"(address), "f"(pair.x), "f"(pair.y) : "memory");
}

GS_DEVICE float4 load_shared(uint32_t address) {
  float4 v;
  asm volatile("ld.shared.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(v.x), "=f"(v.y), "=f"(v.z), "=f"(v.w)
               : "r"(address)
               : "memory");
  return v;
}

// Orders this thread's shared-memory writes before later reads by TMA or the tensor cores.
GS_DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Starts a copy to shared memory, which Barrier::arrive_after_copies follows.
GS_DEVICE void copy_word(void* to, const void* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(to)), "l"(from) : "memory");
}

// The same for four words that lie on 16 bytes. It takes no cache hint, with which ptxas 13.0 can emit an illegal
// instruction.
GS_DEVICE void copy_four_words(void* to, const void* from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(to)), "l"(from) : "memory");
}

GS_DEVICE void wait_for_all_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

}  // namespace gemmsmith::wgmma
