// Copies by the tensor memory accelerator.
//
// A fixed tensor map clips a box only at the edge of the tensor, but a group can end at any row. A "clipped" map
// gives the row two coordinates of equal stride: `inner`, of extent kClipRows, and `outer`; its base lies kClipRows
// rows before the data. The box at (kClipRows - valid, row + valid) then starts at `row`, and all but its first
// `valid` rows are out of bounds: a store skips them and a load reads zeros.
#pragma once

#include "wgmma/barrier.cuh"
#include "wgmma/params.h"

namespace gemmsmith::wgmma {

constexpr int kClipRows = 64;

// L2 eviction policies, as createpolicy encodes them.
constexpr uint64_t kEvictNormal = 0x1000000000000000, kEvictFirst = 0x12F0000000000000;

GS_DEVICE void prefetch(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory"); }

// With Multicast, the box lands at the same place in every block of `mask`, and counts on each one's barrier.
template <bool Multicast>
GS_DEVICE void load_box(const TensorMap& map, int3 at, uint32_t to, Barrier& barrier, uint16_t mask, uint64_t policy) {
  if constexpr (Multicast) {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster.L2::cache_hint"
        " [%0], [%1, {%2, %3, %4}], [%5], %6, %7;" ::"r"(to),
        "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(barrier.address()), "h"(mask), "l"(policy)
        : "memory");
  } else {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
        " [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(to),
        "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(barrier.address()), "l"(policy)
        : "memory");
  }
}

// Stores the first `valid` rows of a box through a clipped map.
GS_DEVICE void store_box(const TensorMap& map, uint32_t from, int group, int row, int valid, int col) {
  asm volatile("cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%2, %3, %4, %5}], [%1];" ::"l"(&map),
               "r"(from), "r"(col), "r"(kClipRows - valid), "r"(row + valid), "r"(group)
               : "memory");
  asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}

// Waits until all but this thread's last `Pending` stores have read their shared memory.
template <int Pending>
GS_DEVICE void wait_for_stores() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(Pending) : "memory");
}

}  // namespace gemmsmith::wgmma
