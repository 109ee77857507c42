// The constants of a sort instance, from codegen/families/sort.py.
#pragma once

#include "common/config.h"

namespace gemmsmith::sort {

template <class C>
concept IsConfig = requires {
  { C::threads } -> Constant<int>;  // the most that a block has, and so the most bins
};

}  // namespace gemmsmith::sort
