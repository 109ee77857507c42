// Which pairs and which experts a block of the sort sees, and how it counts them.
#pragma once

#include "common/index.cuh"
#include "sort/params.h"

namespace gemmsmith::sort {

// Bin 0 holds all experts below the block's window, so that a scan of the bins gives rows of the whole result.
constexpr int kLower = 0, kIgnored = -1, kDropped = -2;

// The valid pairs are cut into shares of whole rounds, a pair for each thread, along the grid's x.
struct Share {
  uint32_t pairs, size, begin, end;

  GS_DEVICE explicit Share(const SortParams& p) {
    pairs = read_count(p.valid, 0, p.token_count) * p.top_k;
    size = greater(ceil_div(pairs, gridDim.x * blockDim.x), 1) * blockDim.x;
    begin = lesser(blockIdx.x * size, pairs);
    end = lesser(begin + size, pairs);
  }
};

// The experts are cut into windows along the grid's y.
GS_DEVICE int first_of_window(const SortParams& p) { return blockIdx.y * (p.bins - 1); }

GS_DEVICE int64_t offset_of(const Vector& values, uint32_t pair, uint32_t top_k) {
  return pair / top_k * values.group_stride + pair % top_k * values.stride;
}

GS_DEVICE IndexBits load_id(const SortParams& p, uint32_t pair, uint32_t end) {
  return pair < end ? load_index(p.ids, p.flat_ids ? pair * p.ids.stride : offset_of(p.ids, pair, p.top_k))
                    : IndexBits{};
}

GS_DEVICE IndexBits look_up(const SortParams& p, IndexBits bits) {
  const int64_t id = to_index(p.ids, bits);
  return in_range(id, p.map_size) ? load_index(p.expert_map, id * p.expert_map.stride) : IndexBits{};
}

// `bits` come from the map if there is one, and else from the ids.
GS_DEVICE int bin_of(const SortParams& p, IndexBits bits) {
  const int64_t id = to_index(p.mapped ? p.expert_map : p.ids, bits);
  const int64_t expert = uint64_t(id) - uint64_t(p.first_expert);
  if (!in_range(expert, p.experts)) return kDropped;
  const int bin = int(expert) - first_of_window(p) + 1;
  return bin < p.bins ? greater(bin, kLower) : kIgnored;
}

// Calls `add(pair, bin)` for each pair of [begin, end) that has a bin.
template <class Add>
GS_DEVICE void count_pairs(const SortParams& p, uint32_t begin, uint32_t end, Add add) {
  constexpr int kInFlight = 4;
#pragma unroll 1
  for (uint32_t first = begin + threadIdx.x; first < end; first += kInFlight * blockDim.x) {
    IndexBits ids[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) ids[i] = load_id(p, first + i * blockDim.x, end);
    if (p.mapped) {
#pragma unroll
      for (IndexBits& id : ids) id = look_up(p, id);
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i)
      if (const int bin = bin_of(p, ids[i]); bin >= 0) add(first + i * blockDim.x, bin);
  }
}

GS_DEVICE uint32_t* table_row(const SortParams& p, int share) {
  return p.table + (int64_t(blockIdx.y) * gridDim.x + share) * p.bins;
}

}  // namespace gemmsmith::sort
