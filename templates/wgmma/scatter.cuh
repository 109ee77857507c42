// Where each token has one expert, the second GEMM writes the layer's result itself, with the bits that combine gives.
#pragma once

#include "common/output.cuh"
#include "wgmma/subtile.cuh"

namespace gemmsmith::wgmma {

// Takes a subtile from shared memory to its tokens' rows. Each warp of a consumer has 16 of its rows.
class Scatterer {
 public:
  // Make it before the subtile is computed, which hides the loads.
  GS_DEVICE Scatterer(const Scatter& s, const Tile& tile, int first_row) {
    const int row = first_row + warp_in_group() * 16 + warp::lane() % 16;
    if (!s.tokens || row >= tile.rows) return;
    token_ = s.tokens[tile.row + row];
    if (s.weights) weight_ = s.weights[tile.row + row];
  }

  // The buffer has `Rows` rows.
  template <Type type, uint32_t Rows>
  GS_DEVICE void store(const Problem& p, uint32_t buffer, int first_col) const {
    const int piece = warp::lane() % 8, col = first_col + 8 * piece;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int row = 4 * i + warp::lane() / 8, token = warp::shuffle(token_, row);
      const float weight = warp::shuffle(weight_, row);
      const auto weigh = [&](uint32_t bits) {
        return pack<type>(fmaf(weight, unpack<type>(bits, 0), 0.f), fmaf(weight, unpack<type>(bits, 1), 0.f));
      };
      const uint4 pairs = load_piece(buffer, warp_in_group() * 16 % Rows + row, piece);
      const uint4 result = {weigh(pairs.x), weigh(pairs.y), weigh(pairs.z), weigh(pairs.w)};
      if (token >= 0 && col < p.n)
        *reinterpret_cast<uint4*>(static_cast<uint16_t*>(p.out.data) + token * p.out.row_stride + col) = result;
    }
  }

 private:
  int token_ = -1;
  float weight_ = 1.f;
};

// Warps 0 to `workers` - 1 share the work. Each lane looks at one of its warp's next tokens.
GS_DEVICE void clear_unreached(const Problem& p, const Scatter& s, int worker, int workers) {
  const int valid = read_count(s.valid, 0, p.m);
#pragma unroll 1
  for (int64_t first = worker; first < p.m; first += kWarp * workers) {
    const int64_t own = first + warp::lane() * workers;
    const bool unreached = own < valid ? s.positions[own] < 0 : own < p.m && p.out.zero_rest;
#pragma unroll 1
    for (warp::Mask left = warp::ballot(unreached); left; left &= left - 1) {
      const int64_t begin = (first + warp::first_lane(left) * workers) * p.out.row_stride;
      clear(p.out.data, begin, begin + p.n, warp::lane(), kWarp);
    }
  }
}

}  // namespace gemmsmith::wgmma
