// Hopper's kernels for the usual calls: aligned rows of 16 bits, no limit, and no kernel to overlap. They leave out
// all else, because a large call's speed is set by the loads that an SM has in flight, and so by few registers, and a
// small call's by the instructions that it has to fetch.
//
// Unless it quantizes, a team takes only the part of a row that blockIdx.y names. The grid then works through one slice
// of the columns after another, and a row that is needed again is still in L2.
#pragma once

#include "rows/sources.cuh"

namespace gemmsmith::rows {

// The packs of one thread. Those past the row's end read as zero, and are not stored.
template <class C>
struct Lanes {
  static constexpr Type type = C::in_type;
  using Packs = Pack<type>[C::packs];
  const RowParams& p;
  uint32_t first, step;

  GS_DEVICE Lanes(const RowParams& p, const Team& team)
      : p(p), first((blockIdx.y * C::packs * team.threads + team.thread) * kPack), step(team.threads * kPack) {}

  GS_DEVICE bool has(int i) const { return first + i * step < uint32_t(p.width); }

  template <int Bytes>
  GS_DEVICE uint8_t* address(const Rows& rows, int64_t row, int i) const {
    return static_cast<uint8_t*>(rows.data) + (row * rows.row_stride + first) * Bytes + i * step * Bytes;
  }

  GS_DEVICE void load(Packs& packs, const Rows& rows, int64_t row, bool exists = true) const {
#pragma unroll
    for (int i = 0; i < C::packs; ++i) {
      auto& [a, b, c, d] = (packs[i] = {}).words;
      if (exists && has(i))
        asm volatile("ld.global.L1::no_allocate.L2::cache_hint.v4.u32 {%0, %1, %2, %3}, [%4], %5;"
                     : "=r"(a), "=r"(b), "=r"(c), "=r"(d)
                     : "l"(address<2>(rows, row, i)), "l"(p.in_policy));
    }
  }

  template <Type out_type>
  GS_DEVICE void store(uint32_t row, int i, const Pack<out_type>& pack) const {
    const uint8_t* to = address<kBytes<out_type>>(p.out, row, i);
    const auto& w = pack.words;
    if (!has(i)) return;
    if constexpr (kBytes<out_type> == 1) {
      asm volatile("st.global.L2::cache_hint.v2.u32 [%0], {%1, %2}, %3;" ::"l"(to), "r"(w[0]), "r"(w[1]),
                   "l"(p.out_policy));
    } else {
      asm volatile("st.global.L2::cache_hint.v4.u32 [%0], {%1, %2, %3, %4}, %5;" ::"l"(to), "r"(w[0]), "r"(w[1]),
                   "r"(w[2]), "r"(w[3]), "l"(p.out_policy));
    }
  }

  GS_DEVICE void add_atomically(int64_t row, int i, const Pack<type>& pack) const {
    const uint8_t* to = address<2>(p.out, row, i);
    const auto& w = pack.words;
    if (!has(i)) return;
    if constexpr (type == Type::BF16) {
      asm volatile("red.global.add.noftz.L2::cache_hint.v4.bf16x2 [%0], {%1, %2, %3, %4}, %5;" ::"l"(to), "r"(w[0]),
                   "r"(w[1]), "r"(w[2]), "r"(w[3]), "l"(p.out_policy));
    } else {
      asm volatile("red.global.add.noftz.L2::cache_hint.v4.f16x2 [%0], {%1, %2, %3, %4}, %5;" ::"l"(to), "r"(w[0]),
                   "r"(w[1]), "r"(w[2]), "r"(w[3]), "l"(p.out_policy));
    }
  }

  // Rounds or quantizes value(pack, element). `amax_bits()` is this thread's largest magnitude.
  template <class Amax, class Value>
  GS_DEVICE void write(Team& team, uint32_t row, Amax amax_bits, Value value) const {
    if constexpr (C::quantized) {
      const Divider divide(scale_of<C>(p, team.reduce_max(amax_bits()), __uint_as_float(0x7F800000)));
      if (team.thread == 0) p.scale[row * p.scale_stride] = divide.divisor;
#pragma unroll
      for (int i = 0; i < C::packs; ++i)
        store(row, i, Pack<C::out_type>::of([&](int j) { return divide.bounded(value(i, j)); }));
    } else {
#pragma unroll
      for (int i = 0; i < C::packs; ++i) store(row, i, Pack<type>::of([&](int j) { return value(i, j); }));
    }
  }
};

template <Type type, int Count>
GS_DEVICE uint32_t amax_bits(const Pack<type> (&packs)[Count]) {
  uint32_t bits = 0;
#pragma unroll
  for (const auto& values : packs) bits = max(bits, values.amax_bits());
  return bits;
}

template <IsConfig C>
GS_DEVICE void lean_gather(const RowParams& p) {
  Team team(p.warp_per_row);
  const Lanes<C> lanes(p, team);
  const uint32_t row = team.first_row;
  if (row >= uint32_t(p.rows)) return;
  const IndexBits index = load_index(p.index, row * p.index.stride);
  const uint32_t bits = load_bits(p.factor, row * p.factor.stride);
  const int64_t source = to_index(p.index, index);
  const bool exists = in_range(source, p.in_rows);
  Pack<C::in_type> held[C::packs];
  lanes.load(held, p.in, source, exists);
  const float factor = exists ? to_float(p.factor, bits, 1.f) : 1.f;
  // Rounding keeps the order of magnitudes, so the largest product is that of the largest value.
  lanes.write(
      team, row, [&] { return __float_as_uint(__fmul_rn(__uint_as_float(amax_bits(held)), factor)) & 0x7FFFFFFF; },
      [&](int i, int j) { return __fmul_rn(held[i][j], factor); });
}

// It alone takes a count, as no other kernel adds atomically.
template <IsConfig C>
GS_DEVICE void lean_scatter(const RowParams& p) {
  const Team team(p.warp_per_row);
  const Lanes<C> lanes(p, team);
  const uint32_t row = team.first_row;
  if (row >= read_count(p.valid, 0, uint32_t(p.rows))) return;
  const IndexBits index = load_index(p.index, row * p.index.stride);
  Pack<C::in_type> held[C::packs];
  lanes.load(held, p.in, row);
  const float factor = load_value(p.factor, row * p.factor.stride, 1.f);
  const int64_t target = to_index(p.index, index);
  if (!in_range(target, p.in_rows)) return;
#pragma unroll
  for (int i = 0; i < C::packs; ++i)
    lanes.add_atomically(target, i, Pack<C::in_type>::of([&](int j) { return __fmul_rn(held[i][j], factor); }));
}

// Only gated SiLU, which most models have.
template <IsConfig C>
GS_DEVICE void lean_activate(const RowParams& p) {
  Team team(p.warp_per_row);
  const Lanes<C> lanes(p, team);
  const uint32_t row = team.first_row;
  if (row >= uint32_t(p.rows)) return;
  Pack<C::in_type> gate[C::packs], up[C::packs];
  lanes.load(gate, p.in, row);
  lanes.load(up, p.up, row);
  Floats values[C::packs];
#pragma unroll
  for (int i = 0; i < C::packs; ++i)
    values[i] = Floats::of([&](int j) { return gemmsmith::activate(Activation::Silu, p.clamp, gate[i][j], up[i][j]); });
  lanes.write(team, row, [&] { return amax_bits(values); }, [&](int i, int j) { return values[i][j]; });
}

}  // namespace gemmsmith::rows
