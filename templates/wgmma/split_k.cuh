// The epilogue of a split-K cluster. Each block owns a share of the tile's rows: it receives the other blocks' partial
// sums of them, adds those in the order of ranks, and stores.
#pragma once

#include "wgmma/float_epilogue.cuh"
#include "wgmma/tma.cuh"

namespace gemmsmith::wgmma {

// Integer sums travel as the bits of floats, and stay exact.
GS_DEVICE void add(float& sum, float part) { sum += part; }
GS_DEVICE void add(int32_t& sum, float part) { sum += __float_as_int(part); }

template <class C>
GS_DEVICE void reduce_cluster(const WgmmaParams& p, SharedStorage<C>& shared,
                              const typename Traits<C>::Accumulators& acc, const Tile& tile,
                              const ScaleBias<C>& scale_bias, int first_atom) {
  using T = Traits<C>;
  constexpr uint32_t kThreads = C::consumers * kWarpGroup, kQuads = C::tile_n / 4, kPitch = T::partial_pitch;
  constexpr uint32_t kPerA = C::swap ? 4 : kPitch, kPerB = C::swap ? kPitch : 4;  // bytes, for each row of A and of B
  const uint32_t outbox = shared.stage(0), inbox = shared.epilogue_buffers(0), thread = threadIdx.x - kWarpGroup;
  const int rank = cluster_rank(), share = ceil_div(tile.rows, p.splits);
  const auto rows_of = [&](int owner) { return clamp(tile.rows - owner * share, 0, share); };
  Barrier& inbox_full = shared.inbox_full();

  named_barrier_sync(kFirstConsumerBarrier, kThreads);  // no warp reads the stages any more
  const uint32_t first = outbox + (first_atom * kAtomRows + fragment_row()) * kPerA + fragment_col() * kPerB;
#pragma unroll
  for (int atom = 0; atom < T::atoms; ++atom)
#pragma unroll
    for (int i = 0; i < T::b_rows / 2; ++i)
      store_shared(first + (atom * kAtomRows + i % 4 / 2 * 8) * kPerA + (i / 4 * 8 + i % 2) * kPerB, acc[atom][i]);
  fence_async_proxy();
  cluster_wait();  // every block's barriers are ready
  named_barrier_sync(kFirstConsumerBarrier, kThreads);

  const int warp = warp::index() - kFirstConsumerWarp;
  if (elect_one()) {
#pragma unroll 1
    for (int owner = warp; owner < p.splits; owner += kThreads / kWarp)
      if (owner != rank && rows_of(owner))
        send_to_block(owner, inbox + rank * share * kPitch, outbox + owner * share * kPitch, rows_of(owner) * kPitch,
                      inbox_full);
    if (warp == 0) inbox_full.arrive_expecting((p.splits - 1) * rows_of(rank) * kPitch);
  }
  inbox_full.wait(0);
  cluster_arrive();

  const int begin = rank * share, col = thread % kQuads * 4;
  if (thread < kThreads / kQuads * kQuads)
    store_rows(p.problem, tile, scale_bias, begin + thread / kQuads, begin + rows_of(rank), kThreads / kQuads, col,
               [&](int row) {
                 typename T::Accumulator total[4] = {};
#pragma unroll 2
                 for (int source = 0; source < p.splits; ++source) {
                   const uint32_t from = source == rank ? outbox : inbox + (source - rank) * share * kPitch;
                   const float4 part = load_shared(from + row * kPitch + col * 4);
                   add(total[0], part.x), add(total[1], part.y), add(total[2], part.z), add(total[3], part.w);
                 }
                 return float4{float(total[0]), float(total[1]), float(total[2]), float(total[3])};
               });
  cluster_wait();  // a block must stay until its outbox has been read
}

}  // namespace gemmsmith::wgmma
