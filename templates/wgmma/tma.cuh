// Copies by the tensor memory accelerator.
//
// A fixed tensor map clips a box only at the edge of the tensor, but a group can end at any row. A "clipped" map
// gives the row two coordinates of equal stride, the first of extent kClip. The box at (kClip - valid, row + valid)
// has only its first `valid` rows in bounds: a store skips the others and a load reads zeros. That box lies kClip rows
// too far, so a last coordinate of kClip, with a stride of 2^34 less one row, wraps the address back to `row`.
// Moving the map's base back instead can fault, as the hardware needs the base itself to be mapped.
//
// NVIDIA documents each stride as spanning the dimension below it, and does not promise that addresses wrap. A legal
// map would have to be rewritten on the device for each group, in scratch memory and behind a fence. If a driver
// refuses a clipped map, the runtime plans without them from then on: see `Device.clips`.
#pragma once

#include "wgmma/barrier.cuh"
#include "wgmma/params.h"

namespace gemmsmith::wgmma {

constexpr int kClip = 1 << 30;
constexpr uint64_t kEvictNormal = 0x1000000000000000;  // as createpolicy encodes it

GS_DEVICE void prefetch(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory"); }

// A box lands in this block's shared memory or, with Multicast, at the same place in every block of `mask`.
struct Destination {
  uint32_t address, barrier;
  uint16_t mask;
};

// The last coordinate is that of a clipped map, and is left out for a plain one.
#define GS_LOAD_BOX(rank, coordinates, multicast, mask_operand)                                                   \
  asm volatile("cp.async.bulk.tensor." rank ".shared::cluster.global.mbarrier::complete_tx::bytes" multicast      \
               ".L2::cache_hint [%0], [%1, {" coordinates "}], [%6], " mask_operand "%8;" ::"r"(to.address),      \
               "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(kClip), "r"(to.barrier), "h"(to.mask), "l"(policy) \
               : "memory")

template <bool Clipped, bool Multicast>
GS_DEVICE void load_box(const TensorMap& map, int3 at, Destination to, uint64_t policy) {
  if constexpr (!Clipped && !Multicast) GS_LOAD_BOX("3d", "%2, %3, %4", "", "");
  if constexpr (!Clipped && Multicast) GS_LOAD_BOX("3d", "%2, %3, %4", ".multicast::cluster", "%7, ");
  if constexpr (Clipped && !Multicast) GS_LOAD_BOX("4d", "%2, %3, %4, %5", "", "");
  if constexpr (Clipped && Multicast) GS_LOAD_BOX("4d", "%2, %3, %4, %5", ".multicast::cluster", "%7, ");
}

#undef GS_LOAD_BOX

// Stores the first `valid` rows of a box through a clipped map.
GS_DEVICE void store_box(const TensorMap& map, uint32_t from, int group, int row, int valid, int col, uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.5d.global.shared::cta.bulk_group.L2::cache_hint [%0, {%2, %3, %4, %5, %6}], [%1], %7;" ::
          "l"(&map),
      "r"(from), "r"(col), "r"(kClip - valid), "r"(row + valid), "r"(group), "r"(kClip), "l"(policy)
      : "memory");
  asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}

#define GS_WRITE_BOX(instruction)                                                                             \
  asm volatile(instruction ".bulk_group.L2::cache_hint [%0, {%2, %3, %4}], [%1], %5;" ::"l"(&map), "r"(from), \
               "r"(at.x), "r"(at.y), "r"(at.z), "l"(policy)                                                   \
               : "memory")

// Stores a box through a plain map, or adds it to what is there.
GS_DEVICE void store_plain_box(const TensorMap& map, uint32_t from, int3 at, bool adds, uint64_t policy) {
  if (adds) GS_WRITE_BOX("cp.reduce.async.bulk.tensor.3d.global.shared::cta.add");
  if (!adds) GS_WRITE_BOX("cp.async.bulk.tensor.3d.global.shared::cta");
  asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}

#undef GS_WRITE_BOX

// Copies from this block's shared memory to that of another, and counts the bytes on its barrier.
GS_DEVICE void send_to_block(uint32_t rank, uint32_t to, uint32_t from, uint32_t bytes, Barrier& barrier) {
  asm volatile("cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
                   address_in(rank, to)),
               "r"(from), "r"(bytes), "r"(address_in(rank, barrier.address()))
               : "memory");
}

// Waits until all but this thread's last `Pending` stores have read their shared memory.
template <int Pending>
GS_DEVICE void wait_for_stores() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(Pending) : "memory");
}

}  // namespace gemmsmith::wgmma
