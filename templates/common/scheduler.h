// Maps a work unit to the output tile that one block computes. It also compiles for the host, where it is tested.
//
// A unit is the cluster_m x cluster_n tiles that one cluster computes together. A strip is a row of tiles across all
// columns of one group's output, as high as a unit. A band is a few strips that are rasterized together, which CUTLASS
// calls a swizzle group.
#pragma once

#include "common/config.h"
#include "common/groups.h"

namespace gemmsmith {

// What the scheduler needs of an instance's constants.
template <class C>
concept IsTiling = requires {
  { C::groups } -> Constant<Groups>;
  { C::tile_m } -> Constant<int>;     // rows of x, and of the result
  { C::tile_cols } -> Constant<int>;  // columns of the result
  { C::tile_k } -> Constant<int>;     // elements of K in a stage
  { C::row_step } -> Constant<int>;   // a tile can narrow to any multiple of this many rows
  { C::cluster_m } -> Constant<int>;  // tiles of a unit along M, which share w
  { C::cluster_n } -> Constant<int>;  // and along N, which share x
};

struct alignas(16) Tile {
  int group;
  int row;
  int rows;  // that are stored: zero in a block that only fills its cluster, negative once the work is done
  int col;
  int k_begin;
  int k_size;
};

template <IsTiling C>
class Scheduler {
 public:
  // A whole warp calls this with rising units. `rank` is the block's place in its cluster.
  GS_DEVICE Tile find(const Problem& p, int band_strips, uint32_t band_columns, uint32_t unit, uint32_t rank) {
    const uint32_t columns = ceil_div(p.n, C::tile_cols * C::cluster_n);
    Group group;
    // Each division delays the first load, and a dense product has only one group to find.
    const bool found = cursor_.seek(p, C::groups == Groups::Dense ? 0 : unit / columns, group);
    if (!found || unit >= (group.first_strip + group.strips) * columns) return {0, 0, -1, 0, 0, 0};

    // Units that run together lie in a band of a few strips, so they share both operands in L2. Each band starts
    // at the columns where the last one ended.
    const uint32_t local = unit - group.first_strip * columns;
    const uint32_t band_index = local / (band_strips * columns), within = local - band_index * band_strips * columns;
    const uint32_t height = lesser<uint32_t>(band_strips, group.strips - band_index * band_strips);

    // A band is walked down band_columns columns at a time, so that consecutive units are also close together.
    const uint32_t first_column = within / (height * band_columns) * band_columns,
                   down = within - first_column * height;
    const uint32_t width = band_columns == 1 ? 1 : lesser(band_columns, columns - first_column);
    const uint32_t strip = band_index * band_strips + down / width, along = first_column + down % width;
    const uint32_t column = band_index % 2 ? columns - 1 - along : along;

    const int rows = kKGrouped ? p.m : group.size;
    const int size = tile_rows(rows, group.strips * C::cluster_m);
    const int offset = (strip * C::cluster_m + rank % C::cluster_m) * size;
    return {
        .group = group.index,
        .row = (kKGrouped ? 0 : group.begin) + offset,
        .rows = clamp(rows - offset, 0, size),
        .col = int(column * C::cluster_n + rank / C::cluster_m % C::cluster_n) * C::tile_cols,
        .k_begin = kKGrouped ? group.begin : 0,
        .k_size = kKGrouped ? group.size : p.k,
    };
  }

  // Narrows a tile to one of `parts` near-equal ranges of whole K tiles.
  GS_DEVICE static void split(Tile& tile, uint32_t part, uint32_t parts) {
    const uint32_t k_tiles = ceil_div(tile.k_size, C::tile_k);
    const int begin = k_tiles * part / parts * C::tile_k, end = k_tiles * (part + 1) / parts * C::tile_k;
    tile.k_begin += begin;
    tile.k_size = greater(lesser(end, tile.k_size) - begin, 0);
  }

 private:
  static constexpr bool kKGrouped = C::groups == Groups::KGrouped;

  // Where a tile can narrow, a group's rows are shared evenly: 300 rows become 160 + 140, not 256 + 44.
  GS_DEVICE static int tile_rows(int rows, int tiles) {
    if constexpr (C::row_step == C::tile_m) return C::tile_m;
    return ceil_div(ceil_div(rows, C::row_step), tiles) * C::row_step;
  }

  GroupCursor<C::groups, C::tile_m * C::cluster_m> cursor_;
};

}  // namespace gemmsmith
