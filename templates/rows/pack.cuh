// A pack is eight neighbouring elements of a row, as they lie in memory.
#pragma once

#include "common/numeric.cuh"
#include "rows/params.h"

namespace gemmsmith::rows {

constexpr int kPack = 8;

template <Type type>
struct alignas(kBytes<type> == 1 ? 8 : 16) Pack {
  static_assert(type == Type::F32 || kIsHalf<type> || kIsFp8<type> || type == Type::I8);
  static constexpr int kWords = kPack * kBytes<type> / 4, kPerWord = kPack / kWords;
  uint32_t words[kWords];

  GS_DEVICE float operator[](int i) const {
    if constexpr (type == Type::F32) {
      return __uint_as_float(words[i]);
    } else {
      return unpack<type>(words[i / 2], i % 2);
    }
  }

  // Rounds value(0) to value(7).
  template <class Value>
  GS_DEVICE static Pack of(Value value) {
    Pack result;
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      if constexpr (kPerWord == 1) result.words[i] = __float_as_uint(value(i));
      if constexpr (kPerWord == 2) result.words[i] = pack<type>(value(2 * i), value(2 * i + 1));
      if constexpr (kPerWord == 4)
        result.words[i] = pack<type>(value(4 * i), value(4 * i + 1)) | pack<type>(value(4 * i + 2), value(4 * i + 3))
                                                                           << 16;
    }
    return result;
  }

  // The float32 bits of the largest magnitude. Compared as integers, NaN is the largest of all.
  GS_DEVICE uint32_t amax_bits() const {
    uint32_t most = 0;
#pragma unroll
    for (uint32_t word : words) most = kPerWord == 1 ? max(most, word & 0x7FFFFFFF) : __vmaxu2(most, word & 0x7FFF7FFF);
    if constexpr (kPerWord == 1) {
      return most;
    } else {
      return __float_as_uint(unpack<type>(max(most & 0xFFFF, most >> 16), 0));
    }
  }
};

template <int Bytes>
struct Unsigned;
template <>
struct Unsigned<1> {
  using type = uint8_t;
};
template <>
struct Unsigned<2> {
  using type = uint16_t;
};
template <>
struct Unsigned<4> {
  using type = uint32_t;
};

// Aligned rows are contiguous, start on a pack and hold whole packs. Elements past `width` read as zero.
template <Type type, bool Aligned>
GS_DEVICE Pack<type> load_pack(const Rows& rows, int64_t row, int col, int width) {
  const auto* from = static_cast<const typename Unsigned<kBytes<type>>::type*>(rows.data) + row * rows.row_stride;
  Pack<type> result = {};
  if constexpr (Aligned) {
    if (col < width) result = *reinterpret_cast<const Pack<type>*>(from + col);
  } else {
#pragma unroll
    for (int i = 0; i < kPack; ++i)
      if (col + i < width)
        result.words[i / result.kPerWord] |= uint32_t(from[(col + i) * rows.col_stride])
                                             << i % result.kPerWord * 8 * kBytes<type>;
  }
  return result;
}

template <bool Aligned, Type type>
GS_DEVICE void store_pack(const Rows& rows, int64_t row, int col, int width, const Pack<type>& values) {
  auto* to = static_cast<typename Unsigned<kBytes<type>>::type*>(rows.data) + row * rows.row_stride;
  if constexpr (Aligned) {
    if (col >= width) return;
    if constexpr (kBytes<type> == 1) {
      *reinterpret_cast<Pack<type>*>(to + col) = values;
    } else {
      // An intrinsic, because the compiler would merge the stores for two types into narrow ones that they share.
#pragma unroll
      for (int i = 0; i < values.kWords; i += 4)
        __stwb(reinterpret_cast<uint4*>(to + col) + i / 4,
               uint4{values.words[i], values.words[i + 1], values.words[i + 2], values.words[i + 3]});
    }
  } else {
#pragma unroll
    for (int i = 0; i < kPack; ++i)
      if (col + i < width)
        to[(col + i) * rows.col_stride] = values.words[i / values.kPerWord] >> i % values.kPerWord * 8 * kBytes<type>;
  }
}

}  // namespace gemmsmith::rows
