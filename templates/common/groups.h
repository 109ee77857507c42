// Finds groups from their counts with no table and no set-up kernel: a warp scans a window of counts in registers.
#pragma once

#include "common/warp.cuh"

namespace gemmsmith {

// common/scheduler.h defines a strip. They are numbered through all groups.
struct Group {
  int index;
  int begin;  // where its rows start, if groups are stacked
  int size;
  int first_strip;
  int strips;
};

template <class Op>
GS_DEVICE uint32_t inclusive_scan(uint32_t value, Op op) {
#pragma unroll
  for (int distance = 1; distance < kWarp; distance *= 2) {
    const uint32_t below = warp::shuffle_up(value, distance);
    if (warp::lane() >= distance) value = op(below, value);
  }
  return value;
}

// A whole warp calls each method, with the same arguments.
template <Groups layout, int StripRows>
class GroupCursor {
 public:
  // The group that holds `strip`, or false past the last. Strips must be asked for in rising order.
  GS_DEVICE bool seek(const Problem& p, int strip, Group& group) {
    if constexpr (layout == Groups::Dense) {
      group = {0, 0, p.m, 0, ceil_div(p.m, StripRows)};
      return strip < group.strips;
    } else {
      while (strip >= strips_seen_) {
        if (groups_seen_ >= p.groups) return false;
        advance(p);
      }
      Group found = {}, next = {first_of_lane(), begin_, 0, first_strip_, 0};
#pragma unroll
      for (int i = 0; i < kPerLane; ++i) {
        next.size = sizes_[i];
        next.strips = strips_of(p, next.index, next.size);
        if (next.first_strip <= strip) found = next;
        next = {next.index + 1, kStacked ? next.begin + next.size : 0, 0, next.first_strip + next.strips, 0};
      }
      const int owner = warp::count(first_strip_ <= strip) - 1;
      group.index = warp::shuffle(found.index, owner);
      group.begin = warp::shuffle(found.begin, owner);
      group.size = warp::shuffle(found.size, owner);
      group.first_strip = warp::shuffle(found.first_strip, owner);
      group.strips = strips_of(p, group.index, group.size);
      return true;
    }
  }

  // How many stacked rows belong to a group.
  GS_DEVICE int covered_rows(const Problem& p) {
    while (groups_seen_ < p.groups) advance(p);
    return rows_seen_;
  }

 private:
  static constexpr int kPerLane = 8, kWindow = kPerLane * kWarp;
  static constexpr bool kStacked = layout != Groups::Padded;

  GS_DEVICE int first_of_lane() const { return groups_seen_ - kWindow + warp::lane() * kPerLane; }

  // Groups that split K have a full output even when they are empty.
  GS_DEVICE static int strips_of(const Problem& p, int index, int size) {
    if constexpr (layout == Groups::KGrouped) return index < p.groups ? ceil_div(p.m, StripRows) : 0;
    return ceil_div(size, StripRows);
  }

  // All loads are issued before any is used, so that a window costs one trip to memory.
  template <class Count>
  GS_DEVICE void load(const Problem& p, int limit) {
    Count counts[kPerLane];
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      const int index = first_of_lane() + i;
      counts[i] = index < p.groups ? limit : 0;
      if (index < p.groups && p.counts.data)
        counts[i] = static_cast<const Count*>(p.counts.data)[index * p.counts.stride];
    }
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) sizes_[i] = clamp<Count>(counts[i], 0, limit);
  }

  // Turns sizes or ends of any value into sizes that follow one another within [0, limit].
  GS_DEVICE void stack(bool cumulative, uint32_t limit) {
    const auto combine = [&](uint32_t end, uint32_t count) {
      return cumulative ? greater(end, count) : lesser(end + count, limit);
    };
    uint32_t end = 0;
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) end = combine(end, sizes_[i]);
    end = combine(rows_seen_, inclusive_scan(end, combine));
    const int below = warp::shuffle_up(end, 1);
    begin_ = warp::lane() ? below : rows_seen_;
    rows_seen_ = warp::shuffle(end, kWarp - 1);
    end = begin_;
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      sizes_[i] = combine(end, sizes_[i]) - end;
      end += sizes_[i];
    }
  }

  GS_DEVICE void advance(const Problem& p) {
    groups_seen_ += kWindow;
    const int limit = layout == Groups::KGrouped ? p.k : p.m;
    if (p.counts.type == Type::I64) {
      load<int64_t>(p, limit);
    } else {
      load<int32_t>(p, limit);
    }
    if constexpr (kStacked) stack(p.counts.cumulative, limit);
    int strips = 0;
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) strips += strips_of(p, first_of_lane() + i, sizes_[i]);
    const int end = strips_seen_ + inclusive_scan(strips, [](uint32_t a, uint32_t b) { return a + b; });
    first_strip_ = end - strips;
    strips_seen_ = warp::shuffle(end, kWarp - 1);
  }

  int groups_seen_ = 0, rows_seen_ = 0, strips_seen_ = 0;  // up to the end of the window
  int begin_ = 0, first_strip_ = 0, sizes_[kPerLane];      // of this lane's groups
};

}  // namespace gemmsmith
