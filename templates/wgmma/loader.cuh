// Fills the stages by TMA.
#pragma once

#include "common/launch.cuh"
#include "wgmma/shared.cuh"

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

// One warp runs it, and one of its lanes issues the copies.
template <class C>
class Loader {
  using S = Shape<C>;
  static constexpr bool kClipped = C::groups == Groups::KGrouped;  // the next group's rows must read as zeros
  static constexpr int kHalves = C::gated ? 2 : 1;                 // gate and up

 public:
  GS_DEVICE Loader(const WgmmaParams& p, Shared<C>& shared, uint32_t rank, const Tile& tile)
      : p_(p),
        shared_(shared),
        tile_(tile),
        rank_m_(rank % C::cluster_m),
        rank_n_(rank / C::cluster_m % C::cluster_n),
        x_(C::gather ? 0 : ceil_div(tile.rows, C::x_box), p.problem.m - tile.row, p.x_edge_rows),
        w_(C::tile_cols / C::w_box, p.problem.n - tile.col, p.w_edge_rows) {}

  // With `early`, the first stages get their weights while the kernel before still writes x.
  GS_DEVICE void run(Slot<C::stages>& slot, bool early) {
    const int blocks = ceil_div(tile_.k_size, C::tile_k), ahead = early ? lesser(blocks, C::stages) : 0;
    if (early) {
#pragma unroll 1
      for (int block = 0; block < ahead; ++block)
        if (elected()) load_w(block, block);
      wait_for_previous_kernel();
#pragma unroll 1
      for (int block = 0; block < ahead; ++block, slot.next())
        if (elected()) load_x(block, block);
    }
    // The whole warp loops, which keeps the counters in the uniform registers that TMA takes its arguments from.
#pragma unroll 1
    for (int block = ahead; block < blocks; ++block, slot.next()) {
      shared_.stage_ring.wait_empty(slot);
      if (elected()) {
        load_w(block, slot.index);
        load_x(block, slot.index);
      }
    }
  }

 private:
  // A map counts units of `PerUnit` elements: that of weights under 8 bits counts bytes.
  template <bool KMajor, int PerUnit = 1>
  GS_DEVICE int3 coordinates(int block, int row, int group) const {
    const int k = uint32_t(tile_.k_begin) / PerUnit + block * (C::tile_k / PerUnit);
    if constexpr (kClipped) {
      const int valid = lesser(tile_.k_size - block * C::tile_k, C::tile_k);
      return {row, kClip - valid, k + valid};
    }
    return KMajor ? int3{k, row, group} : int3{row, k, group};
  }

  // Blocks that need the same operand take its boxes in turn and multicast them.
  GS_DEVICE void load_w(int block, int stage) {
    Barrier& full = shared_.stage_ring.full[stage];
    full.arrive_expecting(w_.rows * kHalves * S::w_row_bytes + x_.rows * S::x_planes * kRowBytes);
    const uint16_t sharers = ((1 << C::cluster_m) - 1) << rank_n_ * C::cluster_m;
#pragma unroll
    for (int first = 0; first < C::tile_n / C::w_box; first += C::cluster_m) {
      const int box = first + rank_m_;
      if (box >= w_.count * kHalves) break;
      // Gate and up rows alternate by slab, so that one thread holds both halves of an output.
      const TensorMap& map = C::gated ? (box % 2 ? p_.up : p_.w) : box == w_.edge ? p_.w_edge : p_.w;
      const int3 at = coordinates<C::w_k_major, greater(8 / kBits<C::w_type>, 1)>(
          block, tile_.col + box / kHalves * C::w_box, tile_.group);
      const uint32_t to = shared_.stage(stage) + S::w_offset + box * C::w_box * S::w_row_bytes;
      load_box<kClipped, (C::cluster_m > 1)>(map, at, {to, full.address(), sharers}, p_.w_policy);
    }
  }

  GS_DEVICE void load_x(int block, int stage) {
    constexpr int kFirstRow = ((1 << S::cluster) - 1) / ((1 << C::cluster_m) - 1);  // every cluster_m-th rank
    const uint16_t sharers = kFirstRow << rank_m_;
    const int group = C::groups == Groups::Padded ? tile_.group : 0;
#pragma unroll
    for (int first = 0; first < C::tile_m / C::x_box; first += C::cluster_n) {
      const int box = first + rank_n_;
      if (box >= x_.count) break;
      int3 at = coordinates<C::x_k_major>(block, tile_.row + box * C::x_box, group);
      uint32_t to = shared_.stage(stage) + S::x_offset + box * C::x_box * kRowBytes;
#pragma unroll
      for (int plane = 0; plane < S::x_planes; ++plane, at.x += C::tile_k / S::x_planes, to += S::plane_bytes)
        load_box<kClipped, (C::cluster_n > 1)>(box == x_.edge ? p_.x_edge : p_.x, at,
                                               {to, shared_.stage_ring.full[stage].address(), sharers}, kEvictNormal);
    }
  }

  const WgmmaParams& p_;
  Shared<C>& shared_;
  const Tile& tile_;
  const int rank_m_, rank_n_;
  const Boxes<C::x_box> x_;
  const Boxes<C::w_box> w_;
};

}  // namespace gemmsmith::wgmma
