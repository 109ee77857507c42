// Stores to a result of any type and strides.
#pragma once

#include "common/groups.h"
#include "common/numeric.cuh"

namespace gemmsmith {

template <class C>
concept Gathers = C::gather;  // false in a family that has no such constant

// The GEMMs that obey Output::weighted are those that can be the second of a float16 expert.
template <class C>
constexpr bool kWeighsRows = C::x_type == Type::F16 && C::groups == Groups::Stacked && !Gathers<C>;

template <class C>
GS_DEVICE float scaled(const Output& out, float acc, float x_scale, float w_scale, float bias) {
  if constexpr (kWeighsRows<C>) bias *= out.weighted ? x_scale : 1.f;
  return scaled(acc, x_scale, w_scale, bias);
}

GS_DEVICE int64_t offset_of(const Output& out, int group, int row, int col) {
  return group * out.group_stride + row * out.row_stride + col * out.col_stride;
}

GS_DEVICE void store(const Output& out, int64_t at, float value) {
  if (out.type == Type::F32) {
    float* to = static_cast<float*>(out.data) + at;
    *to = out.accumulate ? *to + value : value;
  } else {
    static_cast<uint16_t*>(out.data)[at] = pack(out.type, value, 0.f);
  }
}

// Four neighbouring columns, from a multiple of four, of which the first `valid` exist.
GS_DEVICE void store(const Output& out, int64_t at, float4 v, int valid) {
  if (!out.aligned) {
#pragma unroll 1
    for (int i = 0; i < lesser(valid, 4); ++i, v = {v.y, v.z, v.w, 0.f}) store(out, at + i * out.col_stride, v.x);
  } else if (out.type == Type::F32) {
    float4* to = reinterpret_cast<float4*>(static_cast<float*>(out.data) + at);
    if (out.accumulate) v = {v.x + to->x, v.y + to->y, v.z + to->z, v.w + to->w};
    *to = v;
  } else {
    *reinterpret_cast<uint2*>(static_cast<uint16_t*>(out.data) + at) = {pack(out.type, v.x, v.y),
                                                                        pack(out.type, v.z, v.w)};
  }
}

// Clears 16-bit units [begin, end) of an aligned buffer, as thread `thread` of `threads` (at least 8).
GS_DEVICE void clear(void* data, int64_t begin, int64_t end, int thread, int threads) {
  const int64_t first = lesser((begin + 7) & ~int64_t(7), end), last = greater(end & ~int64_t(7), first);
  if (begin + thread < first) static_cast<uint16_t*>(data)[begin + thread] = 0;
  if (last + thread < end) static_cast<uint16_t*>(data)[last + thread] = 0;
  for (int64_t at = first / 8 + thread; at < last / 8; at += threads) static_cast<uint4*>(data)[at] = {};
}

// Zeroes the rows that belong to no group. Warps 0 to `workers` - 1 share the work.
template <Groups layout>
GS_DEVICE void clear_rest(const Problem& p, int worker, int workers) {
  const int64_t row = int64_t(p.n) * (p.out.type == Type::F32 ? 2 : 1);
  if constexpr (layout == Groups::Stacked) {
    const int covered = GroupCursor<layout, 1>().covered_rows(p);
    clear(p.out.data, covered * row, p.m * row, worker * kWarp + warp::lane(), workers * kWarp);
  } else if constexpr (layout == Groups::Padded) {
    const int parts = ceil_div(workers, p.groups);
    for (int job = worker; job < p.groups * parts; job += workers) {
      const int group = job / parts;
      const int64_t first = int64_t(group) * p.m;
      clear(p.out.data, (first + read_count(p.counts, group, p.m)) * row, (first + p.m) * row,
            job % parts * kWarp + warp::lane(), parts * kWarp);
    }
  }
}

}  // namespace gemmsmith
