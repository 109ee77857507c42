// The constants of a direct instance, from codegen/families/direct.py.
#pragma once

#include "common/config.h"

namespace gemmsmith::direct {

// What direct/dot.cuh needs. It is all that a decode instance has, from codegen/families/decode.py.
template <class C>
concept IsDotConfig = requires {
  { C::x_type } -> Constant<Type>;
  { C::w_type } -> Constant<Type>;
  { C::tile_m } -> Constant<int>;      // tokens, which are rows of x
  { C::tile_n } -> Constant<int>;      // rows of w
  { C::one_token } -> Constant<bool>;  // all of those tokens are the same one
  { C::unroll } -> Constant<int>;      // 16-byte loads in flight for each weight row of a lane
  { C::blockwise } -> Constant<bool>;  // w has block scales, and so has FP8 x
};

template <class C>
concept IsConfig = IsDotConfig<C> && requires {
  { C::groups } -> Constant<Groups>;
  { C::warp_shared_bytes } -> Constant<int>;  // for each warp's partial sums
};

}  // namespace gemmsmith::direct
