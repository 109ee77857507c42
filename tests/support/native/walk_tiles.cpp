// Runs the kernels' own tile scheduler on the host. The test writes configs.h from the manifest.
#include "common/warp.cuh"  // the stand-in, which must define the device keywords first
// The code under test.
#include "common/scheduler.h"

using namespace gemmsmith;

// Records the tiles of all blocks of a persistent grid, or of a split-K one if `splits` is not zero.
template <class C>
int walk(const Problem& p, int band_strips, int band_columns, int clusters, int splits, Tile* tiles, int capacity) {
  const int size = splits ? splits : C::cluster_m * C::cluster_n;
  int count = 0;
  for (int block = 0; block < clusters * size; ++block) {
    const bool together = warp::run([&] {
      Scheduler<C> scheduler;
      for (int unit = block / size;; unit += clusters) {
        Tile tile = scheduler.find(p, band_strips, band_columns, unit, block % size);
        if (tile.rows < 0) break;
        if (splits) scheduler.split(tile, block % size, splits);
        // The lane that speaks varies, because all of them must agree.
        if (warp::lane() == unit % kWarp && count < capacity) tiles[count++] = tile;
        if (splits) break;
      }
    });
    if (!together) return -1;
  }
  return count;
}

#define WALKER(name, Config)                                                                                    \
  extern "C" int name(int m, int n, int k, int groups, const void* counts, bool wide, bool cumulative,          \
                      int band_strips, int band_columns, int clusters, int splits, Tile* tiles, int capacity) { \
    const Problem p = {m, n, k, groups, {counts, 1, wide ? Type::I64 : Type::I32, cumulative}};                 \
    return walk<Config>(p, band_strips, band_columns, clusters, splits, tiles, capacity);                       \
  }

#include "configs.h"
