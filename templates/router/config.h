// The constants of a router instance, from codegen/families/router.py.
#pragma once

#include "direct/config.h"
#include "route/config.h"

namespace gemmsmith::router {

template <class C>
concept IsConfig = direct::IsDotConfig<C> && route::IsConfig<C> && kIsHalf<C::x_type> && C::w_type == C::x_type &&
                   C::tile_m == 8 && C::tile_n == 16;

}  // namespace gemmsmith::router
