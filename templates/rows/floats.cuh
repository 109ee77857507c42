// Packs whose type is known only at run time. The branch is uniform, and free in a kernel that memory limits.
#pragma once

#include "rows/pack.cuh"

namespace gemmsmith::rows {

using Floats = Pack<Type::F32>;
using Halves = Pack<Type::BF16>;  // the bits of either 16-bit type

GS_DEVICE Floats to_floats(Type type, const Halves& bits) {
  if (type == Type::BF16) return Floats::of([&](int i) { return bits[i]; });
  return Floats::of([&](int i) { return unpack<Type::F16>(bits.words[i / 2], i % 2); });
}

GS_DEVICE Floats to_floats(Type, const Floats& values) { return values; }

template <bool Aligned>
GS_DEVICE Floats load_floats(const Rows& rows, Type type, int64_t row, int col, int width) {
  if (type == Type::F32) return load_pack<Type::F32, Aligned>(rows, row, col, width);
  return to_floats(type, load_pack<Type::BF16, Aligned>(rows, row, col, width));
}

template <bool Aligned>
GS_DEVICE void store_floats(const Rows& rows, Type type, int64_t row, int col, int width, const Floats& values) {
  if (type == Type::F32) return store_pack<Aligned>(rows, row, col, width, values);
  Halves bits;
#pragma unroll
  for (int i = 0; i < Halves::kWords; ++i) bits.words[i] = pack(type, values[2 * i], values[2 * i + 1]);
  store_pack<Aligned>(rows, row, col, width, bits);
}

}  // namespace gemmsmith::rows
