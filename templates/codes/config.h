// The constants of a codes instance, from codegen/families/codes.py.
#pragma once

#include "common/config.h"

namespace gemmsmith::codes {

template <class C>
concept IsConfig = requires {
  { C::pieces } -> Constant<int>;  // that a lane loads at once
};

}  // namespace gemmsmith::codes
