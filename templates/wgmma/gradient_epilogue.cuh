// Epilogue::HiddenGradient. It moves five times the bytes of a plain epilogue, and would leave the tensor cores idle
// for up to half of the time. So the consumers only store their tile, and go on. The warps of gradient_warps.cuh read
// it back from L2 while the next is multiplied, and write the weighted hidden rows over it.
#pragma once

#include "wgmma/subtile.cuh"

namespace gemmsmith::wgmma {

// A consumer's threads store the tile themselves, since TMA's writes would have to be awaited.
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
        const uint32_t buffer = shared_.epilogue_buffers(consumer_) + buffer_.index * Traits<C>::subtile_bytes;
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

}  // namespace gemmsmith::wgmma
