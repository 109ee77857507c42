// The way out of a split-K cluster. Each block owns a share of the tile's rows: it receives the other blocks' partial
// sums of them, adds those in the order of ranks, and stores.
#pragma once

#include "wgmma/float_epilogue.cuh"

namespace gemmsmith::wgmma {

// Integer sums travel as the bits of floats, and stay exact.
GS_DEVICE void add(float& sum, float part) { sum += part; }
GS_DEVICE void add(int32_t& sum, float part) { sum += __float_as_int(part); }

template <class C>
GS_DEVICE void reduce_cluster(const WgmmaParams& p, Shared<C>& shared, const typename Shape<C>::Sums& sums,
                              const Tile& tile, const Factors<C>& factors, int first_slab) {
  using S = Shape<C>;
  constexpr uint32_t kThreads = C::consumers * kWarpGroup, kQuads = C::tile_n / 4, kPitch = S::partial_pitch;
  constexpr uint32_t kPerA = C::swap ? 4 : kPitch, kPerB = C::swap ? kPitch : 4;
  const uint32_t outbox = shared.stage(0), inbox = shared.staging(0), thread = threadIdx.x - kWarpGroup;
  const int rank = cluster_rank(), share = ceil_div(tile.rows, p.splits);
  const auto rows_of = [&](int owner) { return clamp(tile.rows - owner * share, 0, share); };
  Barrier& arrived = shared.turn[0];

  sync_threads(1, kThreads);  // no warp reads the stages any more
  const uint32_t first = outbox + (first_slab * kSlab + fragment_row()) * kPerA + fragment_col() * kPerB;
#pragma unroll
  for (int slab = 0; slab < S::slabs; ++slab)
#pragma unroll
    for (int i = 0; i < S::b_rows / 2; ++i)
      store_shared(first + (slab * kSlab + i % 4 / 2 * 8) * kPerA + (i / 4 * 8 + i % 2) * kPerB, sums[slab][i]);
  fence_async();
  cluster_wait();  // every block's barriers are ready
  sync_threads(1, kThreads);

  const int warp = warp::index() - 4;
  if (elected()) {
#pragma unroll 1
    for (int owner = warp; owner < p.splits; owner += kThreads / kWarp)
      if (owner != rank && rows_of(owner))
        send_to_block(owner, inbox + rank * share * kPitch, outbox + owner * share * kPitch, rows_of(owner) * kPitch,
                      arrived);
    if (warp == 0) arrived.arrive_expecting((p.splits - 1) * rows_of(rank) * kPitch);
  }
  arrived.wait(0);
  cluster_arrive();

  const int begin = rank * share, col = thread % kQuads * 4;
  if (thread < kThreads / kQuads * kQuads)
    finish_rows(p.problem, tile, factors, begin + thread / kQuads, begin + rows_of(rank), kThreads / kQuads, col,
                [&](int row) {
                  typename S::Sum total[4] = {};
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
