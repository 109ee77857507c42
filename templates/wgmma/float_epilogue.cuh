// The ways out that pass raw float32 sums through shared memory: to a result that TMA cannot write, and to the other
// blocks of a split-K cluster. A chunk lies there as 64 output rows of 16 quads.
#pragma once

#include "common/output.cuh"
#include "wgmma/epilogue.cuh"

namespace gemmsmith::wgmma {

constexpr int kFloatChunkBytes = 2 * kChunkBytes;

GS_DEVICE uint32_t float_offset(int row, int col) { return (row * kSlab + (col ^ row % 8 * 4)) * 4; }

template <class C>
GS_DEVICE void stage_floats(uint32_t buffer, const float* sums, int chunk) {
#pragma unroll
  for (int i = 0; i < lesser(32, Shape<C>::b_rows / 2 - chunk * 32); ++i) {
    // Steps of 8 rows leave the swizzle as it is, which saves address registers.
    const int a = fragment_row() + i % 4 / 2 * 8, b = fragment_col() + i % 2;
    const uint32_t at = C::swap ? float_offset(b, a) + float_offset(i / 4 * 8, 0) : float_offset(a, b + i / 4 * 8);
    asm volatile("st.shared.f32 [%0], %1;" ::"r"(buffer + at), "f"(sums[chunk * 32 + i]) : "memory");
  }
}

template <class C>
GS_DEVICE void finish_quad(const Problem& p, const Tile& tile, const Factors<C>& f, int row, int col, float4 sum) {
  const float x = f.x_scale[row];
  const float4 w = *reinterpret_cast<const float4*>(f.w_scale + col),
               b = *reinterpret_cast<const float4*>(f.bias + col);
  store(
      p.out, position(p.out, tile.group, tile.row + row, tile.col + col),
      {scaled(sum.x, x, w.x, b.x), scaled(sum.y, x, w.y, b.y), scaled(sum.z, x, w.z, b.z), scaled(sum.w, x, w.w, b.w)},
      p.n - tile.col - col);
}

// Serves any output type and strides, a chunk at a time.
template <class C>
GS_DEVICE void store_anywhere(const Problem& p, Shared<C>& shared, const typename Shape<C>::Sums& sums,
                              const Tile& tile, const Factors<C>& factors, int consumer, int first_slab) {
  using S = Shape<C>;
  const uint32_t buffer = shared.staging(consumer);
  const int cols = lesser(C::tile_n, p.n - tile.col);
#pragma unroll 1
  for (int turn = 0; turn < S::slabs * S::chunks; ++turn) {
    const int a = (first_slab + turn / S::chunks) * kSlab, b = turn % S::chunks * kSlab;
    const int first_row = C::swap ? b : a, first_col = C::swap ? a : b;
    if (first_row >= tile.rows || first_col >= cols) continue;
#pragma unroll
    for (int i = 0; i < S::slabs * S::chunks; ++i)
      if (i == turn) stage_floats<C>(buffer, sums[i / S::chunks], i % S::chunks);
    sync_threads(1 + consumer, kWarpGroup);
    const int col = threadIdx.x % 16 * 4;
    if (first_col + col < cols)
#pragma unroll 1
      for (int row = threadIdx.x % kWarpGroup / 16; row < lesser(kSlab, tile.rows - first_row);
           row += kWarpGroup / 16) {
        float4 sum;
        asm volatile("ld.shared.v4.f32 {%0, %1, %2, %3}, [%4];"
                     : "=f"(sum.x), "=f"(sum.y), "=f"(sum.z), "=f"(sum.w)
                     : "r"(buffer + float_offset(row, col))
                     : "memory");
        finish_quad<C>(p, tile, factors, first_row + row, first_col + col, sum);
      }
    sync_threads(1 + consumer, kWarpGroup);
  }
}

// Each block leaves its partial tile in its own stages, then adds up a share of the outputs in the order of ranks.
template <class C>
GS_DEVICE void reduce_cluster(const WgmmaParams& p, Shared<C>& shared, const typename Shape<C>::Sums& sums,
                              const Tile& tile, const Factors<C>& factors, int first_slab) {
  using S = Shape<C>;
  constexpr int kThreads = C::consumers * kWarpGroup, kQuads = C::tile_n / 4;
  // Remote reads are slow to return, so a thread keeps up to 16 in flight.
  constexpr int kBatch = clamp(C::tile_m * kQuads / kThreads / 4, 1, 4), kRanks = kBatch <= 2 ? 8 : 4;
  const auto chunk_at = [&](int slab, int chunk) {
    return shared.stage(0) + (slab * S::chunks + chunk) * kFloatChunkBytes;
  };

  sync_threads(1, kThreads);
#pragma unroll
  for (int i = 0; i < S::slabs * S::chunks; ++i)
    stage_floats<C>(chunk_at(first_slab + i / S::chunks, i % S::chunks), sums[i / S::chunks], i % S::chunks);
  cluster_arrive();
  const int share = ceil_div(tile.rows, p.splits) * kQuads, cols = p.problem.n - tile.col;
  const int begin = cluster_rank() * share, end = lesser(begin + share, tile.rows * kQuads);
  cluster_wait();

#pragma unroll 1
  for (int first = begin + threadIdx.x - kWarpGroup; first < end; first += kBatch * kThreads) {
    float4 total[kBatch] = {};
#pragma unroll 1
    for (int rank = 0; rank < p.splits; rank += kRanks) {
      float4 parts[kBatch][kRanks] = {};
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int quad = first + i * kThreads, row = quad / kQuads, col = quad % kQuads * 4;
        const uint32_t from = chunk_at((C::swap ? col : row) / kSlab, (C::swap ? row : col) / kSlab) +
                              float_offset(row % kSlab, col % kSlab);
#pragma unroll
        for (int j = 0; j < kRanks; ++j)
          if (quad < end && rank + j < p.splits)
            asm volatile("ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [%4];"
                         : "=f"(parts[i][j].x), "=f"(parts[i][j].y), "=f"(parts[i][j].z), "=f"(parts[i][j].w)
                         : "r"(address_in(rank + j, from))
                         : "memory");
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i)
#pragma unroll
        for (const float4& part : parts[i])
          total[i] = {total[i].x + part.x, total[i].y + part.y, total[i].z + part.z, total[i].w + part.w};
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int quad = first + i * kThreads, col = quad % kQuads * 4;
      if (quad < end && col < cols) finish_quad<C>(p.problem, tile, factors, quad / kQuads, col, total[i]);
    }
  }
  // No block may leave while another still reads its sums.
  cluster_arrive_relaxed();
  cluster_wait();
}

}  // namespace gemmsmith::wgmma
