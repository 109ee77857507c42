// The constants of a hidden_gradient instance, from codegen/families/hidden_gradient.py.
#pragma once

#include "common/config.h"

namespace gemmsmith::hidden_gradient {

template <class C>
concept IsConfig = requires {
  { C::aligned } -> Constant<bool>;  // else it takes any strides and width, an element at a time
};

}  // namespace gemmsmith::hidden_gradient
