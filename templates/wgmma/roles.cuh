// What each warp does, and so how many arrivals each barrier awaits.
#pragma once

#include "wgmma/barrier.cuh"
#include "wgmma/traits.cuh"

namespace gemmsmith::wgmma {

constexpr int kWarpsPerGroup = kWarpGroup / kWarp;

// The first warp group is the producer. The consumers follow it, and then the gradient warps if there are any.
constexpr int kTmaWarp = 0;        // schedules the tiles and loads the operands
constexpr int kScaleBiasWarp = 1;  // loads each tile's scales and bias
constexpr int kFirstCopyWarp = 2;  // these copy what TMA cannot, and zero the unused rows
constexpr int kCopyWarps = 2;
constexpr int kFirstConsumerWarp = kWarpsPerGroup;

template <class C>
struct Arrivals {
  static constexpr int copying_warps = Traits<C>::copies ? kCopyWarps : 0;
  static constexpr int gradient_warps = Traits<C>::differentiates ? kWarpsPerGroup : 0;
  static constexpr int tile_warps = kWarpsPerGroup * Traits<C>::tile_consumers;  // that multiply one tile

  static constexpr int stage_full = 1 + copying_warps * kWarp;         // TMA's thread, and each thread that copies
  static constexpr int stage_empty = tile_warps * Traits<C>::cluster;  // of every block that multicast reaches
  static constexpr int tile_full = 1;
  static constexpr int tile_empty =
      kWarpsPerGroup * C::consumers + 1 + copying_warps + gradient_warps;  // 1 is kScaleBiasWarp
  static constexpr int scale_bias_full = 2 * kWarp;  // each lane for its plain stores, and again for its cp.async
  static constexpr int scale_bias_empty = tile_warps;
  static constexpr int order = kWarpsPerGroup;  // of the other consumer
  static constexpr int tile_stored = tile_warps, tile_taken = gradient_warps;
  static constexpr int inbox_full = 1;  // the thread that says how many bytes to expect
};

// The ids of the named barriers. The first is that of __syncthreads.
constexpr int kBlockBarrier = 0, kFirstConsumerBarrier = 1;

GS_DEVICE void sync_consumer(int consumer) { named_barrier_sync(kFirstConsumerBarrier + consumer, kWarpGroup); }

GS_DEVICE int warp_in_group() { return threadIdx.x / kWarp % kWarpsPerGroup; }

// For an epilogue after a main loop with no registers to spare: the compiler works out no address from it ahead of
// time.
GS_DEVICE uint32_t late_thread_index() {
  uint32_t thread;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
  return thread;
}

// Of every 8 columns of an atom's results a consumer's thread holds four accumulators: two neighbouring columns, in two
// rows that lie 8 apart. These give the first. Rows are those of A, and columns those of B.
GS_DEVICE int fragment_row() { return warp_in_group() * 16 + warp::lane() / 4; }
GS_DEVICE int fragment_col() { return warp::lane() % 4 * 2; }

}  // namespace gemmsmith::wgmma
