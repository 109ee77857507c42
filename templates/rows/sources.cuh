// Rows that are computed on the way: gathered and scaled, or activated. They are quantized or just rounded.
#pragma once

#include "activation_dispatch.cuh"
#include "common/index.cuh"
#include "rows/floats.cuh"
#include "rows/kernel.cuh"

namespace gemmsmith::rows {

// Aligned inputs have 16 bits, and stay packed until all of a thread's loads are under way.
template <class C>
GS_DEVICE auto load_input(const RowParams& p, const Rows& rows, int64_t row, int col, int width) {
  if constexpr (C::aligned) {
    return load_pack<Type::BF16, true>(rows, row, col, width);
  } else {
    return load_floats<false>(rows, p.in_type, row, col, width);
  }
}

// `finish(load(col))` gives the row's floats at that column.
template <class C, class Load, class Finish>
GS_DEVICE void write_row(const RowParams& p, Team& team, int64_t row, Load load, Finish finish) {
  if constexpr (C::quantized) {
    quantize_row<C>(p, team, row, load, finish);
  } else {
    const int step = team.threads * kPack;
#pragma unroll 1
    for (int col = team.thread * kPack; col < p.width; col += C::packs * step) {
      decltype(load(0)) loaded[C::packs];
#pragma unroll
      for (int i = 0; i < C::packs; ++i) loaded[i] = load(col + i * step);
#pragma unroll
      for (int i = 0; i < C::packs; ++i)
        store_floats<C::aligned>(p.out, p.out_type, row, col + i * step, p.width, finish(loaded[i]));
    }
  }
}

template <IsConfig C>
GS_DEVICE void gather(const RowParams& p) {
  for_each_row<C>(p, [&](Team& team, int64_t row) {
    const IndexBits index = load_index(p.index, row * p.index.stride);
    const uint32_t bits = load_bits(p.factor, row * p.factor.stride);
    const int64_t source = to_index(p.index, index);
    const bool exists = in_range(source, p.in_rows);
    const float factor = exists ? to_float(p.factor, bits, 1.f) : 1.f;
    write_row<C>(
        p, team, row, [&](int col) { return load_input<C>(p, p.in, exists ? source : 0, col, exists ? p.width : 0); },
        [&](const auto& loaded) {
          const Floats values = to_floats(p.in_type, loaded);
          return Floats::of([&](int i) { return __fmul_rn(values[i], factor); });
        });
  });
}

template <class Loaded>
struct GateAndUp {
  Loaded gate, up;
};

// One branch serves a whole pack.
GS_DEVICE Floats activate_pack(const RowParams& p, const Floats& gate, const Floats& up) {
  return dispatch_activation(p.activation, [&](Activation kind) {
    const NeutralUp neutral = neutral_up(kind);
    if (!neutral.exists && !p.up.data)
      return Floats::of([&](int i) { return gemmsmith::activate(kind, p.clamp, gate[i]); });
    return Floats::of(
        [&](int i) { return gemmsmith::activate(kind, p.clamp, gate[i], p.up.data ? up[i] : neutral.value); });
  });
}

template <IsConfig C>
GS_DEVICE void activate(const RowParams& p) {
  using Loaded = GateAndUp<decltype(load_input<C>(p, p.in, 0, 0, 0))>;
  for_each_row<C>(p, [&](Team& team, int64_t row) {
    write_row<C>(
        p, team, row,
        [&](int col) {
          return Loaded{load_input<C>(p, p.in, row, col, p.width),
                        load_input<C>(p, p.up, row, col, p.up.data ? p.width : 0)};
        },
        [&](const Loaded& loaded) {
          return activate_pack(p, to_floats(p.in_type, loaded.gate), to_floats(p.in_type, loaded.up));
        });
  });
}

}  // namespace gemmsmith::rows
