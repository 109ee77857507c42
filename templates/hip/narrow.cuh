// The multiplier of direct/dot.cuh: 16 weight rows by 16 tokens. templates/cuda/narrow.cuh explains its members.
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
struct Narrow : Mfma<x_type, w_type> {
  using Base = Mfma<x_type, w_type>;
  static constexpr int kRows = 16, kRowsOfLane = 4;

  GS_DEVICE static float restore(float sum) { return sum; }
  GS_DEVICE static int token_of(int) { return Base::row(); }
  GS_DEVICE static int row_of(int i) { return Base::w_row_of(i); }

  GS_DEVICE static void multiply(SumOf<x_type> (&sums)[4], const uint4* w, const uint4* x, int part) {
    const auto result = Base::multiply(typename Base::Sums{sums[0], sums[1], sums[2], sums[3]}, w, x, part);
#pragma unroll
    for (int i = 0; i < 4; ++i) sums[i] = result[i];
  }
};

}  // namespace gemmsmith::direct
