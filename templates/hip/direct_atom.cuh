// The MMA atom of direct/dot.cuh: 16 weight rows by 16 tokens. templates/cuda/direct_atom.cuh explains its members.
#pragma once

#include "mfma.cuh"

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

  GS_DEVICE static float restore(float acc) { return acc; }
  GS_DEVICE static int token_of(int) { return Base::row(); }
  GS_DEVICE static int row_of(int i) { return Base::w_row_of(i); }

  GS_DEVICE static void multiply(AccumulatorOf<x_type> (&acc)[4], const uint4* w, const uint4* x, int part) {
    const auto result = Base::multiply(typename Base::Accumulators{acc[0], acc[1], acc[2], acc[3]}, w, x, part);
#pragma unroll
    for (int i = 0; i < 4; ++i) acc[i] = result[i];
  }
};

}  // namespace gemmsmith::direct
