// The constants of a dequantize instance, from codegen/families/dequantize.py.
#pragma once

#include "common/config.h"

namespace gemmsmith::dequantize {

template <class C>
concept IsConfig = requires {
  { C::w_type } -> Constant<Type>;  // e4m3, int8 or a weight-only format
};

}  // namespace gemmsmith::dequantize
