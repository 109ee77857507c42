// Barriers, and the ring of full and empty slots that joins a producer to its consumers.
#pragma once

#include "common/warp.cuh"

namespace gemmsmith::wgmma {

GS_DEVICE uint32_t shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// The same place in the shared memory of another block of the cluster.
GS_DEVICE uint32_t address_in(uint32_t rank, uint32_t address) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

GS_DEVICE uint32_t cluster_rank() {
  uint32_t rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

GS_DEVICE uint32_t cluster_index() {
  uint32_t index;
  asm("mov.u32 %0, %%clusterid.x;" : "=r"(index));
  return index;
}

// True in one lane of a converged warp, always the same.
GS_DEVICE bool elected() {
  uint32_t chosen;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xFFFFFFFF; selp.u32 %0, 1, 0, p;}" : "=r"(chosen));
  return chosen;
}

// Relaxed, because a release at cluster scope waits for all of the thread's global writes.
GS_DEVICE void cluster_arrive() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
GS_DEVICE void cluster_wait() { asm volatile("barrier.cluster.wait.acquire;" ::: "memory"); }

// Barrier 0 is __syncthreads.
GS_DEVICE void sync_threads(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

// Orders this thread's shared-memory writes before later reads by TMA or the tensor cores.
GS_DEVICE void fence_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Starts a copy to shared memory, which Barrier::arrive_after_copies follows.
GS_DEVICE void copy_word(void* to, const void* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(to)), "l"(from) : "memory");
}

struct Barrier {
  uint64_t state;

  GS_DEVICE uint32_t address() const { return shared_address(this); }

  GS_DEVICE void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals) : "memory");
  }

  GS_DEVICE void arrive() { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory"); }

  GS_DEVICE void arrive_in(uint32_t rank) {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(address_in(rank, address())) : "memory");
  }

  // One arrival for the warp, after all its lanes have come here.
  GS_DEVICE void arrive_as_warp() {
    __syncwarp();
    if (warp::lane() == 0) arrive();
  }

  GS_DEVICE void arrive_expecting(uint32_t bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()), "r"(bytes) : "memory");
  }

  // Arrives once this thread's cp.async copies have landed.
  GS_DEVICE void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address()) : "memory");
  }

  // Waits for the end of the phase with this parity. On a new barrier, parity 1 counts as ended.
  GS_DEVICE void wait(uint32_t parity) {
    asm volatile(
        "{.reg .pred p; retry: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra retry;}" ::"r"(address()),
        "r"(parity)
        : "memory");
  }
};

template <int Slots>
struct Slot {
  uint32_t index = 0, lap = 0;

  GS_DEVICE void next() {
    if (++index == Slots) index = 0, lap ^= 1;
  }

  GS_DEVICE void skip(uint32_t count) {
    lap ^= (index + count) / Slots & 1;
    index = (index + count) % Slots;
  }
};

template <int Slots>
struct Ring {
  Barrier full[Slots], empty[Slots];

  // The lanes of a warp would only take turns at this, so one thread of each of several warps shares the work.
  GS_DEVICE void init(int writers, int readers, int worker, int workers) {
#pragma unroll 1
    for (int i = worker; i < Slots; i += workers) full[i].init(writers), empty[i].init(readers);
  }

  GS_DEVICE void wait_full(Slot<Slots> slot) { full[slot.index].wait(slot.lap); }
  GS_DEVICE void wait_empty(Slot<Slots> slot) { empty[slot.index].wait(slot.lap ^ 1); }
};

}  // namespace gemmsmith::wgmma
