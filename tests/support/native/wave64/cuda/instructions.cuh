// Stands in for the asynchronous copies of templates/cuda/instructions.cuh, which are done at once here.
#pragma once

#include "common/base.h"

namespace gemmsmith {

GS_DEVICE void copy_if(bool wanted, uint8_t* to, const uint8_t* from) {
  if (wanted) __builtin_memcpy(to, from, 16);
}

GS_DEVICE void commit_copies() {}

template <int Pending>
GS_DEVICE void wait_for_copies() {}

}  // namespace gemmsmith
