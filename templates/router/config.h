// The constants of a router instance, from codegen/families/router.py.
#pragma once

#include "route/config.h"

namespace gemmsmith::router {

constexpr int kTokens = 8, kTileExperts = 16;  // of one matrix instruction

template <class C>
concept IsConfig = route::IsConfig<C> && requires {
  { C::type } -> Constant<Type>;   // of the tokens and the weights
  { C::unroll } -> Constant<int>;  // 16-byte loads in flight for each weight row of a lane

  requires kIsHalf<C::type>;
};

}  // namespace gemmsmith::router
