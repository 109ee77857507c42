// The persistent, warp-specialised Hopper GEMM. config.h defines its constants and its terms, and roles.cuh its warps.
#pragma once

#include "wgmma/copy_loader.cuh"
#include "wgmma/float_epilogue.cuh"
#include "wgmma/gradient_epilogue.cuh"
#include "wgmma/gradient_warps.cuh"
#include "wgmma/mainloop.cuh"
#include "wgmma/quantizing_epilogue.cuh"
#include "wgmma/scale_bias.cuh"
#include "wgmma/split_k.cuh"
#include "wgmma/tma_epilogue.cuh"
#include "wgmma/tma_loader.cuh"
#include "wgmma/unit_source.cuh"

namespace gemmsmith::wgmma {

// Prefetches the tensor maps and initialises the barriers. The workers are one thread of every warp but kTmaWarp.
template <class C>
GS_DEVICE void set_up(const WgmmaParams& p, SharedStorage<C>& shared, int worker) {
  using T = Traits<C>;
  using A = Arrivals<C>;
  constexpr int kWorkers = C::threads / kWarp - 1;
  // The first workers have small jobs of their own, so the two long pipelines are dealt out from the last.
  constexpr int kMapsWorker = 0, kScaleBiasWorker = 1, kRestWorker = 2;
  if (worker == kMapsWorker && p.problem.k > 0) {
    if constexpr (!T::gathers_w) prefetch(p.w);
    if constexpr (!T::gathers_x) prefetch(p.x);
    if constexpr (C::gated) prefetch(p.up);
  }
  if (worker == kRestWorker && p.x_edge_rows) prefetch(p.x_edge);
  if (worker == kRestWorker && p.w_edge_rows) prefetch(p.w_edge);
  shared.operand_pipeline.init(A::stage_full, A::stage_empty, kWorkers - 1 - worker, kWorkers);
  shared.tile_pipeline.init(A::tile_full, A::tile_empty, kWorkers - 1 - worker, kWorkers);
  if (worker == kScaleBiasWorker) shared.scale_bias_pipeline.init(A::scale_bias_full, A::scale_bias_empty, 0, 1);
  if (worker == kRestWorker && T::pingpong) shared.order[0].init(A::order), shared.order[1].init(A::order);
  if (worker == kRestWorker && T::split_k) shared.inbox_full().init(A::inbox_full);
  if (worker == kRestWorker && T::differentiates)
    shared.tile_stored().init(A::tile_stored), shared.tile_taken().init(A::tile_taken);
  if (worker == kScaleBiasWorker && C::dynamic) UnitSource<C>::init(shared.mailbox());
  fence_barrier_init();
}

// Every thread calls it once, after which the barriers are ready. A split-K block needs those of its cluster only
// after its main loop, and waits there.
template <class C>
GS_DEVICE void sync_after_set_up() {
  if constexpr (Traits<C>::cluster > 1 || Traits<C>::split_k) cluster_arrive();
  Traits<C>::cluster > 1 ? cluster_wait() : named_barrier_sync(kBlockBarrier, C::threads);
}

template <class C>
GS_DEVICE void run_tma_warp(const WgmmaParams& p, SharedStorage<C>& shared) {
  using T = Traits<C>;
  const uint32_t rank = T::cluster > 1 || T::split_k ? cluster_rank() : 0;
  Scheduler<C> scheduler;
  UnitSource<C> units(p, shared, rank);
  PipelineState<C::stages> operand_state;
  PipelineState<kTileStages> tile_state;
  if (!p.early_weights) wait_for_previous_kernel();
  const uint32_t first = T::split_k ? cluster_index() : blockIdx.x / T::cluster;
#pragma unroll 1
  for (uint32_t unit = first;; unit = units.after(unit), tile_state.advance()) {
    Tile tile = {0, 0, -1, 0, 0, 0};
    if (!T::split_k || unit == first) tile = scheduler.find(p.problem, p.band_strips, p.band_columns, unit, rank);
    if constexpr (T::split_k) scheduler.split(tile, rank, p.splits);
    if (unit == first) sync_after_set_up<C>();  // only now, so that finding the first tile overlaps the set-up

    shared.tile_pipeline.wait_empty(tile_state);
    if (elect_one()) {
      shared.tiles[tile_state.index] = tile;
      shared.tile_pipeline.full[tile_state.index].arrive();
    }
    if (tile.rows < 0) break;
    units.expect();
    TmaLoader<C>(p, shared, rank, tile).run(operand_state, p.early_weights && unit == first);
  }
  // A block must outlive the arrivals that the rest of its cluster sends to it.
  if constexpr (T::cluster > 1)
    for (int i = 0; i < C::stages; ++i, operand_state.advance()) shared.operand_pipeline.wait_empty(operand_state);
}

template <class C>
GS_DEVICE void run_other_producer_warp(const WgmmaParams& p, SharedStorage<C>& shared, int warp) {
  sync_after_set_up<C>();
  if (warp == kFirstCopyWarp && p.tma_store && elect_one()) prefetch(p.out);
  if (Traits<C>::gathers_rows && warp == kScaleBiasWarp && elect_one()) prefetch_share(p.prefetch, 0, blockIdx.x);
  wait_for_previous_kernel();
  start_next_kernel();
  if (warp == kScaleBiasWarp) return load_scales_and_bias(p, shared);
  if constexpr (Traits<C>::copies) copy_into_stages(p, shared, threadIdx.x - kFirstCopyWarp * kWarp);
  const int worker = kCopyWarps * blockIdx.x + warp - kFirstCopyWarp, workers = kCopyWarps * gridDim.x;
  if (C::scatters && p.scatter.tokens) return clear_unreached(p.problem, p.scatter, worker, workers);
  if (C::clears_rest && p.problem.out.zero_rest) clear_rest<C::groups>(p.problem, worker, workers);
}

template <class C>
using EpilogueOf =
    std::conditional_t<C::epilogue == Epilogue::Store, TmaEpilogue<C>,
                       std::conditional_t<Traits<C>::differentiates, GradientEpilogue<C>, QuantizingEpilogue<C>>>;

template <class C>
GS_DEVICE void run_consumer(const WgmmaParams& p, SharedStorage<C>& shared, int consumer) {
  using T = Traits<C>;
  sync_after_set_up<C>();
  wait_for_previous_kernel();  // a tile can be announced early, and some main loops load x's scales themselves
  const int first_atom = T::pingpong ? 0 : consumer * T::atoms;
  MainLoop<C> loop(p, shared, first_atom);
  EpilogueOf<C> epilogue(p, shared, consumer, first_atom);
  PipelineState<kTileStages> tile_state;
  PipelineState<C::scale_bias_stages> scale_bias_state;
  typename T::Accumulators acc;
#pragma unroll 1
  for (Tile tile; (tile = shared.next_tile(tile_state)).rows >= 0; scale_bias_state.advance()) {
    if constexpr (T::pingpong) {
      // Tiles alternate between the consumers, as they do between the two stages of scales and bias.
      if (scale_bias_state.index != consumer) {
        loop.skip(tile);
        continue;
      }
      shared.order[consumer].wait(scale_bias_state.phase ^ (consumer == 0));
    }
    loop.run(acc, tile, [&] {
      if (T::pingpong && warp::lane() == 0) shared.order[1 - consumer].arrive();
    });

    shared.scale_bias_pipeline.wait_full(scale_bias_state);
    const ScaleBias<C>& scale_bias = shared.scale_bias[scale_bias_state.index];
    if constexpr (T::split_k) {
      return reduce_cluster(p, shared, acc, tile, scale_bias, first_atom);
    } else if (C::epilogue != Epilogue::Store || kActivates<typename C::EpilogueOp> || p.tma_store) {
      epilogue.run(acc, tile, scale_bias);
    } else {
      store_without_tma(p.problem, shared, acc, tile, scale_bias, consumer, first_atom);
    }
    shared.scale_bias_pipeline.empty[scale_bias_state.index].arrive_as_warp();
  }
  T::split_k ? cluster_wait() : epilogue.drain();
}

template <IsConfig C>
GS_DEVICE void run(const WgmmaParams& p) {
  static_assert(sizeof(SharedStorage<C>) == C::shared_bytes);
  extern __shared__ __align__(1024) uint8_t memory[];
  // Passing the address through a shuffle stops the compiler from reading it anew, slowly, in the main loop.
  SharedStorage<C>& shared =
      *static_cast<SharedStorage<C>*>(__cvta_shared_to_generic(uint32_t(warp::uniform(shared_address(memory)))));
  const int warp = warp::index();
  if (warp > kTmaWarp && elect_one()) set_up(p, shared, warp - 1);
  if (warp < kFirstConsumerWarp) {
    if constexpr (C::consumer_registers)
      asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(C::producer_registers));
    warp == kTmaWarp ? run_tma_warp(p, shared) : run_other_producer_warp(p, shared, warp);
    if constexpr (Traits<C>::split_k) cluster_wait();
  } else if (Traits<C>::differentiates && warp >= kFirstConsumerWarp + C::consumers * kWarpsPerGroup) {
    if constexpr (Traits<C>::differentiates) {
      asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(C::gradient_registers));
      sync_after_set_up<C>();
      wait_for_previous_kernel();
      differentiate_tiles(p.hidden_gradient, shared);
    }
  } else {
    if constexpr (C::consumer_registers)
      asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(C::consumer_registers));
    run_consumer(p, shared, warp / kWarpsPerGroup - 1);
  }
}

}  // namespace gemmsmith::wgmma
