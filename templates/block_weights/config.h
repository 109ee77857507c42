// The constants of a block_weights instance, from codegen/families/block_weights.py.
#pragma once

#include "common/config.h"

namespace gemmsmith::block_weights {

template <class C>
concept IsConfig = requires {
  { C::type } -> Constant<Type>;  // of the weights
};

}  // namespace gemmsmith::block_weights
