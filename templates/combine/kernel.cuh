// Weighted sums of rows, in float32 and in a fixed order. A warp owns a segment of an output row, so nothing is atomic.
#pragma once

#include "combine/config.h"
#include "combine/params.h"
#include "common/index.cuh"
#include "common/launch.cuh"
#include "common/warp.cuh"
#include "rows/floats.cuh"

namespace gemmsmith::combine {

using rows::Floats;
using rows::kPack;

// Terms [first, first + count) of row `row` of the positions and weights.
struct Terms {
  int row, first, count;
};

struct Term {
  IndexBits position;
  uint32_t weight;
};

GS_DEVICE Term load_term(const CombineParams& p, const Terms& terms, int index) {
  if (index >= terms.count) return {};
  return {load_index(p.positions, offset_of(p.positions, terms.row, terms.first + index)),
          load_bits(p.weights, offset_of(p.weights, terms.row, terms.first + index))};
}

// A strided scatter also takes rows of 32 bits. Other rows have 16, and stay packed until all loads are under way.
template <class C>
constexpr bool kTakesWords = C::scatter && !C::aligned;

// The bits of int32 rows are moved as floats are. Only their sum differs.
template <class C>
GS_DEVICE Type stored_as(Type type) {
  return kTakesWords<C> && type == Type::I32 ? Type::F32 : type;
}

template <class C>
GS_DEVICE auto load_row(const CombineParams& p, int row, int col) {
  const Rows y = {const_cast<void*>(p.y.data), p.y.group_stride, p.y.stride};
  if constexpr (kTakesWords<C>) {
    return rows::load_floats<false>(y, stored_as<C>(p.y.type), row, col, row < 0 ? 0 : p.width);
  } else {
    return rows::load_pack<Type::BF16, C::aligned>(y, row, col, row < 0 ? 0 : p.width);
  }
}

template <class C>
GS_DEVICE void sum_segment(const CombineParams& p, int row, int segment, const Terms& terms) {
  constexpr int kStep = kWarp * kPack;
  const Rows out = {p.out.data, p.out.row_stride, p.out.col_stride};
  const int col = segment * C::packs * kStep + warp::lane() * kPack;
  Term term = load_term(p, terms, warp::lane());  // each lane fetches one, and hands it round
  if (!C::scatter) wait_for_previous_kernel();
  Floats acc[C::packs] = {};
  if constexpr (C::scatter) {
#pragma unroll
    for (int i = 0; i < C::packs; ++i)
      acc[i] = rows::load_floats<C::aligned>(out, stored_as<C>(p.out.type), row, col + i * kStep, p.width);
  }

#pragma unroll 1
  for (int first = 0; first < terms.count; first += C::slots) {
    if (first && first % kWarp == 0) term = load_term(p, terms, first + warp::lane());
    const int64_t wanted = to_index(p.positions, term.position);
    const int own = in_range(wanted, p.y_rows) ? wanted : -1;
    decltype(load_row<C>(p, 0, 0)) values[C::slots][C::packs];
#pragma unroll
    for (int slot = 0; slot < C::slots; ++slot) {
      const int source = warp::shuffle(own, first % kWarp + slot);
#pragma unroll
      for (int i = 0; i < C::packs; ++i) values[slot][i] = load_row<C>(p, source, col + i * kStep);
    }
    const float own_weight = own < 0 ? 0.f : to_float(p.weights, term.weight, 1.f);
#pragma unroll
    for (int slot = 0; slot < C::slots; ++slot) {
      const float weight = warp::shuffle(own_weight, first % kWarp + slot);
#pragma unroll
      for (int i = 0; i < C::packs; ++i) {
        const Floats wide = rows::to_floats(p.y.type, values[slot][i]);
        if (kTakesWords<C> && p.y.type == Type::I32) {
          acc[i] = Floats::of([&](int j) { return __uint_as_float(acc[i].words[j] + wide.words[j]); });
        } else {
          acc[i] = Floats::of([&](int j) { return fmaf(weight, wide[j], acc[i][j]); });
        }
      }
    }
  }
#pragma unroll
  for (int i = 0; i < C::packs; ++i)
    rows::store_floats<C::aligned>(out, stored_as<C>(p.out.type), row, col + i * kStep, p.width, acc[i]);
}

template <IsConfig C>
GS_DEVICE void run(const CombineParams& p) {
  if (C::scatter) wait_for_previous_kernel();  // else the kernel before writes only y
  const int warps = blockDim.x / kWarp;
  const int64_t first = int64_t(blockIdx.x) * warps + warp::index(), step = int64_t(gridDim.x) * warps;
  if constexpr (C::scatter) {
    // Each lane looks at one of the warp's next segments, so that rows which receive nothing cost next to nothing.
    const int64_t jobs = int64_t(p.rows) * p.pieces;
#pragma unroll 1
    for (int64_t first_job = first; first_job < jobs; first_job += kWarp * step) {
      const int64_t job = first_job + warp::lane() * step;
      const int row = job / p.pieces, segment = job % p.pieces;
      const int start = job < jobs ? p.starts[row] : 0, size = job < jobs ? p.sizes[row] : 0;
#pragma unroll 1
      for (warp::Mask left = warp::ballot(size); left; left &= left - 1) {
        const int lane = warp::first_lane(left);
        sum_segment<C>(p, warp::shuffle(row, lane), warp::shuffle(segment, lane),
                       {0, warp::shuffle(start, lane), warp::shuffle(size, lane)});
      }
    }
  } else {
    const int valid = read_count(p.valid, 0, p.rows);
    const int64_t jobs = int64_t(p.out.zero_rest ? p.rows : valid) * p.pieces;
#pragma unroll 1
    for (int64_t job = first; job < jobs; job += step) {
      const int row = job / p.pieces;
      sum_segment<C>(p, row, job % p.pieces, {row, 0, row < valid ? p.top_k : 0});
    }
    wait_for_previous_kernel();  // the call must not end before it
  }
}

}  // namespace gemmsmith::combine
