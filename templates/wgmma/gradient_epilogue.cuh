// Epilogue::HiddenGradient. It moves five times the bytes of a plain epilogue, and would leave the tensor cores idle
// for up to half of the time. So the consumers only store their tile, and go on. The gradient warps read it back from
// L2 while the next is multiplied, and write the weighted hidden rows over it.
#pragma once

#include "hidden_gradient/pack.cuh"
#include "wgmma/subtile.cuh"

namespace gemmsmith::wgmma {

// A consumer's part. Its threads store the tile themselves, since TMA's writes would have to be awaited.
template <class C>
class GradientEpilogue {
  using T = Traits<C>;
  static_assert(C::swap && !T::pingpong && C::tile_m % kSubtile == 0);

 public:
  GS_DEVICE GradientEpilogue(const WgmmaParams& p, SharedStorage<C>& shared, int consumer, int first_atom)
      : p_(p), shared_(shared), consumer_(consumer), first_atom_(first_atom) {}

  GS_DEVICE void run(const typename T::Accumulators& acc, const Tile& tile, const ScaleBias<C>&) {
#pragma unroll
    for (int atom = 0; atom < T::atoms; ++atom)
#pragma unroll
      for (int subtile = 0; subtile < T::subtiles; ++subtile) {
        if (subtile * kSubtile >= tile.rows) break;
        const uint32_t buffer = shared_.epilogue_buffers(consumer_) + buffer_.index * kSubtileBytes;
        float4 values[8];
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          const float* own = acc[atom] + 32 * subtile + 4 * i;
          values[i] = {own[0], own[1], own[2], own[3]};
        }
        subtile_to_shared<C, C::x_type>(buffer, values, 8, false);
        sync_consumer(consumer_);
        store(buffer, tile, subtile * kSubtile, tile.col + (first_atom_ + atom) * kAtomRows);
        buffer_.advance();
      }
    shared_.tile_taken().wait(phase_ ^= 1);
    shared_.tile_stored().arrive_as_warp();
  }

  GS_DEVICE void drain() {}

 private:
  GS_DEVICE void store(uint32_t buffer, const Tile& tile, int first_row, int first_col) const {
    const Output& out = p_.hidden_gradient.d_hidden;
    const int piece = threadIdx.x % 8, col = first_col + 8 * piece;
#pragma unroll
    for (int row = threadIdx.x % kWarpGroup / 8, i = 0; i < 4; ++i, row += kSubtile / 4) {
      const uint4 values = load_piece(buffer, row, piece);
      if (first_row + row < tile.rows && col < p_.problem.n)
        *reinterpret_cast<uint4*>(static_cast<uint16_t*>(out.data) + (tile.row + first_row + row) * out.row_stride +
                                  col) = values;
    }
  }

  const WgmmaParams& p_;
  SharedStorage<C>& shared_;
  const int consumer_, first_atom_;
  PipelineState<C::store_buffers> buffer_;
  uint32_t phase_ = 0;
};

// One gradient thread's part of a tile: eight columns, in every kRowStep-th row.
template <class C>
class GradientRows {
  static constexpr int kLanesPerRow = C::tile_cols / rows::kPack, kRowStep = kWarpGroup / kLanesPerRow;
  static constexpr int kPrefetchSteps = 4;  // that memory's latency takes

 public:
  GS_DEVICE GradientRows(const WgmmaParams& p, const Tile& tile)
      : p_(p.hidden_gradient),
        first_(tile.row),
        end_(tile.row + tile.rows),
        own_(threadIdx.x % kWarpGroup / kLanesPerRow),
        col_(tile.col + threadIdx.x % kLanesPerRow * rows::kPack) {
#pragma unroll
    for (int i = 0; i < kPrefetchSteps; ++i) prefetch(first_ + own_ + i * kRowStep);
  }

  GS_DEVICE void run() const {
    Row next = load(first_ + own_);
#pragma unroll 1
    for (int first = first_; first < end_; first += kRowStep) {
      const int row = first + own_;
      const Row current = next;
      next = load(row + kRowStep);
      prefetch(row + kPrefetchSteps * kRowStep);
      float d_weight = 0.f;
      if (row < end_)
        d_weight = hidden_gradient::differentiate<true>(p_, C::x_type, row, col_, current.inputs, current.weight);
#pragma unroll
      for (int bit = 1; bit < kLanesPerRow; bit *= 2) d_weight += warp::shuffle_xor(d_weight, bit);
      if (row < end_ && col_ % C::tile_cols == 0) p_.d_weights[int64_t(col_ / C::tile_cols) * p_.rows + row] = d_weight;
    }
  }

 private:
  struct Row {
    hidden_gradient::Inputs inputs;
    float weight;
  };

  GS_DEVICE Row load(int row) const {
    const auto* weights = static_cast<const float*>(p_.weights.data);
    return {hidden_gradient::load_inputs<true>(p_, row, col_, row < end_), weights && row < end_ ? weights[row] : 1.f};
  }

  GS_DEVICE void prefetch(int row) const {
    const hidden_gradient::PackPair pair(p_, col_);
    const auto* from = static_cast<const uint16_t*>(p_.preactivation.data) + row * p_.preactivation.row_stride;
#pragma unroll
    for (int i = 0; i < 2; ++i)
      if (row < end_ && pair.col[i] < pair.end[i]) asm volatile("prefetch.global.L2 [%0];" ::"l"(from + pair.col[i]));
  }

  const HiddenGradientParams& p_;
  const int first_, end_, own_, col_;
};

template <class C>
GS_DEVICE void differentiate_tiles(const WgmmaParams& p, SharedStorage<C>& shared) {
  static_assert(C::cluster_n == 1, "every tile must have columns");
  PipelineState<kTileStages> tile_state;
  uint32_t phase = 0;
#pragma unroll 1
  for (Tile tile; (tile = shared.next_tile(tile_state)).rows >= 0; phase ^= 1) {
    const GradientRows<C> rows(p, tile);
    shared.tile_stored().wait(phase);
    shared.tile_taken().arrive_as_warp();
    rows.run();
  }
}

}  // namespace gemmsmith::wgmma
