// Cuts groups of rows into blocks, and lists them for the kernels that take a block each.
//
// The list has the first slice of every group, then the second, and so on. An expert's rows are sorted by token, so
// neighbours in the list gather the same tokens, and find them in L2. A warp writes one slice.
#pragma once

#include "block_table/config.h"
#include "block_table/params.h"
#include "common/groups.h"
#include "common/launch.cuh"
#include "common/scales.cuh"

namespace gemmsmith::block_table {

// A running sum over the groups, of which a warp sees kWarp at a time.
struct RunningSum {
  int total = 0;

  // Returns the sum of all values before this lane's.
  GS_DEVICE int add(int value) {
    const int end = total + inclusive_scan(value, [](uint32_t a, uint32_t b) { return a + b; });
    total = warp::shuffle(end, kWarp - 1);
    return end - value;
  }
};

struct Span {
  int begin, end;  // rows
  int origin;      // the row at which its first block would begin, were that whole
  int blocks;

  GS_DEVICE int blocks_before(int slice, int slices) const { return int64_t(blocks) * slice / slices; }
};

// Calls `visit(group, span)` in every lane. A lane past the last group has an empty span.
template <class Visit>
GS_DEVICE void for_each_group(const BlockTableParams& p, Visit visit) {
  const auto combine = [&](uint32_t end, uint32_t count) {
    return p.counts.cumulative ? greater(end, count) : lesser<uint32_t>(end + count, p.rows);
  };
  int rows_seen = 0;
#pragma unroll 1
  for (int first = 0; first < p.groups; first += kWarp) {
    const int group = first + warp::lane(), count = group < p.groups ? read_count(p.counts, group, p.rows) : 0;
    Span span;
    if (p.padded) {
      span.begin = lesser(group, p.groups) * p.rows;
      span.end = span.begin + count;
    } else {
      span.end = combine(rows_seen, inclusive_scan(count, combine));
      const int below = warp::shuffle_up(span.end, 1);
      span.begin = warp::lane() ? below : rows_seen;
      rows_seen = warp::shuffle(span.end, kWarp - 1);
    }
    span.origin = p.on_grid ? span.begin / kScaleBlock * kScaleBlock : span.begin;
    span.blocks = span.begin < span.end ? ceil_div(span.end - span.origin, kScaleBlock) : 0;
    visit(group, span);
  }
}

template <IsConfig C>
GS_DEVICE void run(const BlockTableParams& p) {
  wait_for_previous_kernel();
  const int slice = blockIdx.x * (C::threads / kWarp) + warp::index();
  if (slice >= p.slices) return;

  RunningSum entries, blocks;
  for_each_group(p, [&](int, const Span& span) { entries.add(span.blocks_before(slice, p.slices)); });
  for_each_group(p, [&](int group, const Span& span) {
    const int from = span.blocks_before(slice, p.slices), to = span.blocks_before(slice + 1, p.slices);
    const int first_entry = entries.add(to - from), first_block = blocks.add(span.blocks);
#pragma unroll 1
    for (int i = from; i < to; ++i) {
      const int start = span.origin + i * kScaleBlock, begin = greater(start, span.begin);
      p.table[first_entry + i - from] = {first_block + i, begin, lesser(start + kScaleBlock, span.end) - begin, group};
    }
    if (slice == 0 && group < p.groups) p.padded_sizes[group] = span.blocks * kScaleBlock;
  });
#pragma unroll 1
  for (int i = blocks.total + slice * kWarp + warp::lane(); i < p.entries; i += p.slices * kWarp) p.table[i] = {};
}

}  // namespace gemmsmith::block_table
