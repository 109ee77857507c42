// The constants of a block_rows instance, from codegen/families/block_rows.py.
#pragma once

#include "block_rows/params.h"
#include "common/config.h"

namespace gemmsmith::block_rows {

template <class C>
concept IsConfig = requires {
  { C::source } -> Constant<BlockSource>;
  { C::type } -> Constant<Type>;  // of the inputs
};

}  // namespace gemmsmith::block_rows
