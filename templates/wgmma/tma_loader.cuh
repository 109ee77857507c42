// Fills the stages by TMA.
#pragma once

#include "common/launch.cuh"
#include "wgmma/storage.cuh"
#include "wgmma/tma.cuh"

namespace gemmsmith::wgmma {

// The boxes of one operand that a tile loads. TMA takes over three times as long to fill a row beyond the tensor with
// zeros as to load one, so such rows keep their stale bytes, which reach only results that are never stored. A box
// across the tensor's end comes through a second map, whose box is just `edge_rows` high.
template <int BoxRows>
struct Boxes {
  int count, edge, rows;  // `edge` is the index of that box, if there is one

  GS_DEVICE Boxes(int wanted, int rows_left, int edge_rows) {
    const int rest = greater(rows_left, 0) % BoxRows, whole = greater(rows_left, 0) / BoxRows;
    const bool has_edge = whole < wanted && rest > 0 && rest <= edge_rows;
    count = lesser(wanted, whole + (rest > 0));
    edge = has_edge ? whole : -1;
    rows = count * BoxRows - (has_edge ? BoxRows - edge_rows : 0);
  }
};

// kTmaWarp runs it, and one of its lanes issues the copies.
template <class C>
class TmaLoader {
  using T = Traits<C>;
  static constexpr bool kClipped = T::k_grouped && !T::blocked;  // the next group's rows must read as zeros
  static constexpr int kHalves = C::gated ? 2 : 1;               // gate and up

 public:
  GS_DEVICE TmaLoader(const WgmmaParams& p, SharedStorage<C>& shared, uint32_t rank, const Tile& tile)
      : p_(p),
        shared_(shared),
        tile_(tile),
        rank_m_(rank % C::cluster_m),
        rank_n_(rank / C::cluster_m % C::cluster_n),
        x_(T::gathers_x ? 0 : ceil_div(tile.rows, C::x_box), p.problem.m - tile.row, p.x_edge_rows),
        w_(T::gathers_w ? 0 : C::tile_cols / C::w_box, p.problem.n - tile.col, p.w_edge_rows) {}

  // With `early`, the first stages get their weights while the kernel before still writes x.
  GS_DEVICE void run(PipelineState<C::stages>& state, bool early) {
    const int k_tiles = ceil_div(tile_.k_size, C::tile_k), ahead = early ? lesser(k_tiles, C::stages) : 0;
    if (early) {
#pragma unroll 1
      for (int k_tile = 0; k_tile < ahead; ++k_tile)
        if (elect_one()) load_w(k_tile, k_tile);
      wait_for_previous_kernel();
#pragma unroll 1
      for (int k_tile = 0; k_tile < ahead; ++k_tile, state.advance())
        if (elect_one()) load_x(k_tile, k_tile);
    }
    // The whole warp loops, which keeps the counters in the uniform registers that TMA takes its arguments from.
#pragma unroll 1
    for (int k_tile = ahead; k_tile < k_tiles; ++k_tile, state.advance()) {
      shared_.operand_pipeline.wait_empty(state);
      if (elect_one()) {
        load_w(k_tile, state.index);
        load_x(k_tile, state.index);
      }
    }
  }

 private:
  // A map counts units of `PerUnit` elements: that of weights under 8 bits counts bytes.
  template <bool KMajor, int PerUnit = 1>
  GS_DEVICE int3 coordinates(int k_tile, int row, int group) const {
    const int k = uint32_t(tile_.k_begin) / PerUnit + k_tile * (C::tile_k / PerUnit);
    if constexpr (T::blocked) return {0, row, int(uint32_t(k) / C::tile_k)};
    if constexpr (kClipped) {
      const int valid = lesser(tile_.k_size - k_tile * C::tile_k, C::tile_k);
      return {row, kClip - valid, k + valid};
    }
    return KMajor ? int3{k, row, group} : int3{row, k, group};
  }

  // Blocks that need the same operand take its boxes in turn and multicast them.
  GS_DEVICE void load_w(int k_tile, int stage) {
    Barrier& full = shared_.operand_pipeline.full[stage];
    full.arrive_expecting(w_.rows * kHalves * T::w_row_bytes + x_.rows * T::x_spans * kSpanBytes);
    const uint16_t sharers = ((1 << C::cluster_m) - 1) << rank_n_ * C::cluster_m;
#pragma unroll
    for (int first = 0; first < C::tile_n / C::w_box; first += C::cluster_m) {
      const int box = first + rank_m_;
      if (box >= w_.count * kHalves) break;
      // Gate and up rows alternate by box, so that one thread holds both halves of an output.
      const TensorMap& map = C::gated ? (box % 2 ? p_.up : p_.w) : box == w_.edge ? p_.w_edge : p_.w;
      const int3 at = coordinates<C::w_k_major, greater(8 / kBits<C::w_type>, 1)>(
          k_tile, tile_.col + box / kHalves * C::w_box, tile_.group);
      const uint32_t to = shared_.stage(stage) + T::w_offset + box * C::w_box * T::w_row_bytes;
      load_box<kClipped, (C::cluster_m > 1)>(map, at, {to, full.address(), sharers}, p_.w_policy);
    }
  }

  GS_DEVICE void load_x(int k_tile, int stage) {
    constexpr int kFirstRow = ((1 << T::cluster) - 1) / ((1 << C::cluster_m) - 1);  // every cluster_m-th rank
    const uint16_t sharers = kFirstRow << rank_m_;
    const int group = C::groups == Groups::Padded ? tile_.group : 0;
#pragma unroll
    for (int first = 0; first < C::tile_m / C::x_box; first += C::cluster_n) {
      const int box = first + rank_n_;
      if (box >= x_.count) break;
      int3 at = coordinates<C::x_k_major>(k_tile, tile_.row + box * C::x_box, group);
      uint32_t to = shared_.stage(stage) + T::x_offset + box * C::x_box * kSpanBytes;
#pragma unroll
      for (int span = 0; span < T::x_spans; ++span, at.x += C::tile_k / T::x_spans, to += T::x_span_stride)
        load_box<kClipped, (C::cluster_n > 1)>(box == x_.edge ? p_.x_edge : p_.x, at,
                                               {to, shared_.operand_pipeline.full[stage].address(), sharers},
                                               kEvictNormal);
    }
  }

  const WgmmaParams& p_;
  SharedStorage<C>& shared_;
  const Tile& tile_;
  const int rank_m_, rank_n_;
  const Boxes<C::x_box> x_;
  const Boxes<C::w_box> w_;
};

}  // namespace gemmsmith::wgmma
