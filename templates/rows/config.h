// The constants of a rows instance, from codegen/families/rows.py.
#pragma once

#include "common/config.h"

namespace gemmsmith::rows {

template <class C>
concept HasInType = requires {
  { C::in_type } -> Constant<Type>;  // the plain quantizer and the lean ones have it; others read RowParams::in_type
};

template <class C>
concept HasOutType = requires {
  { C::out_type } -> Constant<Type>;  // only a quantized result has it; else RowParams::out_type tells
};

template <class C>
concept IsConfig = requires {
  { C::quantized } -> Constant<bool>;  // the result has 8 bits, and scales
  { C::blockwise } -> Constant<bool>;  // a scale for every 128 elements, and not for each row
  { C::packs } -> Constant<int>;       // of 8 elements, that a thread keeps in registers
  { C::aligned } -> Constant<bool>;    // else it takes any strides and width, an element at a time

  requires C::quantized == HasOutType<C>;
};

}  // namespace gemmsmith::rows
