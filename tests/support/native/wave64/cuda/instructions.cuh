// Stands in for the asynchronous copies of templates/cuda/instructions.cuh, which are done at once here.
#pragma once

#include "common/base.h"

namespace gemmsmith {

GS_DEVICE void copy_part(uint8_t* to, const uint8_t* from, int bytes) {
  for (int i = 0; i < 16; ++i) to[i] = i < bytes ? from[i] : 0;
}

GS_DEVICE void commit_copies() {}

template <int Pending>
GS_DEVICE void wait_for_copies() {}

}  // namespace gemmsmith
