// Hopper's kernels for the usual calls: aligned rows of 16 bits, at most one count, and no limit. They leave out all
// else to need few registers, because the loads that an SM has in flight set their speed.
//
// Unless it quantizes, a team takes only the part of a row that blockIdx.y names. The grid then works through one slice
// of the columns after another, and a row that is needed again is still in L2.
#pragma once

#include "rows/sources.cuh"

namespace gemmsmith::rows {

// The packs of one thread. Those past the row's end read as zero, and are not stored.
template <class C, Type type>
struct Lanes {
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

  GS_DEVICE void prefetch(const Rows& rows, uint32_t row) const {
#pragma unroll
    for (int i = 0; i < C::packs; ++i)
      if (has(i)) asm volatile("prefetch.global.L2 [%0];" ::"l"(address<2>(rows, row, i)));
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

// A step has three parts: `prefetch` may run before the kernel before has ended, and `load` before the count is known.
template <class C, Type type>
struct QuantizeStep {
  Lanes<C, type> lanes;
  Pack<type> held[C::packs];

  GS_DEVICE void prefetch(const RowParams& p, uint32_t row) const { lanes.prefetch(p.in, row); }
  GS_DEVICE void load(const RowParams& p, uint32_t row) { lanes.load(held, p.in, row); }
  GS_DEVICE void finish(const RowParams&, Team& team, uint32_t row) {
    lanes.write(team, row, [&] { return amax_bits(held); }, [&](int i, int j) { return held[i][j]; });
  }
};

// The other row, and the factor, of a row that is gathered or scattered.
struct Link {
  IndexBits index;
  uint32_t factor;

  GS_DEVICE static void prefetch(const RowParams& p, uint32_t row) {
    const int64_t at = row * p.index.stride * (p.index.type == Type::I64 ? 2 : 1);
    asm volatile("prefetch.global.L2 [%0];" ::"l"(static_cast<const int32_t*>(p.index.data) + at));
  }

  GS_DEVICE static Link load(const RowParams& p, uint32_t row) {
    return {load_index(p.index, row * p.index.stride), load_bits(p.factor, row * p.factor.stride)};
  }
};

template <class C, Type type>
struct GatherStep {
  Lanes<C, type> lanes;
  Link link;

  GS_DEVICE void prefetch(const RowParams& p, uint32_t row) const { Link::prefetch(p, row); }
  GS_DEVICE void load(const RowParams& p, uint32_t row) { link = Link::load(p, row); }
  GS_DEVICE void finish(const RowParams& p, Team& team, uint32_t row) {
    const int64_t source = to_index(p.index, link.index);
    const bool exists = in_range(source, p.in_rows);
    Pack<type> held[C::packs];
    lanes.load(held, p.in, source, exists);
    const float factor = exists ? to_float(p.factor, link.factor, 1.f) : 1.f;
    // Rounding keeps the order of magnitudes, so the largest product is that of the largest value.
    lanes.write(
        team, row, [&] { return __float_as_uint(__fmul_rn(__uint_as_float(amax_bits(held)), factor)) & 0x7FFFFFFF; },
        [&](int i, int j) { return __fmul_rn(held[i][j], factor); });
  }
};

template <class C, Type type>
struct ScatterStep {
  Lanes<C, type> lanes;
  Link link;
  Pack<type> held[C::packs];

  GS_DEVICE void prefetch(const RowParams& p, uint32_t row) const { Link::prefetch(p, row), lanes.prefetch(p.in, row); }
  GS_DEVICE void load(const RowParams& p, uint32_t row) { link = Link::load(p, row), lanes.load(held, p.in, row); }
  GS_DEVICE void finish(const RowParams& p, Team&, uint32_t) {
    const int64_t target = to_index(p.index, link.index);
    if (!in_range(target, p.in_rows)) return;
    const float factor = to_float(p.factor, link.factor, 1.f);
#pragma unroll
    for (int i = 0; i < C::packs; ++i)
      lanes.add_atomically(target, i, Pack<type>::of([&](int j) { return __fmul_rn(held[i][j], factor); }));
  }
};

template <class C, Type type>
struct ActivateStep {
  Lanes<C, type> lanes;
  Pack<type> gate[C::packs], up[C::packs];

  GS_DEVICE void prefetch(const RowParams& p, uint32_t row) const {
    lanes.prefetch(p.in, row);
    if (p.up.data) lanes.prefetch(p.up, row);
  }
  GS_DEVICE void load(const RowParams& p, uint32_t row) {
    lanes.load(gate, p.in, row);
    lanes.load(up, p.up, row, p.up.data);
  }
  GS_DEVICE void finish(const RowParams& p, Team& team, uint32_t row) {
    Floats values[C::packs];
    if (__builtin_expect(p.activation == Activation::Silu && p.up.data, true)) {  // a jump would wait for instructions
#pragma unroll
      for (int i = 0; i < C::packs; ++i)
        values[i] =
            Floats::of([&](int j) { return gemmsmith::activate(Activation::Silu, p.clamp, gate[i][j], up[i][j]); });
    } else {
#pragma unroll
      for (int i = 0; i < C::packs; ++i)
        values[i] = activate_pack(p, Floats::of([&](int j) { return gate[i][j]; }),
                                  Floats::of([&](int j) { return up[i][j]; }));
    }
    lanes.write(team, row, [&] { return amax_bits(values); }, [&](int i, int j) { return values[i][j]; });
  }
};

template <class Step>
GS_DEVICE void run_steps(const RowParams& p) {
  Team team(p.warp_per_row);
  Step step = {{p, team}};
  uint32_t row = team.first_row, rows = p.rows;
  if (row < uint32_t(p.prefetched_rows) && blockIdx.y == 0) step.prefetch(p, row);
  begin_kernel(p);
#pragma unroll 1
  for (; row < rows; row += team.row_step) {
    step.load(p, row);
    if (row >= (rows = read_count(p.valid, 0, rows))) break;
    step.finish(p, team, row);
  }
  end_kernel(p);
}

template <IsConfig C, template <class, Type> class Step>
GS_DEVICE void run_lean(const RowParams& p) {
  __builtin_expect(p.in_type == Type::BF16, true) ? run_steps<Step<C, Type::BF16>>(p)
                                                  : run_steps<Step<C, Type::F16>>(p);
}

template <class C>
GS_DEVICE void lean_quantize(const RowParams& p) {
  run_lean<C, QuantizeStep>(p);
}
template <class C>
GS_DEVICE void lean_gather(const RowParams& p) {
  run_lean<C, GatherStep>(p);
}
template <class C>
GS_DEVICE void lean_scatter(const RowParams& p) {
  run_lean<C, ScatterStep>(p);
}
template <class C>
GS_DEVICE void lean_activate(const RowParams& p) {
  run_lean<C, ActivateStep>(p);
}

}  // namespace gemmsmith::rows
