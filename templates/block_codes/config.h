// The constants of a block_codes instance, from codegen/families/block_codes.py.
#pragma once

#include "common/config.h"

namespace gemmsmith::block_codes {

template <class C>
concept IsConfig = requires {
  { C::threads } -> Constant<int>;
};

}  // namespace gemmsmith::block_codes
