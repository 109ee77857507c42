// Indices that a caller supplies: int32 or int64, and not to be trusted.
#pragma once

#include "common/base.h"

namespace gemmsmith {

// Loading and converting are apart, because extending the sign would wait for one load before the next has started.
struct IndexBits {
  int32_t low = -1, high = -1;
};

GS_DEVICE IndexBits load_index(const Vector& indices, int64_t at) {
  const bool wide = indices.type == Type::I64;
  const int32_t* words = static_cast<const int32_t*>(indices.data) + (wide ? 2 * at : at);
  return {words[0], wide ? words[1] : 0};
}

GS_DEVICE int64_t to_index(const Vector& indices, IndexBits bits) {
  return indices.type == Type::I64 ? int64_t(bits.high) << 32 | uint32_t(bits.low) : bits.low;
}

GS_DEVICE bool in_range(int64_t index, int64_t size) { return uint64_t(index) < uint64_t(size); }

}  // namespace gemmsmith
