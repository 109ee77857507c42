// Indices that a caller supplies: int32 or int64, and not to be trusted.
#pragma once

#include "common/base.h"

namespace gemmsmith {

GS_DEVICE int64_t load_index(const Vector& indices, int64_t at) {
  return indices.type == Type::I64 ? static_cast<const int64_t*>(indices.data)[at]
                                   : static_cast<const int32_t*>(indices.data)[at];
}

GS_DEVICE bool in_range(int64_t index, int64_t size) { return uint64_t(index) < uint64_t(size); }

}  // namespace gemmsmith
