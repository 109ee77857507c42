// How threads wait for each other: cluster barriers, named barriers and mbarriers.
#pragma once

#include "common/warp.cuh"
#include "wgmma/memory.cuh"

namespace gemmsmith::wgmma {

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
GS_DEVICE bool elect_one() {
  uint32_t chosen;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xFFFFFFFF; selp.u32 %0, 1, 0, p;}" : "=r"(chosen));
  return chosen;
}

// Relaxed, because a release at cluster scope waits for all of the thread's global writes.
GS_DEVICE void cluster_arrive() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
GS_DEVICE void cluster_wait() { asm volatile("barrier.cluster.wait.acquire;" ::: "memory"); }

GS_DEVICE void named_barrier_sync(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// Makes Barrier::init visible to the cluster.
GS_DEVICE void fence_barrier_init() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

// An mbarrier.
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

}  // namespace gemmsmith::wgmma
