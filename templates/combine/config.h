// The constants of a combine instance, from codegen/families/combine.py.
#pragma once

#include "common/config.h"

namespace gemmsmith::combine {

template <class C>
concept IsConfig = requires {
  { C::scatter } -> Constant<bool>;  // it adds any number of rows to what the output holds, and not top_k to zero
  { C::slots } -> Constant<int>;     // rows of y that a thread loads at once
  { C::packs } -> Constant<int>;     // of 8 elements, from each of them
  { C::aligned } -> Constant<bool>;  // else it takes any strides and width, an element at a time

  requires kWarp % C::slots == 0;
};

}  // namespace gemmsmith::combine
