// The persistent, warp-specialised Hopper GEMM.
//
// The first warp group feeds the others: warp 0 schedules tiles and loads operands, warp 1 loads scales and bias, and
// warps 2 and 3 copy what TMA cannot and clear unused rows. One or two consumer warp groups multiply and store.
#pragma once

#include "wgmma/factors.cuh"
#include "wgmma/feeder.cuh"
#include "wgmma/float_epilogue.cuh"
#include "wgmma/loader.cuh"
#include "wgmma/mainloop.cuh"
#include "wgmma/split_k.cuh"

namespace gemmsmith::wgmma {

// One thread of every warp but the first runs it.
template <class C>
GS_DEVICE void prepare(const WgmmaParams& p, Shared<C>& shared, int worker) {
  using S = Shape<C>;
  constexpr int kWorkers = C::threads / kWarp - 1;
  constexpr int kTileWarps = 4 * S::tile_groups, kFeeders = S::fed ? kFeederWarps : 0;
  if (worker == 0 && p.problem.k > 0) {
    prefetch(p.w);
    if constexpr (!C::gather) prefetch(p.x);
    if constexpr (C::gated) prefetch(p.up);
  }
  if (worker == 2 && p.x_edge_rows) prefetch(p.x_edge);
  if (worker == 2 && p.w_edge_rows) prefetch(p.w_edge);
  shared.stage_ring.init(1 + kFeeders * kWarp, kTileWarps * S::cluster, kWorkers - 1 - worker, kWorkers);
  shared.tile_ring.init(1, 4 * C::consumers + 1 + kFeeders, kWorkers - 1 - worker, kWorkers);
  if (worker == 1) shared.factor_ring.init(kFactorArrivals, kTileWarps, 0, 1);
  if (worker == 2 && S::pingpong) shared.turn[0].init(4), shared.turn[1].init(4);
  if (worker == 2 && S::split_k) shared.turn[0].init(1);
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

// Every thread calls it once, after which the barriers are ready. A split-K block needs those of its cluster only
// after its main loop, and waits there.
template <class C>
GS_DEVICE void meet() {
  if constexpr (Shape<C>::cluster > 1 || Shape<C>::split_k) cluster_arrive();
  Shape<C>::cluster > 1 ? cluster_wait() : sync_threads(0, C::threads);
}

template <class C>
GS_DEVICE void produce(const WgmmaParams& p, Shared<C>& shared) {
  using S = Shape<C>;
  const uint32_t rank = S::cluster > 1 || S::split_k ? cluster_rank() : 0;
  Scheduler<C> scheduler;
  Slot<C::stages> stage;
  Slot<kTileSlots> slot;
  if (!p.early_weights) wait_for_previous_kernel();
  const uint32_t first = S::split_k ? cluster_index() : blockIdx.x / S::cluster;
#pragma unroll 1
  for (uint32_t unit = first;; unit += gridDim.x / S::cluster, slot.next()) {
    Tile tile = {0, 0, -1, 0, 0, 0};
    if (!S::split_k || unit == first) tile = scheduler.find(p.problem, p.band, p.abreast, unit, rank);
    if constexpr (S::split_k) scheduler.split(tile, rank, p.splits);
    if (unit == first) meet<C>();  // only now, so that finding the first tile overlaps the set-up

    shared.tile_ring.wait_empty(slot);
    if (elected()) {
      shared.tiles[slot.index] = tile;
      shared.tile_ring.full[slot.index].arrive();
    }
    if (tile.rows < 0) break;
    Loader<C>(p, shared, rank, tile).run(stage, p.early_weights && unit == first);
  }
  // A block must outlive the arrivals that the rest of its cluster sends to it.
  if constexpr (S::cluster > 1)
    for (int i = 0; i < C::stages; ++i, stage.next()) shared.stage_ring.wait_empty(stage);
}

template <class C>
GS_DEVICE void assist(const WgmmaParams& p, Shared<C>& shared, int warp) {
  meet<C>();
  if (warp == 2 && p.tma_store && elected()) prefetch(p.out);
  if (C::gather && warp == 1 && elected()) prefetch_share(p.prefetch, 0, blockIdx.x);
  wait_for_previous_kernel();
  start_next_kernel();
  if (warp == 1) return load_factors(p, shared);
  if constexpr (Shape<C>::fed) feed(p, shared, threadIdx.x - 2 * kWarp);
  const int worker = 2 * blockIdx.x + warp - 2, workers = 2 * gridDim.x;
  if (C::scatters && p.scatter.tokens) return clear_unreached(p.problem, p.scatter, worker, workers);
  if (C::clears_rest && p.problem.out.zero_rest) clear_rest<C::groups>(p.problem, worker, workers);
}

template <class C>
GS_DEVICE void consume(const WgmmaParams& p, Shared<C>& shared, int consumer) {
  using S = Shape<C>;
  meet<C>();
  wait_for_previous_kernel();  // a tile can be announced early, and some main loops load x's scales themselves
  const int first_slab = S::pingpong ? 0 : consumer * S::slabs;
  MainLoop<C> loop(p, shared, first_slab);
  TmaEpilogue<C> epilogue(p, shared, consumer, first_slab);
  Slot<kTileSlots> tile_slot;
  Slot<C::factor_slots> factor_slot;
  typename S::Sums sums;
#pragma unroll 1
  for (Tile tile; (tile = shared.next_tile(tile_slot)).rows >= 0; factor_slot.next()) {
    if constexpr (S::pingpong) {
      // Tiles alternate between the consumers, as they do between the two factor slots.
      if (factor_slot.index != consumer) {
        loop.skip(tile);
        continue;
      }
      shared.turn[consumer].wait(factor_slot.lap ^ (consumer == 0));
    }
    loop.run(sums, tile, [&] {
      if (S::pingpong && warp::lane() == 0) shared.turn[1 - consumer].arrive();
    });

    shared.factor_ring.wait_full(factor_slot);
    const Factors<C>& factors = shared.factors[factor_slot.index];
    if constexpr (S::split_k) {
      return reduce_cluster(p, shared, sums, tile, factors, first_slab);
    } else if (!std::is_same_v<typename C::EpilogueOp, IdentityOp> || p.tma_store) {
      epilogue.run(sums, tile, factors);
    } else {
      store_anywhere(p.problem, shared, sums, tile, factors, consumer, first_slab);
    }
    shared.factor_ring.empty[factor_slot.index].arrive_as_warp();
  }
  S::split_k ? cluster_wait() : epilogue.drain();
}

template <class C>
GS_DEVICE void run(const WgmmaParams& p) {
  static_assert(sizeof(Shared<C>) == C::shared_bytes && C::threads == (1 + C::consumers) * kWarpGroup);
  extern __shared__ __align__(1024) uint8_t memory[];
  // Passing the address through a shuffle stops the compiler from reading it anew, slowly, in the main loop.
  Shared<C>& shared =
      *static_cast<Shared<C>*>(__cvta_shared_to_generic(uint32_t(warp::uniform(shared_address(memory)))));
  const int warp = warp::index();
  if (warp > 0 && elected()) prepare(p, shared, warp - 1);
  if (warp < 4) {
    if constexpr (C::consumer_registers)
      asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(C::producer_registers));
    warp == 0 ? produce(p, shared) : assist(p, shared, warp);
    if constexpr (Shape<C>::split_k) cluster_wait();
  } else {
    if constexpr (C::consumer_registers)
      asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(C::consumer_registers));
    consume(p, shared, warp / 4 - 1);
  }
}

}  // namespace gemmsmith::wgmma
