// The constants of a route instance, from codegen/families/route.py.
#pragma once

#include "common/config.h"

namespace gemmsmith::route {

template <class C>
concept IsConfig = requires {
  { C::experts } -> Constant<int>;  // the most that it takes

  requires C::experts % kWarp == 0;
};

}  // namespace gemmsmith::route
