// The constants of a decode instance, from codegen/families/decode.py.
#pragma once

#include "direct/config.h"

namespace gemmsmith::decode {

constexpr int kRows = 16;  // of w, that a block takes

template <class C>
concept IsConfig = direct::IsDotConfig<C> && kIsHalf<C::x_type> && C::one_token && C::tile_n == kRows;

}  // namespace gemmsmith::decode
