// The MMA atom of direct/dot.cuh: 16 weight rows by 16 tokens. templates/cuda/direct_atom.cuh explains its members.
#pragma once

#include "packed_mfma.cuh"

namespace gemmsmith::direct {

GS_DEVICE uint4 load_streaming(const uint8_t* from, bool wanted) {
  if (!wanted) return {};
  return __builtin_nontemporal_load(reinterpret_cast<const uint4*>(from));
}

GS_DEVICE uint4 load_cached(const uint8_t* from, bool wanted) {
  if (!wanted) return {};
  return *reinterpret_cast<const uint4*>(from);
}

template <Type x_type, Type w_type>
struct Atom : Mfma<x_type, w_type> {
  using Base = Mfma<x_type, w_type>;
  static constexpr int kRows = 16, kRowsOfLane = 4;
  static constexpr int kParts = Base::kParts * (kIsPacked<w_type> ? 16 / kBits<w_type> : 1);
  static constexpr bool kCanFold = false;

  GS_DEVICE static int token_of(int) { return Base::row(); }
  GS_DEVICE static int row_of(int i) { return Base::w_row_of(i); }

  GS_DEVICE static void multiply(AccumulatorOf<x_type> (&acc)[4], const uint4* w, const uint4* x, int part) {
    const auto result = Base::multiply(typename Base::Accumulators{acc[0], acc[1], acc[2], acc[3]}, w, x, part);
#pragma unroll
    for (int i = 0; i < 4; ++i) acc[i] = result[i];
  }

  GS_DEVICE static uint32_t load_group(const uint32_t* from, bool wanted) { return wanted ? *from : 0; }

  // Pair j of the four words of a piece makes the same eight elements as piece j of x.
  GS_DEVICE static void multiply(float (&acc)[4], const uint4* w, const uint32_t* groups, const uint4* x, int part) {
    const Dequantizer<x_type, w_type> group(*groups, 32 * Base::piece());
    const int j = part / Base::kParts;
    const uint4 widened = {group.pair(w->x, j), group.pair(w->y, j), group.pair(w->z, j), group.pair(w->w, j)};
    multiply(acc, &widened, x + j, part % Base::kParts);
  }
};

}  // namespace gemmsmith::direct
